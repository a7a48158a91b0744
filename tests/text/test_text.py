import numpy as np
import pytest

from specdec import Result, SpecdecError
from specdec.engine.log import Log
from specdec.engine.metrics import Round
from specdec.text.tokenizer import TextStream, Tokenizer
from tests.helpers import byte_tokenizer

TEMPLATE = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: "
TEXT = "a 世界 🙂 한글 👩\u200d👩\u200d👧"


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(byte_tokenizer(TEMPLATE))


def streamed(tokenizer, ids, size, stop=()):
    stream, shown = TextStream(tokenizer, stop), [""]
    for end in range(size, len(ids) + size, size):
        stream.update(ids[:end], final=end >= len(ids))
        assert stream.text.startswith(shown[-1]), "text was taken back"
        shown.append(stream.text)
    return shown


@pytest.mark.parametrize("size", range(1, 9))
def test_multi_byte_text_streams_whole(tokenizer, size):
    ids = tokenizer.encode(TEXT, chat=False)
    assert streamed(tokenizer, ids, size)[-1] == TEXT
    for cap in range(1, len(ids)):  # most of these end inside a character
        assert streamed(tokenizer, ids[:cap], size)[-1] == tokenizer.decode(ids[:cap])


@pytest.mark.parametrize("size", [1, 2, 5])
def test_no_part_of_a_stop_string_is_streamed(tokenizer, size):
    ids = tokenizer.encode("世 ab 世界x 世界! more", chat=False)
    assert streamed(tokenizer, ids, size, ["世界!", "more"])[-1] == "世 ab 世界x "


def test_a_held_back_ending_is_released_at_the_end(tokenizer):
    assert streamed(tokenizer, tokenizer.encode("a ST", chat=False), 1, ["STOP"])[-2:] == [
        "a ",
        "a ST",
    ]


def test_a_prompt_has_one_bos_with_or_without_a_template(tokenizer):
    chat = tokenizer.encode("hi")
    assert chat == tokenizer.encode([{"role": "user", "content": "hi"}])
    assert tokenizer.decode(chat) == "user: hiassistant: "
    for ids in (chat, tokenizer.encode("hi", chat=False), Tokenizer(byte_tokenizer()).encode("hi")):
        assert (ids[0], ids.count(256)) == (256, 1)


@pytest.mark.parametrize(
    ("template", "prompt", "cause"),
    [
        (None, [{"role": "user", "content": "hi"}], "no chat template"),
        (TEMPLATE, [{"content": "hi"}], "'role'"),
        (TEMPLATE, "\ud800", "not valid Unicode"),
        ("{{ raise_exception('roles must alternate') }}", "hi", "roles must alternate"),
    ],
)
def test_a_prompt_that_cannot_be_encoded_says_why(template, prompt, cause):
    with pytest.raises(SpecdecError, match=cause):
        Tokenizer(byte_tokenizer(template)).encode(prompt)


def test_a_result_shows_where_tokens_came_from_with_its_text_escaped(tokenizer):
    ids = tokenizer.encode("a<b>&世", chat=False)[1:]
    log = Log()
    log.add(1, np.array([[4, 3, 1, 2, 3, 4, 5], [3, 2, 1, 2, 3, -1, -1]]), None)
    result = Result(
        token_ids=ids,
        text=tokenizer.decode(ids),
        finish_reason="length",
        cached_tokens=0,
        prompt_token_ids=[0],
        logprobs=[],
        _log=log,
        _tokenizer=tokenizer,
        _draft_tokens=3,
    )
    assert result.trace == [Round(1, [1, 2, 3, 4, 5], 3, 4), Round(5, [1, 2, 3], 2, 3)]
    assert result.origins == ["first", *["drafted"] * 3, "bonus", *["drafted"] * 2, "corrected"]
    page = result._repr_html_()
    assert all(f">{text}</span>" in page for text in ("a", "&lt;b&gt;", "&amp;", "世"))
    assert "<b>" not in page
    assert result.acceptance_length == 3.5

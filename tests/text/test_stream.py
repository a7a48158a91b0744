"""From ids to text: one output has one text, returned, streamed or searched."""

import itertools
import sys

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models

from specdec import Result, SamplingParams, SpecdecError
from specdec.engine.log import Log
from specdec.engine.metrics import Round
from specdec.policy.params import MAX_STOP_CHARACTERS, MAX_STOPS
from specdec.text.stream import TextStream
from specdec.text.tokenizer import Tokenizer
from tests.helpers import byte_tokenizer

PIECES = ["<s>", "</s>", "▁", "▁the", "▁river", "▁runs", "▁north", "E4", "B8", "96", "0A", "20"]
TEXT = "a 世界 🙂 한글 👩\u200d👩\u200d👧"


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(byte_tokenizer())


@pytest.fixture(scope="module")
def pieces():
    """Decodes as Llama 2's does: SentencePiece, with tokens for single bytes."""
    from transformers import TokenizersBackend

    names = [f"<0x{piece}>" if piece.isalnum() else piece for piece in PIECES]
    inner = tokenizers.Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return Tokenizer(TokenizersBackend(tokenizer_object=inner, bos_token="<s>", eos_token="</s>"))


def ids_of(text):
    return list(map(PIECES.index, text.split()))


def streamed(tokenizer, ids, size, stop=(), prompt=(), min_tokens=0):
    stream, shown = TextStream(tokenizer, prompt, stop, min_tokens), [""]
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


@pytest.mark.parametrize("size", [1, 2, 9])
@pytest.mark.parametrize(
    ("prompt", "output", "text"),
    [
        ("▁the ▁river", "▁runs ▁north", " runs north"),
        ("▁the ▁river </s>", "</s> ▁runs </s> ▁ ▁north", " runs  north"),
        ("<s>", "▁the ▁river", "the river"),
        ("▁the E4 B8 96", "▁river", " river"),
        ("▁the E4 B8 96", "E4 B8 96 0A ▁river", "世\n river"),
        ("▁the E4 B8 96 E4 B8", "96 ▁river", "世 river"),
        ("▁the E4", "▁river", " river"),
        ("▁the", "20 96 ▁river", " \ufffd river"),
        ("▁the", "E4 B8 96 E4", "世\ufffd"),
        ("▁the", "E4 B8 96 96 ▁river", "世\ufffd river"),
    ],
)
def test_text_is_what_an_output_adds_to_its_prompt(pieces, prompt, output, text, size):
    assert streamed(pieces, ids_of(output), size, prompt=ids_of(prompt))[-1] == text


def test_a_stop_string_may_start_with_the_first_tokens_space(pieces):
    shown = streamed(pieces, ids_of("▁runs ▁north"), 1, [" runs"], prompt=ids_of("▁the ▁river"))
    assert shown[-1] == ""


def test_any_bytes_give_one_text_however_they_arrive(tokenizer):
    rng = np.random.default_rng(0)
    whole = tokenizer.ids("世🙂a<end>")
    for ids in [*rng.choice(whole, (30, 40)).tolist(), whole[1:2] * 100 + whole]:
        assert {streamed(tokenizer, ids, size)[-1] for size in (1, 3, 200)} == {
            tokenizer.decode(ids)
        }


@pytest.mark.parametrize(("least", "text"), [(1, "a"), (2, "a.b"), (3, "a.b"), (4, "a.b.c")])
def test_the_first_tokens_complete_no_stop_string(tokenizer, least, text):
    ids = tokenizer.ids("a.b.c")
    for size in (1, 5):
        assert streamed(tokenizer, ids, size, ["."], min_tokens=least)[-1] == text


@pytest.mark.parametrize("token", ["a", "<end>", "\ufffd"])
def test_a_long_output_is_not_decoded_again_and_again(tokenizer, monkeypatch, token):
    ids, decode, lengths = tokenizer.ids(token * 300), tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    for size in (1, 4):
        assert streamed(tokenizer, ids, size, prompt=tokenizer.ids("a"))[-1] == decode(ids)
    assert max(lengths) < 50


def test_a_longer_stop_string_takes_no_more_steps(tokenizer):
    def steps(stop):
        count = itertools.count()
        sys.setprofile(lambda *_: next(count))
        try:
            assert streamed(tokenizer, ids, 1, [stop])[-1] == "aaab" * 10
        finally:
            sys.setprofile(None)
        return next(count)

    ids = tokenizer.ids("aaab" * 10)
    assert steps("a" * MAX_STOP_CHARACTERS) <= 1.1 * steps("a" * 4)


@pytest.mark.parametrize("stop", [["a"] * (MAX_STOPS + 1), ["a" * (MAX_STOP_CHARACTERS + 1)]])
def test_stop_strings_have_limits(stop):
    with pytest.raises(SpecdecError, match=r"stop string.* at most"):
        SamplingParams(stop=stop)


def test_a_result_shows_where_tokens_came_from_with_its_text_escaped(tokenizer):
    ids = tokenizer.encode("a<b>&世", chat=False)[1:]
    log = Log()
    log.add(1, np.array([[4, 3, 0, 1, 2, 3, 4, 5], [3, 2, 0, 1, 2, 3, -1, -1]]), None)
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

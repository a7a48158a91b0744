"""From text and chats to ids: nothing that a prompt says is lost on the way to the template."""

import functools
import json

import pytest
import tokenizers

from specdec import Engine, SpecdecError
from specdec.testing import tiny_target
from specdec.text.tokenizer import Tokenizer
from tests.helpers import byte_tokenizer

TEMPLATE = (
    "<s>{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages if m.role != 'narrator' %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}ARGUMENTS{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ ' quick:' if enable_thinking is false }}{% endif %}"
)
SERIALISES = "{{ call.function.arguments | tojson }}"
HI, ANSWER = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "Well,"}
ASKED = "<s>user: hi<end>assistant:"


@functools.cache
def tokenizer(arguments=SERIALISES):
    return Tokenizer(byte_tokenizer(TEMPLATE.replace("ARGUMENTS", arguments)))


@pytest.fixture(scope="module")
def engine():
    return Engine(tiny_target(vocab_size=259, layers=1), None, tokenizer(), batch_size=1)


def spelled(ids):
    return tokenizer().inner.decode(ids)


@pytest.mark.parametrize(
    ("prompt", "keywords", "expected"),
    [
        ("hi", {}, ASKED),
        ([HI], {}, ASKED),
        ([{"from": "Human", "value": "hi"}], {}, ASKED),
        ([HI | {"content": [{"type": "text", "text": x} for x in "hi"]}], {}, ASKED),
        ([HI, ANSWER], {}, ASKED),
        ([HI, ANSWER], {"continue_final_message": True}, ASKED + " Well,"),
        ([HI], {"continue_final_message": True}, ASKED),
        ("hi", {"chat": False}, "<s>hi"),
        ("hi", {"system": "Be brief."}, "<s>system: Be brief.<end>" + ASKED[3:]),
        ([HI | {"role": "system"}, HI], {"system": "No."}, "<s>system: hi<end>" + ASKED[3:]),
        ("hi", {"tools": [{"name": "f"}]}, '<s>[{"name": "f"}]' + ASKED[3:]),
        ("hi", {"chat_template_kwargs": {"enable_thinking": False}}, ASKED + " quick:"),
        (ASKED, {}, ASKED),
        (ASKED, {"chat": False}, ASKED),
        (ASKED[3:] + " quick:", {}, ASKED + " quick:"),
        ("<s>user: hi<end>", {}, "<s>user: hi<end>"),
        (ASKED, {"chat": True}, f"<s>user: {ASKED}<end>assistant:"),
        ("<s> and <end> are?", {}, "<s>user: <s> and <end> are?<end>assistant:"),
        (f"Fix {ASKED}", {}, f"<s>user: Fix {ASKED}<end>assistant:"),
    ],
)
def test_what_a_call_says_reaches_the_template_once(engine, prompt, keywords, expected):
    assert list(map(spelled, engine.encode([prompt], **keywords))) == [expected]


def test_a_call_overrides_the_engines_chat_option(engine):
    raw = engine.replace(chat=False)
    assert spelled(*raw.encode(["hi"])) == "<s>hi"
    job = raw.submit("hi", chat=True, max_new_tokens=1)
    job.cancel()
    assert spelled(job.result().prompt_token_ids) == ASKED


@pytest.mark.parametrize("arguments", ['{"n": 2}', {"n": 2}], ids=["text", "object"])
@pytest.mark.parametrize(
    "written",
    [
        SERIALISES,
        "{{ '' + call.function.arguments }}",
        "{{ call.function.arguments }}",
        "{{ call.function.arguments if m.content is not string }}",
        "{% set x = call.function.arguments %}{{ x if x is string else x | tojson }}",
        '{% for k, v in call.function.arguments.items() %}{"{{ k }}": {{ v }}}{% endfor %}',
    ],
)
def test_a_tool_calls_arguments_are_written_once(written, arguments):
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    before = json.dumps(call)
    ids = tokenizer(written).encode([HI, call, {"role": "tool", "content": "4"}])
    assert spelled(ids) == ASKED + ' {"n": 2}<end>tool: 4<end>assistant:'
    assert json.dumps(call) == before


def test_sharegpts_function_calls_are_tool_calls():
    call = {"from": "function_call", "value": '{"name": "f", "arguments": {"n": 2}}'}
    ids = tokenizer().encode([HI, call, {"from": "observation", "value": "4"}])
    assert spelled(ids) == ASKED + ' {"n": 2}<end>tool: 4<end>assistant:'


def test_a_prompt_with_no_template_has_one_bos():
    plain = Tokenizer(byte_tokenizer())
    assert [spelled(plain.encode(text)) for text in ("hi", "<s>hi")] == ["<s>hi"] * 2


@pytest.mark.parametrize(
    ("prompt", "keywords", "cause"),
    [
        ([{"content": "hi"}], {}, "'role'"),
        ([{"role": "user"}], {}, "'content'"),
        ("\ud800", {}, "not valid Unicode"),
        ([HI | {"content": [{"type": "image_url", "text": "a"}]}], {}, "only text"),
        ([ANSWER], {}, "nothing to answer"),
        ([HI, {"role": "narrator", "content": "Later."}], {}, "leaves out .* 'narrator'"),
        ("hi", {"chat": False, "system": "a"}, "chat is turned off"),
        (ASKED, {"tools": [{"name": "f"}]}, "rendered chat already"),
        ("hi", {"tools": {"name": "f"}}, "tools must be a list"),
        ("hi", {"chat": "no"}, "chat must be true or false"),
        ("hi", {"chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
        ("hi", {"enable_thinking": False}, "not one of .*chat_template_kwargs"),
    ],
)
def test_a_prompt_that_would_lose_its_meaning_is_refused(engine, prompt, keywords, cause):
    with pytest.raises(SpecdecError, match=cause):
        engine.submit(prompt, **keywords)


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "no chat template"), ("{{ raise_exception('must alternate') }}", "must alternate")],
)
def test_a_chat_that_the_template_cannot_render_says_why(template, cause):
    with pytest.raises(SpecdecError, match=cause):
        Tokenizer(byte_tokenizer(template)).encode([HI])


@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"])
def test_tokenizer_json_decides_whatever_class_its_config_names(tmp_path, named):
    inner = tokenizers.Tokenizer.from_str(byte_tokenizer().backend_tokenizer.to_str())
    if named != "LlamaTokenizerFast":  # the others are byte-level too, but have no such step
        inner.normalizer = tokenizers.normalizers.Lowercase()
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named}))
    loaded = Tokenizer.from_folder(tmp_path)
    expected = inner.encode("The river runs").ids
    assert loaded.encode("The river runs") == expected
    assert loaded.decode(expected) == inner.decode(expected)
    assert " river " in loaded.decode(expected)


def test_a_class_that_agrees_on_ordinary_text_keeps_the_ids_that_runs_have_stored(tmp_path):
    """SmolLM2's file sets digits apart first, so only its class ends a run of spaces before one."""
    vocab = byte_tokenizer().get_vocab() | {"ĠĠ": 259}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("Ġ", "Ġ")]))
    steps = tokenizers.pre_tokenizers
    inner.pre_tokenizer = steps.Sequence([steps.Digits(), steps.ByteLevel(add_prefix_space=False)])
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert Tokenizer.from_folder(tmp_path).encode("  1") == [vocab[x] for x in "ĠĠ1"]

"""Reasoning and tool calls, from scripted outputs in formats of the test's own."""

import json
from pathlib import Path

import pytest

from specdec.serve.bodies import ChatBody
from specdec.serve.orders import Order
from specdec.serve.replies import ChatReply
from specdec.serve.spelling import Spelling
from specdec.serve.worker import Update
from specdec.text.stream import TextStream
from specdec.text.tokenizer import Tokenizer
from tests.helpers import byte_tokenizer
from tests.serve.helpers import HI

FORMAT = {
    "start_anchor": "assistant:",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open": "<s>",  # special tokens, which an output's text leaves out
            "close": "<end>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {},
    },
}
TOKENIZER = Tokenizer(byte_tokenizer())
TOKENIZER.inner.response_template = FORMAT
CALL = '<s>{"name": "f", "arguments": {"city": "Zürich"}}<end>'
CALLED = {"name": "f", "arguments": '{"city": "Zürich"}'}


class Ended:
    cached_tokens, finish_reason = 0, "stop"


def message(output, step, prompt="assistant:", **fields):
    """What a client joins from a stream of `step` tokens at a time, and the finish reason."""
    body = ChatBody.read(json.dumps({"messages": HI} | fields).encode())
    prompt, ids = TOKENIZER.ids(prompt), TOKENIZER.ids(output)
    reply = ChatReply(body, Order([prompt], {}, 1, True), "tiny", Spelling(TOKENIZER), TOKENIZER)
    stream, joined = TextStream(TOKENIZER, prompt, body.stop), {}
    for start in range(0, len(ids), step):
        shown, last = len(stream.text), start + step >= len(ids)
        stream.update(ids[: start + step], final=last)
        new = Update(
            0, stream.text[shown:], ids[start : start + step], result=(last and Ended) or None
        )
        for choice in (reply.chunk(new) or {}).get("choices", ()):
            calls = choice["delta"].pop("tool_calls", [])
            for name, value in choice["delta"].items():
                joined[name] = joined.get(name, "") + (value or "")
            for call in calls:
                assert call["index"] == len(joined.setdefault("calls", []))
                joined["calls"].append(call["function"])
    assert joined.pop("role") == "assistant"
    return {name: value for name, value in joined.items() if value}, choice["finish_reason"]


@pytest.mark.parametrize("step", [1, 5, 1000])
@pytest.mark.parametrize(
    ("output", "given", "expected"),
    [
        ("a < b,\n\n 世界</s>", {}, {"content": "a < b,\n\n 世界"}),
        ("<think>\nhm\n</think>\n\nyes", {}, {"reasoning_content": "hm", "content": "yes"}),
        (
            "hm</think>a",
            {"prompt": "assistant:<think>"},
            {"reasoning_content": "hm", "content": "a"},
        ),
        ("a", {"prompt": "user:<think>assistant:"}, {"content": "a"}),
        (" on", {"prompt": "assistant: Go"}, {"content": " on"}),
        ("<think>cut sh", {}, {"reasoning_content": "cut sh"}),
        (f"Wait.\n{CALL}\n{CALL}</s>", {}, {"content": "Wait.", "calls": [CALLED] * 2}),
        (CALL * 2, {"parallel_tool_calls": False}, {"calls": [CALLED]}),
        (f"{CALL}so STOP", {"stop": ["}}x", "STOP"]}, {"content": "so", "calls": [CALLED]}),
        ('Wait. <s>{"name": oops<end> more', {}, {"content": 'Wait. {"name": oops more'}),
        (f'{CALL}<s>{{"name": "g', {}, {"content": '{"name": "g', "calls": [CALLED]}),
        ("<s>[1]<end>", {}, {"content": "[1]"}),
        ('"<think>"', {"response_format": {"type": "json_object"}}, {"content": '"<think>"'}),
    ],
)
def test_each_part_comes_in_its_own_field_however_the_tokens_come(output, given, expected, step):
    reason = "tool_calls" if "calls" in expected else "stop"
    assert message(output, step, **given) == (expected, reason)


def test_the_manuals_response_template_works(monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    shown = json.loads(manual.partition("```json")[2].partition("```")[0])
    monkeypatch.setattr(TOKENIZER.inner, "response_template", shown)
    call = CALL.replace("<s>", "<tool_call>\n").replace("<end>", "\n</tool_call>")
    found = message(f"<think>hm</think>\n\n{call}</s>", 3, prompt="<|im_start|>assistant\n")
    assert found == ({"reasoning_content": "hm", "calls": [CALLED]}, "tool_calls")


def test_a_tokens_bytes_join_to_the_text_with_either_kind_of_tokenizer():
    import tokenizers
    import transformers
    from tokenizers import decoders

    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "é"]
    model = tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, [], byte_fallback=True)
    inner = tokenizers.Tokenizer(model)
    inner.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    for tokenizer in TOKENIZER, Tokenizer(transformers.TokenizersBackend(tokenizer_object=inner)):
        spelling, ids = Spelling(tokenizer), tokenizer.ids(" aé 世")
        assert b"".join(map(spelling.data, ids)).decode() == " aé 世"
        assert [spelling.text(ids[0]), spelling.text(ids[-1])] == [" ", "bytes:\\x96"]

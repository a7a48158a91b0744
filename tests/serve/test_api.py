"""OpenAI's own client against a tiny model: each answer is what the engine gives directly."""

import json

import pytest

from specdec import Engine, NGram
from specdec.engine.metrics import acceptance_by_position
from specdec.testing import tiny_target
from tests.helpers import byte_tokenizer
from tests.serve.helpers import HI, TEMPLATE, connect, serving, stand_in

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's, of completions
ENDS = {"max_tokens": 12, "model": "tiny"}
COLOUR = {"$defs": {"colour": {"enum": ["red", "blue"]}}, "additionalProperties": False}
COLOUR |= {"type": "object", "properties": {"c": {"$ref": "#/$defs/colour"}}, "required": ["c"]}


@pytest.fixture(scope="module")
def engine():
    target = tiny_target(vocab_size=259, layers=1, max_length=512)
    return Engine(target, NGram(), byte_tokenizer(TEMPLATE), batch_size=1, page_size=8)


@pytest.fixture(scope="module")
def served(engine):
    with serving(engine.replace(), chat_template_kwargs={"mood": "calm"}, warm_up=True) as served:
        yield served


@pytest.fixture(scope="module")
def client(served):
    with connect(served.url) as client:
        yield client


def direct(engine, prompts, **settings):
    settings = {"max_new_tokens": 12, "chat_template_kwargs": {"mood": "calm"}} | settings
    return engine.generate(prompts, **settings)


def test_no_kind_of_request_compiles_a_program(served, compilations):
    for fields in (
        {},
        {"logprobs": True, "top_logprobs": 1},
        {"structured_outputs": {"regex": "a+"}},
    ):
        assert served.chat(**fields)[0] == 200
    assert compilations == []


def test_a_sampled_chat_is_the_engines_streamed_or_not(engine, client):
    shared = {"n": 3, "seed": 5, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.2}
    own = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.1}
    expected = direct(engine, [HI], temperature=1, logit_bias={70: 3}, **shared, **own)
    assert len({result.text for result in expected}) == 3
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    asked = {"messages": parts, "logit_bias": {"70": 3}, "extra_body": own} | shared | ENDS

    whole = client.chat.completions.create(**asked)
    found = [(x.index, x.message.content, x.finish_reason) for x in whole.choices]
    assert found == [(n, x.text, x.finish_reason) for n, x in enumerate(expected)]
    read, written = len(expected[0].prompt_token_ids), sum(len(x.token_ids) for x in expected)
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (read, read + written)

    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options=usage)
    assert (last.choices, last.usage.completion_tokens) == ([], written)
    assert last.usage.prompt_tokens_details.cached_tokens == 16
    for index, result in enumerate(expected):
        own = [x for chunk in chunks for x in chunk.choices if x.index == index]
        assert "".join(x.delta.content or "" for x in own) == result.text
        assert [x.delta.role for x in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [result.finish_reason]
    assert len(chunks) > 3


def test_a_batch_of_completions_is_the_engines_up_to_a_stop(engine, client):
    stop = direct(engine, [[5, 6]])[0].text[3:5]
    expected = direct(engine, ["hi", [5, 6]], chat=False, stop=stop, n=2)
    asked = {"prompt": ["hi", [5, 6]], "temperature": 0, "stop": stop, "n": 2} | ENDS
    found = client.completions.create(**asked).choices
    assert [(x.text, x.finish_reason) for x in found] == [
        (x.text, x.finish_reason) for x in expected
    ]
    assert found[2].finish_reason == "stop"
    pieces = [chunk.choices[0] for chunk in client.completions.create(**asked, stream=True)]
    assert "".join(piece.text for piece in pieces if piece.index == 2) == found[2].text


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_of_the_prompt_and_the_output(engine, client, stream):
    scoring = {"top_logprobs": 2, "prompt_logprobs": True}
    (expected,) = direct(engine, "é, a long prompt", chat=False, **scoring)
    asked = {"prompt": "é, a long prompt", "temperature": 0, "echo": True, "logprobs": 2} | ENDS
    reply = client.completions.create(**asked, stream=stream)
    choices = [x.choices[0] for x in (reply if stream else [reply])]
    tokens, logprobs, tops, offsets = (
        [value for choice in choices for value in getattr(choice.logprobs, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    assert "".join(choice.text for choice in choices) == asked["prompt"] + expected.text
    assert (tokens[:4], offsets[:5]) == (
        ["<s>", "bytes:\\xc3", "bytes:\\xa9", ","],
        [0, 0, 1, 1, 2],
    )
    assert (logprobs[0], tops[0]) == (None, None)
    assert logprobs[1:] == pytest.approx(expected.prompt_logprobs[1:] + expected.logprobs, abs=1e-4)
    for top, known in zip(
        tops[1:], expected.prompt_top_logprobs[1:] + expected.top_logprobs, strict=True
    ):
        assert list(top.values())[:2] == pytest.approx(list(known.values()), abs=1e-4)

    alone = client.completions.create(**asked | {"max_tokens": 0})
    assert (alone.choices[0].text, alone.usage.completion_tokens) == (asked["prompt"], 0)
    assert alone.choices[0].logprobs.tokens == tokens[: len(expected.prompt_token_ids)]

    (expected,) = direct(engine, [HI], **scoring)
    asked = {"messages": HI, "temperature": 0, "logprobs": True, "top_logprobs": 2} | ENDS
    reply = client.chat.completions.create(**asked, stream=stream)
    chunks = [x.choices[0].logprobs for x in (reply if stream else [reply])]
    rows = [row for chunk in chunks if chunk for row in chunk.content]
    assert [row.logprob for row in rows] == pytest.approx(expected.logprobs, abs=1e-4)
    assert [
        (len(x.top_logprobs), x.top_logprobs[0].bytes, x.top_logprobs[0].logprob) for x in rows
    ] == [(2, x.bytes, x.logprob) for x in rows]


def test_a_schema_shapes_the_answer_or_the_call(client):
    asked = {"messages": HI, "model": "tiny", "seed": 0}
    wanted = {"type": "json_schema", "json_schema": {"name": "c", "schema": COLOUR, "strict": True}}
    (choice,) = client.chat.completions.create(**asked, response_format=wanted).choices
    assert json.loads(choice.message.content) in [{"c": "red"}, {"c": "blue"}]

    tools = [{"name": "paint", "parameters": COLOUR}, {"name": "rest"}]
    asked["tools"] = [{"type": "function", "function": tool} for tool in tools]
    calls = set()
    for choice in client.chat.completions.create(**asked, tool_choice="required", n=12).choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        calls.add((call.function.name, *json.loads(call.function.arguments).values()))
    assert calls == {("paint", "red"), ("paint", "blue"), ("rest",)}
    named = {"type": "function", "function": {"name": "rest"}}
    with client.chat.completions.stream(**asked, tool_choice=named, n=3) as stream:
        choices = stream.get_final_completion().choices
    assert [choice.message.tool_calls[0].function.name for choice in choices] == ["rest"] * 3


def test_messages_reach_the_template_as_openai_means_them():
    engine, prompts = stand_in(cache_pages=20), []
    submit_all = engine.submit_all
    engine.submit_all = lambda ids, **rest: prompts.extend(ids) or submit_all(ids, **rest)
    begun = [{"role": "developer", "content": "S"}, *HI, {"role": "assistant", "content": "We"}]
    tools = [{"function": {"description": "d", "name": "f"}, "type": "function"}]
    with serving(engine, chat_template_kwargs={"mood": "calm "}) as served:
        served.chat(messages=begun)
        served.chat(messages=begun, continue_final_message=True, chat_template_kwargs={"mood": ""})
        usage = served.chat(tools=tools, max_tokens=None)[1]["usage"]
    assert list(map(byte_tokenizer().decode, prompts)) == [
        "calm system: S\nuser: hi\nassistant: We\nassistant:",
        "system: S\nuser: hi\nassistant: We",
        f"{json.dumps(tools)}calm user: hi\nassistant:",
    ]
    assert usage["total_tokens"] == engine.longest_request < engine.max_length


def test_the_model_and_the_counters_are_where_vllms_benchmark_looks():
    rounds = stand_in().generate([[1, 2]], max_new_tokens=40)[0].trace
    with serving(stand_in(), "an/id") as served, connect(served.url) as client:
        (model,) = client.models.list()
        assert model == client.models.retrieve("an/id")
        assert (model.id, model.root, model.max_model_len) == ("an/id", "an/id", 256)
        served.complete(prompt=[1, 2], max_tokens=40)
        names = "drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos"
        found = [served.metric(f"vllm:spec_decode_num_{name}_total") for name in names]
        assert 'position="0"' in served.ask("/metrics")[1]
    drafted, accepted = sum(len(x.drafted) for x in rounds), sum(x.accepted for x in rounds)
    assert found[:3] == [[len(rounds)], [drafted], [accepted]]
    assert [count / len(rounds) for count in found[3]] == acceptance_by_position(rounds, 3)

"""Output follows its grammar, and is what masked plain decoding would give."""

import dataclasses
import functools
import itertools
import json
import re

import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest
import tokenizers
import transformers
from flax import nnx
from llguidance import LLMatcher, hf
from scipy import special

from specdec import BlockVerification, Engine, Handoff, SamplingParams, SpecdecError, Tree
from specdec.drafters.assistant import Assistant, AssistantConfig
from specdec.testing import tiny_drafter, tiny_target
from specdec.testing.reference import reference_logits
from specdec.testing.tiny import METHODS, randomized
from tests.engine.laws import TOKENS, assert_joint_law, markov_engine
from tests.helpers import (
    Scripted,
    accepted_counts,
    assert_no_page_is_held,
    byte_tokenizer,
    engine_for,
    greedy,
    prompts_of,
)


def record(required=None, **properties):
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": required or list(properties)}


WORD, FLAG = {"type": "string", "maxLength": 3}, {"type": "boolean"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 120}),
    record(["b"], a=FLAG, b=DIGIT, c={"type": "null"}),
    {"type": "array", "items": DIGIT, "minItems": 3, "maxItems": 6},
    record(at=record(x=DIGIT, y=DIGIT)),
    {"type": "array", "items": record(ok=FLAG), "minItems": 1, "maxItems": 2},
    {"type": "array", "prefixItems": [FLAG, WORD], "items": False, "minItems": 2},
    {"$defs": {"d": DIGIT}} | record(a={"$ref": "#/$defs/d"}, b={"$ref": "#/$defs/d"}),
    record(**{"é\n": {"const": "世界"}}),
    {"enum": ["red", "green", 3, None, [1]]},
    {"anyOf": [WORD, record(n=DIGIT)]},
    {"oneOf": [FLAG, DIGIT]},
    {"allOf": [{"type": "integer", "minimum": -40}, {"maximum": -7}]},
    {"type": ["null", "boolean"]},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 999},
    {"type": "number", "exclusiveMinimum": 1, "maximum": 3, "multipleOf": 0.5},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"type": "object", "additionalProperties": False},
]
LENGTH, EOS = 64, 257
TARGET = tiny_target(vocab_size=261, layers=1)  # wider than its tokenizer, as most are
PROMPTS = prompts_of(*range(3, 7), vocab=256)
GREEDY = [SamplingParams(json_schema=schema) for schema in SCHEMAS[:4]]
tokenizer = functools.cache(byte_tokenizer)


@functools.cache
def masked_greedy(index, target=TARGET):
    """With no cache, no drafts, and a parser that never goes back."""
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    grammar = LLMatcher.grammar_from_json_schema(SCHEMAS[index], spacing)
    matcher, output = LLMatcher(hf.from_tokenizer(tokenizer(), 261), grammar), []
    while EOS not in output:
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
        logits = reference_logits(target, PROMPTS[index] + output)[-1]
        output.append(int(np.where(allowed, logits, -np.inf).argmax()))
        assert matcher.consume_token(output[-1])
    return output


@pytest.fixture(scope="module")
def engine():
    """Forced acceptance: its rounds get none, some and all of their drafts right."""
    drafter = Scripted(tiny_drafter("none", TARGET), TARGET, [[0] * LENGTH], (3, 0, 3, 1, 2))
    texts = [prompt + masked_greedy(index) for index, prompt in enumerate(PROMPTS)]
    drafter.answers = nnx.data(jnp.array([text + [0] * (LENGTH - len(text)) for text in texts]))
    return engine_for(TARGET, drafter, tokenizer(), cache_pages=12)


def test_greedy_output_is_masked_plain_decoding_and_batch_mates_do_not_change(engine):
    free = SamplingParams(max_new_tokens=30, ignore_eos=True)
    jobs, kinds = engine.submit_all([[1, 2], *PROMPTS], [free, *GREEDY]), set()
    while events := engine.step():
        kinds |= {event.kind for event in events}
    mate, *results = (job.result() for job in jobs)
    assert [result.token_ids for result in results] == [masked_greedy(i) for i in range(4)]
    assert mate.token_ids == greedy(TARGET, [1, 2], 30)
    assert accepted_counts(results) == {0, 1, 2, 3}
    assert "preempted" in kinds
    assert_no_page_is_held(engine)


@pytest.mark.slow
def test_a_grammar_goes_on_after_a_hand_off(engine):
    sent = Handoff.from_bytes(engine.prefill(PROMPTS[0], GREEDY[0]).to_bytes())
    assert engine.generate([sent])[0].token_ids == masked_greedy(0)


def test_regular_expressions_and_lark_grammars_are_followed(engine):
    sums = 'start: term ("+" term)~2\nterm: /[0-9]/ | "(" /[a-c]/ ")"'
    each = [SamplingParams(regex="(né|no){3}[0-9]"), SamplingParams(grammar=sums)]
    first, second = engine.generate(PROMPTS[:2], each)
    assert re.fullmatch(each[0].regex, first.text)
    assert re.fullmatch(r"(\d|\([a-c]\))(\+(\d|\([a-c]\))){2}", second.text)
    assert first.finish_reason == second.finish_reason == "stop"


def test_a_grammar_that_grows_too_complex_fails_its_own_request_alone(engine):
    wide = record(**{f"k{i}": FLAG for i in range(900)}) | {"required": []}
    each = [SamplingParams(json_schema=record(first=FLAG, second=wide)), GREEDY[1]]
    failed, mate = engine.generate(PROMPTS[:2], each)
    assert failed.finish_reason == "error"
    assert re.match("the grammar failed: .*max is 2000", failed.error)
    assert mate.token_ids == masked_greedy(1)


def test_a_long_chain_of_references_does_not_overflow_the_stack(engine):
    chain = "".join(f"r{i}: r{i + 1}\n" for i in range(7000))
    (result,) = engine.generate(PROMPTS[:1], grammar=f'start: r0\n{chain}r7000: "end"')
    assert result.text == "end"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": "{"}, "json_schema cannot be used"),
        ({"json_schema": {"type": "colour"}}, "colour"),
        ({"json_schema": {"const": {1}}}, "not JSON"),
        ({"json_schema": [1]}, "a dict or text"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#"}}, "allows no token"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "\ud800"}, "regex cannot be used"),
        ({"regex": "a" * 100_001}, "at most 100,000"),
        ({"grammar": "start: nothing"}, "nothing"),
        ({"grammar": 'start: a "x"\na[stop="b"]: /.*/'}, "rollback not supported"),
        ({"grammar": 'start: "a"', "regex": "a"}, "only one of"),
        ({"regex": "a", "ignore_eos": True}, "ends the output itself"),
    ],
)
def test_a_bad_grammar_is_refused_before_anything_runs(engine, compilations, settings, cause):
    with pytest.raises(SpecdecError, match=cause) as refusal:
        engine.submit(PROMPTS[0], **settings)
    assert len(str(refusal.value)) < 400
    assert (compilations, bool(engine.step().unfinished)) == ([], False)


def models(method):
    if method == "tree":
        return TARGET, Tree(tiny_drafter("eagle3", TARGET), width=2, nodes=6)
    if method != "assistant":
        return TARGET, tiny_drafter(method, TARGET)
    gemma = tiny_target("gemma4_text", vocab_size=261)
    layers = dataclasses.replace(gemma.config, storing=0, moe=None, input_width=0)
    config = AssistantConfig(model=layers, target_hidden=layers.hidden)
    return gemma, randomized(lambda rngs: Assistant(config, rngs=rngs))


@pytest.mark.slow
@pytest.mark.parametrize("method", [*METHODS, "assistant", "tree"])
def test_two_hundred_samples_under_twenty_schemas_all_validate(method):
    target, drafter = models(method)
    options = {"batch_size": 16, "max_length": LENGTH, "rounds_per_call": 4, "draft_tokens": 3}
    engine = Engine(target, drafter, tokenizer(), **options)
    each = [SamplingParams(json_schema=schema, temperature=1, seed=0) for schema in SCHEMAS]
    results = engine.generate([[1, 2]] * 20, each, n=10, progress=False)
    formats = jsonschema.Draft202012Validator.FORMAT_CHECKER
    for index, result in enumerate(results):
        assert result.finish_reason == "stop"
        jsonschema.validate(json.loads(result.text), SCHEMAS[index // 10], format_checker=formats)
    assert len({result.text for result in results}) > 100
    results = engine.generate(PROMPTS * 4, GREEDY * 4, progress=False)
    expected = [masked_greedy(index, target) for index in range(4)]
    assert [result.token_ids for result in results[:4]] == expected


class Partial(BlockVerification):
    """Has a rule and a `process` of its own: token 1 is likelier."""

    def process(self, trial, logits):
        return logits.at[..., 1].add(0.7)


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "boost"), [(None, 0), (Partial(), 0.7)], ids=["usual", "own"])
def test_the_joint_law_holds_under_a_mask(policy, boost):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2}, []))
    inner.decoder = tokenizers.decoders.ByteLevel()
    letters = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    engine, table = markov_engine(4, letters, policy=policy)
    words = ["ab", "ba", "bc", "cba", "cca", "cbc"]
    texts = ["".join(three) for three in itertools.product(words, repeat=3)]

    def logprobs_after(output):
        start = "".join("abc"[token] for token in output)
        allowed = [any(text.startswith(start + letter) for text in texts) for letter in "abc"]
        logits = table[[0, *output][-1], :3] + [0, boost, 0]
        return special.log_softmax(np.where(allowed, logits, -np.inf)) if any(allowed) else logits

    regex = f"({'|'.join(words)}){{3}}"
    params = SamplingParams(max_new_tokens=TOKENS, temperature=1, seed=0, regex=regex)
    assert_joint_law(engine, params, logprobs_after)

"""A request ends where plain decoding would end it, wherever in a round that falls."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from specdec import NGram, SamplingParams
from specdec.policy.settings import MAX_STOP_IDS
from specdec.testing import tiny_target
from specdec.testing.reference import reference_logits
from specdec.text.tokenizer import Tokenizer
from tests.helpers import LENGTH, Scripted, byte_tokenizer, engine_for, greedy, prompts_of

TARGET = tiny_target(vocab_size=259, layers=1)
PROMPT, OTHER = prompts_of(6, 9, vocab=259, seed=2)


@pytest.fixture(scope="module")
def answer():
    tokens = greedy(TARGET, PROMPT, LENGTH - len(PROMPT))
    assert len(set(tokens[:9])) == 9, "each of the first tokens must be new"
    return tokens


def speculating(accepted, target=TARGET, tokenizer=None, draft_tokens=5):
    drafter = Scripted(NGram(), TARGET, [PROMPT, OTHER], [accepted])
    return engine_for(target, drafter, tokenizer, draft_tokens=draft_tokens, greedy_only=False)


@pytest.fixture(scope="module")
def perfect():
    return speculating(5)


@pytest.mark.parametrize("position", range(8))
def test_eos_in_any_slot_of_a_round_ends_its_request_alone(perfect, answer, position):
    stopping = SamplingParams(max_new_tokens=20, stop_token_ids=[answer[position]])
    params = [stopping, SamplingParams(max_new_tokens=20)]
    ended, other = perfect.generate([PROMPT, OTHER], params)
    assert (ended.token_ids, ended.finish_reason) == (answer[: position + 1], "stop")
    assert sum(one.added for one in ended.trace) == position == len(ended.logprobs) - 1
    assert (other.token_ids, other.finish_reason) == (greedy(TARGET, OTHER, 20), "length")


def test_a_rejected_eos_stops_nothing(answer):
    drafted_only = answer[1] + 1  # what a wrong draft of the second token is
    assert drafted_only not in answer[:8]
    (result,) = speculating(0).generate([PROMPT], max_new_tokens=8, stop_token_ids=[drafted_only])
    assert result.trace[0].drafted[0] == drafted_only
    assert (result.token_ids, result.finish_reason) == (answer[:8], "length")


@pytest.mark.parametrize(
    ("cap", "kept", "reason"), [(1, 1, "length"), (2, 2, "stop"), (3, 2, "stop")]
)
def test_eos_and_the_cap_in_one_round(perfect, answer, cap, kept, reason):
    (result,) = perfect.generate([PROMPT], max_new_tokens=1 + cap, stop_token_ids=[answer[2]])
    assert (result.token_ids, result.finish_reason) == (answer[: 1 + kept], reason)


def test_every_eos_id_stops_and_ignore_eos_disables_them_all(answer):
    for eos_ids, kept in [((answer[4], answer[2]), 3), ((answer[4], answer[7]), 5)]:
        target = tiny_target(vocab_size=259, layers=1, eos_ids=eos_ids)
        params = [SamplingParams(max_new_tokens=9, ignore_eos=flag) for flag in (False, True)]
        results = speculating(5, target).generate([PROMPT, PROMPT], params)
        assert [result.token_ids for result in results] == [answer[:kept], answer[:9]]


def test_an_eos_that_only_the_tokenizer_names_stops_too(answer):
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(answer[3])
    for eos_ids, kept in [((answer[5],), 4), ((answer[1],), 2)]:
        target = tiny_target(vocab_size=259, layers=1, eos_ids=eos_ids)
        params = [SamplingParams(max_new_tokens=9, ignore_eos=flag) for flag in (False, True)]
        results = speculating(5, target, tokenizer).generate([PROMPT, PROMPT], params)
        assert [result.token_ids for result in results] == [answer[:kept], answer[:9]]


@pytest.mark.parametrize("eos", [None, "<beyond the vocabulary>"])
def test_a_tokenizer_with_no_usable_eos_adds_no_stop(answer, eos):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens("<beyond the vocabulary>")
    tokenizer.eos_token = eos
    most = [token for token in range(259) if token not in answer][:MAX_STOP_IDS]
    engine = speculating(5, tokenizer=tokenizer)
    (result,) = engine.generate([PROMPT], max_new_tokens=9, stop_token_ids=most)
    assert result.token_ids == answer[:9]


class Numbers(Tokenizer):
    eos_id = None

    def __init__(self):
        pass

    def decode(self, ids):
        return "".join(f"<{token}>" for token in ids)


@pytest.mark.parametrize("first", [2, 16], ids=["early in a round", "across two rounds"])
def test_a_stop_string_cuts_text_ids_and_logprobs_as_plain_decoding_does(answer, first):
    stop = f"{answer[first]}><{answer[first + 1]}"
    text = Numbers().decode(answer)
    assert text.index(stop) == len(Numbers().decode(answer[:first])) + 1
    (plain,) = engine_for(TARGET, None, Numbers()).generate([PROMPT], stop=stop)
    job = speculating(15, tokenizer=Numbers(), draft_tokens=15).submit(PROMPT, stop=stop)
    streamed, result = "".join(job), job.result()
    assert streamed == result.text == plain.text == text[: text.index(stop)]
    assert result.token_ids == plain.token_ids == answer[: first + 2]
    assert result.logprobs == pytest.approx(plain.logprobs, abs=1e-5)
    assert result.finish_reason == plain.finish_reason == "stop"
    assert sum(one.added for one in result.trace) == first + 1


def test_the_minimum_length_holds_back_stop_strings(answer):
    engine = speculating(5, tokenizer=Numbers())
    params = [SamplingParams(stop="><", min_new_tokens=least) for least in (0, 7)]
    early, late = engine.generate([PROMPT, PROMPT], params)
    assert (early.token_ids, late.token_ids) == (answer[:2], answer[:8])
    assert (late.text, late.finish_reason) == (Numbers().decode(answer[:7])[:-1], "stop")


class Words(Numbers):
    def decode(self, ids):
        """As SentencePiece does, it drops the first word's space."""
        return " ".join(map(str, ids))


def test_the_first_word_keeps_its_space_in_text_stream_and_stop(answer):
    engine = speculating(5, tokenizer=Words())
    job = engine.submit(PROMPT, max_new_tokens=2)
    assert "".join(job) == job.result().text == f" {answer[0]} {answer[1]}"
    assert f"> {answer[0]}</span>" in job.result()._repr_html_()
    (stopped,) = engine.generate([PROMPT], stop=f" {answer[0]}")
    assert (stopped.token_ids, stopped.text) == (answer[:1], "")


def test_a_nan_row_gives_a_named_error_and_spoils_no_other(answer):
    target = tiny_target(vocab_size=259, layers=1)
    assert answer[3] not in OTHER + greedy(TARGET, OTHER, 10) + PROMPT
    target.embed_tokens.weight[...] = target.embed_tokens.weight[...].at[answer[3]].set(jnp.nan)
    engine = engine_for(target, None)
    failed, fine, at_once = engine.generate([PROMPT, OTHER, [answer[3]]], max_new_tokens=10)
    assert (failed.token_ids, failed.finish_reason) == (answer[:4], "error")
    assert (at_once.token_ids, at_once.finish_reason) == ([], "error")
    assert "NaN" in failed.error
    assert fine.token_ids == greedy(TARGET, OTHER, 10)


def test_a_streamed_answer_joins_to_its_text(answer):
    tokenizer = byte_tokenizer()
    pieces = list(speculating(5, tokenizer=tokenizer).stream(PROMPT, max_new_tokens=40))
    assert len(pieces) > 1
    assert "".join(pieces) == tokenizer.decode(answer[:40], skip_special_tokens=True)


def constant_target(*logits):
    """A model whose logits are the same after any text."""
    target = tiny_target(vocab_size=len(logits), layers=1)
    for linear in (target.layers[0].self_attn.o_proj, target.layers[0].mlp.down_proj):
        linear.weight[...] *= 0
    target.embed_tokens.weight[...] = jnp.ones_like(target.embed_tokens.weight[...])
    target.norm.weight[...] = jnp.ones(32)
    target.lm_head.weight[...] = jnp.array(logits)[:, None] * jnp.ones(32) / 32
    return target


@pytest.mark.parametrize("accepted", [0, 2, 4])
def test_penalties_and_the_minimum_length_count_tokens_not_rounds(accepted):
    a, b, c, other = range(4)
    target = constant_target(3.0, 2.5, 1.2, -9.0)

    def run(expected, **settings):
        drafter = Scripted(NGram(), target, [[other]], [accepted], length=8)
        drafter.answers = jnp.array([[other, *expected]])
        engine = engine_for(target, drafter, draft_tokens=4, greedy_only=False)
        (result,) = engine.generate([[other]], max_new_tokens=7, **settings)
        assert result.trace[0].accepted == accepted
        assert result.token_ids == expected

    run([a, b, a, b, c, a, b], frequency_penalty=1)
    run([a, b, c, a, a, a, a], repetition_penalty=3)
    run([b] * 6 + [a], stop_token_ids=[a], min_new_tokens=6)


def test_logprobs_are_the_targets_own(perfect):
    params = SamplingParams(max_new_tokens=12)
    for settings in (params, dataclasses.replace(params, temperature=0.7, top_k=5)):
        (result,) = perfect.generate([PROMPT], settings)
        logits = reference_logits(TARGET, PROMPT + result.token_ids)[len(PROMPT) - 1 : -1]
        expected = jax.nn.log_softmax(logits)[jnp.arange(12), jnp.array(result.token_ids)]
        assert result.logprobs == pytest.approx(expected.tolist(), abs=1e-4)

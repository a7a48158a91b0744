"""A target that declares a window and a recurrent state gets all that the engine does."""

import jax
import numpy as np
import pytest

import specdec
from specdec import Handoff, Layout, ModelDrafter, SamplingParams, Tree, make_mesh
from specdec.testing import tiny_drafter
from specdec.testing.reference import reference_logits
from tests.engine.numpy_runner import VOCAB, NumpyRunner, answer
from tests.helpers import (
    ATOL,
    Scripted,
    accepted_counts,
    assert_no_page_is_held,
    engine_for,
    greedy,
    greedy_init,
    prompts_of,
)
from tests.own import WINDOW, hybrid

TARGET = hybrid()
PROMPTS = prompts_of(1, 35, 16, 24)
DRAFTER = Scripted(tiny_drafter("eagle3", TARGET), TARGET, PROMPTS, script=(0, 3, 1, 3, 0, 2, 3))
PARAMS = SamplingParams(max_new_tokens=26)
SIZES = {"page_size": 4, "cache_pages": 24, "prefill_tokens": 16}


def assert_right(results):
    """A stale state may leave the likeliest token as it is, so their odds are compared too."""
    for result in results:
        prompt, count = result.prompt_token_ids, len(result.token_ids)
        logprobs = jax.nn.log_softmax(reference_logits(TARGET, prompt + result.token_ids))
        expected = np.asarray(logprobs)[len(prompt) - 1 :][:count]
        assert result.token_ids == expected.argmax(axis=1).tolist()
        np.testing.assert_allclose(result.logprobs, expected.max(axis=1), atol=ATOL)
        assert result.finish_reason == "length"


@pytest.fixture
def engine():
    return engine_for(TARGET, DRAFTER, **SIZES)


def test_through_any_acceptance_preemption_and_reused_slots(engine):
    jobs, kinds = [engine.submit(prompt, PARAMS) for prompt in PROMPTS * 2], set()
    while events := engine.step():
        kinds |= {event.kind for event in events}
    results = [job.result() for job in jobs]
    assert_right(results)
    assert "preempted" in kinds
    assert accepted_counts(results) == {0, 1, 2, 3}
    assert_no_page_is_held(engine)


def test_a_prefix_hit_resumes_from_the_last_snapshot(engine):
    whole = PROMPTS[1]
    prompts = [whole, whole, [*whole[:27], 1, 2], [*whole[:9], 1]]
    results = [engine.generate([prompt], max_new_tokens=2)[0] for prompt in prompts]
    assert_right(results)
    # Chunks of 16 leave snapshots after 12, 16, 28 and 32 tokens.
    assert [result.cached_tokens for result in results] == [0, 32, 16, 0]


def on_the_host(state_shape, **options):
    """An engine for a state and every token's entries, whose calls NumPy stands in for."""
    target = hybrid(vocab_size=VOCAB)
    state = specdec.Recurrent(state_shape, lambda state, inputs: (state, inputs[1]))
    target._declared = state, *2 * target.memories[-1:]
    engine = specdec.Engine(target, page_size=4, prefill_tokens=64, **options)
    engine._loop.runner = NumpyRunner(engine._runner)
    return engine


def test_a_long_answer_evicts_no_prompts_snapshot_and_keeps_its_own_last():
    engine = on_the_host((), batch_size=1)
    first, second = prompts_of(18, 22, vocab=VOCAB)
    engine.generate([first], max_new_tokens=1)
    (long,) = engine.generate([second], max_new_tokens=120)
    prompts = second + long.token_ids, first, second
    hits = [engine.generate([prompt], max_new_tokens=1)[0].cached_tokens for prompt in prompts]
    assert hits == [140, 16, 20]


def test_fewer_requests_run_at_once_if_their_states_would_not_fit():
    engine = on_the_host((2**18,), batch_size=8, memory_budget=16 << 20)  # 1 MiB a page
    prompts = prompts_of(*range(5, 15), vocab=VOCAB)
    assert "batch: 3, since memory_budget" in engine.report()
    results = engine.generate(prompts, max_new_tokens=9)
    assert [result.token_ids for result in results] == [answer(p, 9) for p in prompts]


def test_a_request_holds_only_the_pages_that_it_will_read(engine):
    job, held = engine.submit(PROMPTS[0], max_new_tokens=60), []
    while engine.step().unfinished:
        (seat,) = engine._loop.scheduler.seats.values()
        held.append({lease.pool.retention.reads: len(lease.pages) for lease in seat.leases})
    assert_right([job.result()])
    assert max(one[0] for one in held) >= 15
    assert max(one[WINDOW] for one in held) <= 7
    assert max(one[1] for one in held) <= 6


@pytest.mark.slow
def test_a_hand_off_reaches_other_pages_and_ranks(engine):
    mesh = make_mesh(dp=2, cp=2, tp=2)
    decoder = engine_for(TARGET, DRAFTER, mesh=mesh, page_size=4, prefill_tokens=256)
    handoffs = [Handoff.from_bytes(engine.prefill(p, PARAMS).to_bytes()) for p in PROMPTS[1:]]
    assert_right(decoder.generate(handoffs))
    # What was adopted only in part is never offered to these.
    assert_right(decoder.generate(PROMPTS, PARAMS))


@pytest.mark.slow
def test_pieces_of_one_prompt_are_chained_within_a_pass():
    engine = engine_for(TARGET, None, page_size=16, max_length=256, prefill_tokens=256)
    (text,) = prompts_of(200)
    results = engine.generate([text, [*text[:192], 5], text[:70]], max_new_tokens=3)
    assert_right(results)
    assert [result.cached_tokens for result in results] == [0, 192, 0]


@pytest.mark.slow
@pytest.mark.parametrize("tree", [False, True], ids=["chain", "tree"])
def test_a_hybrid_drafts_for_itself_and_its_guesses_leave_no_trace(tree):
    drafter = ModelDrafter(TARGET)
    drafter = Tree(drafter, width=2, nodes=14) if tree else drafter
    results = engine_for(TARGET, drafter, **SIZES).generate(PROMPTS, max_new_tokens=25)
    assert_right(results)
    assert max(accepted_counts(results)) == 3
    assert tree or accepted_counts(results) == {3}


@pytest.mark.slow
def test_a_state_from_init_uses_its_few_pages_round_and_round():
    params, prompts = SamplingParams(max_new_tokens=150), prompts_of(90, 3)
    state = greedy_init(TARGET, specdec.NGram(), prompts, params, layout=Layout(page_size=16))
    assert [len(jax.tree.leaves(layer)[0]) for layer in state.cache.layers] == [12, 12, 32]
    state, _ = jax.jit(specdec.decode, static_argnums=3)(TARGET, specdec.NGram(), state, 150)
    assert state.requests.tokens[0, 90:240].tolist() == greedy(TARGET, prompts[0], 150)

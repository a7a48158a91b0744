"""IndexShare's drafts and seeds, round after round, against a cache-free reference in NumPy."""

import functools

import jax
import numpy as np
import pytest

import specdec
from specdec import Layout, SamplingParams, make_mesh
from specdec.drafters.mtp import without_index_share
from specdec.round.state import Status
from tests.helpers import ATOL, Scripted, engine_for, greedy, greedy_init, prompts_of
from tests.sparse import reference
from tests.sparse.reference import DRAFTS, SHARING, TARGET, TOP_K

# One token gives the seed [0, -1, ...], and three are fewer than the indexer keeps.
PROMPTS = prompts_of(19, 1, 16, 3)
ROUNDS = 4
EVERY_STEP = range(DRAFTS)

step = jax.jit(specdec.step)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def scripted(share=True):
    """A random drafter is hardly ever right, so a script makes rounds accept none, some and all."""
    inner = SHARING if share else without_index_share(SHARING)
    return Scripted(inner, TARGET, PROMPTS, script=(2, 5, 0, 3, 1, 5, 0))


@functools.cache
def prefilled(share=True, microbatches=1, interleave=1, split="zigzag", **mesh):
    mesh = make_mesh(**mesh) if mesh else None
    layout = Layout(page_size=4, mesh=mesh, interleave=interleave, prefill_split=split)
    options = {"draft_tokens": DRAFTS, "layout": layout, "microbatches": microbatches}
    params = SamplingParams(max_new_tokens=40)
    return greedy_init(TARGET, scripted(share), PROMPTS, params, **options)


def histories(state):
    requests = jax.device_get(state.requests)
    live = np.flatnonzero(requests.live)
    return {row: requests.tokens[row, : requests.lengths[row] + 1].tolist() for row in live}


def with_requests(state, **fields):
    return state.replace(requests=state.requests.replace(**fields))


def with_seed(state, row, entries):
    seeds = np.array(state.requests.carry.seed)
    seeds[row] = entries
    seeds = jax.device_put(seeds, state.cache.layout.mesh and state.requests.carry.seed.sharding)
    return with_requests(state, carry=state.requests.carry._replace(seed=seeds))


def check_rounds(state, rounds=ROUNDS, run=step, share=True):
    """Checks every live request's seed and draft logits. Returns the accepted counts seen."""
    accepted = set()
    for _ in range(rounds):
        before, (state, info) = state, run(TARGET, scripted(share), state)
        assert histories(before)
        for row, history in histories(before).items():
            logits, seed = reference.draft(history, (0,) if share else EVERY_STEP)
            np.testing.assert_allclose(np.asarray(info.draft_logits)[row], logits, atol=ATOL)
            if share:
                np.testing.assert_array_equal(np.asarray(before.requests.carry.seed)[row], seed)
            accepted.add(np.asarray(info.accepted)[row])
    return accepted


def test_the_reference_tells_sharing_from_recomputing_even_in_a_short_context():
    for history in histories(prefilled()).values():
        shared, recomputed = reference.draft(history)[0], reference.draft(history, EVERY_STEP)[0]
        differences = np.abs(shared - recomputed).max(axis=1)
        assert differences[0] == 0
        assert (differences[1:] > 100 * ATOL).all()


@pytest.mark.parametrize("share", [True, False])
def test_every_depth_of_every_round(share):
    assert check_rounds(prefilled(share), share=share) >= {0, 2, DRAFTS}


@pytest.mark.slow
def test_eagerly():
    check_rounds(prefilled(), rounds=2, run=specdec.step)


def test_inside_the_loop_of_rounds():
    decode = jax.jit(functools.partial(specdec.decode, rounds=ROUNDS, draft_logits=True))
    state, log = jax.device_get(decode(TARGET, scripted(), prefilled()))
    for row, prompt in enumerate(PROMPTS):
        ends = len(prompt) + 1 + np.cumsum([0, *log.added[:-1, row]])
        expected = [reference.draft(state.requests.tokens[row, :end])[0] for end in ends]
        np.testing.assert_allclose(log.draft_logits[:, row], expected, atol=ATOL)


@pytest.mark.parametrize(
    "options",
    [
        {"cp": 2},
        slow({"cp": 2, "tp": 2, "dp": 2, "microbatches": 2, "split": None}),
    ],
    ids=str,
)
def test_over_ranks_and_in_halves(options):
    assert check_rounds(prefilled(**options)) >= {0, 2, DRAFTS}


@pytest.mark.parametrize("slots", [[2, 0, 3, 1], [4, 2, 4, 0]], ids=["permuted", "padded"])
def test_seeds_follow_their_requests(slots):
    state, _ = step(TARGET, scripted(), prefilled())
    check_rounds(state.take(np.array(slots)), rounds=2)


def test_a_finished_request_loses_its_seed_and_disturbs_nobody():
    status = np.array([Status.RUNNING, Status.RUNNING, Status.STOP, Status.RUNNING], np.int32)
    state, _ = step(TARGET, scripted(), with_requests(prefilled(), status=status))
    assert (state.requests.carry.seed[2] == -1).all()
    check_rounds(state, rounds=2)


@pytest.mark.slow
def test_reused_slots_prefix_hits_and_hand_offs_in_pools_of_nan():
    engine = engine_for(TARGET, scripted(), batch_size=2, draft_tokens=DRAFTS, prefill_tokens=8)
    results = engine.generate([*PROMPTS, PROMPTS[0]], max_new_tokens=12)
    results += engine.generate([engine.prefill(PROMPTS[2], max_new_tokens=12)])
    assert results[4].cached_tokens == 16
    for result in results:
        assert result.token_ids == greedy(TARGET, result.prompt_token_ids, 12)
        for one in result.trace:
            history = result.prompt_token_ids + result.token_ids[: one.emitted]
            np.testing.assert_allclose(one.draft_logits, reference.draft(history)[0], atol=ATOL)


@pytest.mark.parametrize("mesh", [{}, {"cp": 2}], ids=str)
@pytest.mark.parametrize(
    ("seed", "valid"),
    [
        pytest.param([-1] * TOP_K, False, id="none"),
        pytest.param([0, 1, 2, 3, 4, -2], False, id="below-empty"),
        pytest.param([0, 1, 2, 3, 4, 16], False, id="uncommitted"),
        pytest.param([2**31 - 1] * TOP_K, False, id="wild"),
        pytest.param([0, -1, -1, -1, -1, -1], True, id="wrong-but-valid"),
    ],
)
def test_a_corrupt_seed_changes_only_its_own_drafts(mesh, seed, valid):
    state, victim, others = prefilled(**mesh), 2, [0, 1, 3]
    _, clean = jax.device_get(step(TARGET, scripted(), state))
    after, info = step(TARGET, scripted(), with_seed(state, victim, seed))
    logits = np.asarray(info.draft_logits)

    assert not clean.fell_back.any()
    assert info.fell_back.tolist() == [False, False, not valid, False]
    np.testing.assert_array_equal(logits[others], clean.draft_logits[others])
    assert np.abs(logits[victim] - clean.draft_logits[victim]).max() > 100 * ATOL
    # Without a valid seed the first later step runs the indexer, and the rest reuse its choice.
    fallback = reference.draft(histories(state)[victim], indexed_steps=(0, 1))[0]
    assert np.allclose(logits[victim], fallback, atol=ATOL) != valid
    check_rounds(after, rounds=1)


@pytest.fixture(scope="module")
def counted_step():
    """A round of the drafter itself that also says how often its indexer really ran."""
    runs = []
    score = specdec.memory.paged.paged_index_scores

    def counting(*args, **kwargs):
        jax.debug.callback(lambda: runs.append(None))
        return score(*args, **kwargs)

    def run(drafter, state):
        runs.clear()
        state, _ = step(TARGET, drafter, state)
        jax.block_until_ready(state)
        jax.effects_barrier()
        return state, len(runs) - sum(layer.has_indexer for layer in TARGET.layers)

    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(specdec.memory.paged, "paged_index_scores", counting)
        yield run
    jax.clear_caches()


@pytest.mark.slow
def test_the_indexer_runs_once_a_round_with_sharing_and_five_times_without(counted_step):
    state = prefilled()
    for _ in range(2):
        state, runs = counted_step(SHARING, state)
        assert runs == 1
    assert counted_step(without_index_share(SHARING), prefilled(share=False))[1] == DRAFTS


@pytest.mark.slow
def test_only_a_live_request_without_a_seed_costs_a_second_run(counted_step):
    state = with_seed(prefilled(), 2, -1)
    assert counted_step(SHARING, state)[1] == 2
    assert counted_step(SHARING, state.take(np.array([0, 1, 4, 3])))[1] == 1


def test_corrupt_seeds_change_nobodys_output(counted_step):
    state, rng = prefilled(), np.random.default_rng(0)
    for row in range(8):
        state, _ = counted_step(SHARING, with_seed(state, row % 4, rng.integers(-2, 22, TOP_K)))
    for prompt, history in zip(PROMPTS, histories(state).values(), strict=True):
        assert history[len(prompt) :] == greedy(TARGET, prompt, len(history) - len(prompt))

"""Each pass's rank-local metadata comes from the global lengths of that moment."""

import jax
import jax.numpy as jnp
import numpy as np

import specdec
from pallas_kernels import paged_gqa
from specdec import Layout, SamplingParams, attend_across_ranks, local_seq_lens, make_mesh
from specdec.drafters.eagle import Eagle
from specdec.memory.dense import masked_attention
from specdec.memory.kind import FOREVER
from specdec.memory.paged import NOWHERE
from tests.helpers import greedy_init, paged, pair, prompts_of


def view_on(ranks, cached, rows, **layout):
    cache = paged([], [[5, 3, 4]], Layout(page_size=4, mesh=make_mesh(cp=ranks), **layout))
    return cache.view(jnp.array([cached]), jnp.array([rows]), jnp.arange(rows))


def test_causal_limits_are_not_aligned_to_the_local_end():
    assert view_on(2, 7, 3).key_limits[1, 0].tolist() == [4, 4, 5]
    assert view_on(2, 3, 3).key_limits[:, 0].tolist() == [[2, 3, 3], [2, 2, 3]]


def test_only_the_owner_writes_and_one_page_id_spans_all_ranks():
    view = view_on(2, 5, 4, interleave=2)
    assert view.pages[FOREVER][:, 0].tolist() == [
        [5, NOWHERE, NOWHERE, 3],
        [NOWHERE, 5, 5, NOWHERE],
    ]
    assert view.offsets[0].tolist() == [3, 2, 3, 0]


def limits_at_each_draft_step(monkeypatch):
    """Four ranks, interleave 2; requests of 10 and 1 tokens, and two padded rows."""
    target, drafter = pair("eagle", layers=1)
    layout, params = Layout(page_size=4, mesh=make_mesh(cp=4), interleave=2), SamplingParams()
    state = greedy_init(target, drafter, prompts_of(10, 1), params, draft_tokens=4, layout=layout)
    advance, seen = Eagle.advance, []

    def watched(self, target, state, tokens, view, caches):
        if tokens.shape[1] == 1:  # a draft step, not draft-extend
            jax.debug.callback(
                lambda *x: seen.append(x), view.positions[0, 0], view.key_limits[..., 0]
            )
        return advance(self, target, state, tokens, view, caches)

    def draft_steps(state):
        return specdec.step(target, drafter, state.take(jnp.array([0, 9, 1, 9])))

    monkeypatch.setattr(Eagle, "advance", watched)
    jax.block_until_ready(jax.jit(draft_steps)(state))
    jax.effects_barrier()
    return [limits.T.tolist() for _, limits in sorted(seen, key=lambda x: int(x[0]))]


def test_eagle_has_padded_rank_local_lengths_at_each_draft_step(monkeypatch):
    nothing = [0, 0, 0, 0]
    assert limits_at_each_draft_step(monkeypatch) == [
        [[4, 3, 2, 2], nothing, [2, 0, 0, 0], nothing],
        [[4, 4, 2, 2], nothing, [2, 1, 0, 0], nothing],
        [[4, 4, 3, 2], nothing, [2, 2, 0, 0], nothing],
    ]


def test_rank_local_attention_under_pmap_with_empty_ranks_and_rows():
    ranks, rng = 4, np.random.default_rng(0)
    q, (keys, values) = rng.normal(size=(1, 4, 4, 8)), rng.normal(size=(2, 1, 14, 2, 8))
    lengths = np.array([[14, 1, 0, 5]])
    caches = np.full((2, ranks, 2, 4, 16), np.nan)
    for position in range(14):
        place = specdec.owner(position, ranks, 2), 1, specdec.local_slot(position, ranks, 2)
        caches[:, *map(int, place)] = keys[0, position].ravel(), values[0, position].ravel()

    def attend(k_pool, v_pool):
        limits = local_seq_lens(lengths, ranks, jax.lax.axis_index("ranks"), 2)
        arguments = jnp.asarray(q), k_pool, v_pool, jnp.array([[1]]), limits
        return attend_across_ranks(paged_gqa, *arguments, scale=0.3, axis_name="ranks")

    found = jax.pmap(attend, "ranks")(*caches.astype(np.float32))
    mask = np.arange(14) < lengths[..., None]
    expected = masked_attention(*map(jnp.asarray, (q, keys, values, mask)), 0.3)
    for each_rank, whole in zip(found, expected, strict=True):
        np.testing.assert_allclose(each_rank, np.stack([whole] * ranks), atol=1e-5, equal_nan=False)

"""The ranks that split the cache split the weights too."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from specdec import Layout, make_mesh
from specdec.parallel.experts import ExpertSplit
from specdec.parallel.weights import shard_weights, weight_sharding
from specdec.testing import tiny_drafter, tiny_target
from tests.helpers import (
    Scripted,
    accepted_counts,
    assert_same,
    engine_for,
    prompts_of,
    slow_unless,
)

BOTH = ("tp", "cp")
REPLICATED = r"norm|\.gate\.|indexer|_a_proj|\.fc\.|eh_proj|d2t"
PROMPTS = prompts_of(1, 6, 35)


def share(tree):
    """The most that a device holds of these arrays."""
    leaves = jax.tree.leaves(tree)
    held = sum(max(shard.data.nbytes for shard in x.addressable_shards) for x in leaves)
    return held / sum(x.nbytes for x in leaves)


@pytest.mark.parametrize(
    ("rows", "prefill_split", "axes"),
    [(24, None, BOTH), (8, None, "tp"), (9, None, "cp"), (7, None, None), (24, "zigzag", "tp")],
)
def test_a_matrix_is_split_as_far_as_it_divides(rows, prefill_split, axes):
    layout = Layout(mesh=make_mesh(cp=3, tp=2), prefill_split=prefill_split)
    assert weight_sharding(layout, "mlp.up_proj.weight", (rows, 6)).spec == P(axes, None)
    assert weight_sharding(layout, "mlp.down_proj.weight", (6, rows)).spec == P(None, axes)


@pytest.mark.parametrize(
    ("experts", "width", "split"),
    [
        (256, 2048, ExpertSplit(sliced=BOTH)),
        (128, 768, ExpertSplit(whole=BOTH)),
        (32, 2880, ExpertSplit(whole=BOTH)),
        (60, 1408, ExpertSplit(sliced=BOTH)),
        (6, 15, ExpertSplit(whole="tp")),
    ],
)
def test_experts_stay_whole_where_slices_would_be_thin(experts, width, split):
    assert ExpertSplit.of(Layout(mesh=make_mesh(cp=4, tp=2)), experts, width) == split


def test_the_up_projection_of_latents_is_split_only_between_heads():
    attention = tiny_target("deepseek_v3").layers[0].self_attn  # four heads, in 64 rows
    placed = shard_weights(attention, Layout(mesh=make_mesh(cp=4, tp=2)))
    assert (share(placed.kv_b_proj), share(placed.q_b_proj)) == (1 / 2, 1 / 8)


CASES = [("glm_moe_dsa", "mtp", 4), ("qwen3", "eagle3", 2)]


@pytest.mark.parametrize(("family", "method", "cp"), slow_unless(CASES[1:], CASES))
def test_four_devices_hold_a_quarter_each_and_compute_what_one_does(family, method, cp):
    target = tiny_target(family, vocab_size=80)
    drafter = Scripted(tiny_drafter(method, target), target, PROMPTS, (0, 3, 1, 3, 0, 2, 3))
    expected = engine_for(target, drafter).generate(PROMPTS, max_new_tokens=20)
    engine = engine_for(target, drafter, mesh=make_mesh(cp=cp, tp=4 // cp))
    assert_same(engine.generate(PROMPTS, max_new_tokens=20), expected)
    assert accepted_counts(expected) == {0, 1, 2, 3}

    for path, weight in jax.tree.leaves_with_path((engine.target, engine.drafter.inner)):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        assert share(weight) == (1 if re.search(REPLICATED, name) else 1 / 4), name
    state, heads = engine._runner.state, 4 // cp if family == "qwen3" else 1
    np.testing.assert_allclose(share(state.cache.layers), 1 / cp / heads)

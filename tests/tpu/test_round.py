"""A whole context-parallel round compiles for four chips, at real widths with abstract weights."""

import collections

import jax
import pytest

from specdec.parallel.layout import Layout, make_mesh
from specdec.round.step import step
from tests.tpu.compiler import copies_of, four_chips, kernels_in, needs_libtpu
from tests.tpu.rounds import DRAFTS, abstract_round

pytestmark = needs_libtpu


def compile_round(generation, family, **options):
    layout = Layout(mesh=make_mesh(cp=4, devices=four_chips(generation)))
    target, drafter, state = abstract_round(layout, family)
    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        lowered = jax.jit(step, donate_argnums=2).lower(target, drafter, state)
    program = lowered.compile(options).as_text()

    assert "all-reduce" in program
    for pool in state.cache.layers[0].stored.values():
        shard = pool.sharding.shard_shape(pool.shape)
        assert f"bf16[{','.join(map(str, shard))}]" in program
        assert not copies_of(shard, program)
        assert not copies_of(pool.shape, program)
    return collections.Counter(kernels_in(program))


# The target's two layers, a draft step for each draft but the first, and draft-extend.
ATTENTIONS = 2 + (DRAFTS - 1) + 1
MATMULS = 3 * (ATTENTIONS - 1)


@pytest.mark.parametrize("generation", ["v5p"])
def test_dense_round(generation):
    kernels = compile_round(generation, "deepseek_v3")
    assert kernels == {"paged_mla": ATTENTIONS, "grouped_matmul": MATMULS}


@pytest.mark.parametrize("generation", ["v7x"])
def test_sparse_round(generation):
    # Less effort halves the time that this takes to compile.
    kernels = compile_round(generation, "glm_moe_dsa", optimization_level="O0")
    # An indexer runs in the target's first layer, in draft-extend, and for want of a seed.
    assert kernels == {"sparse_mla": ATTENTIONS, "paged_index_scores": 3, "grouped_matmul": MATMULS}

"""A whole context-parallel round compiles for four chips, at real widths with abstract weights."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from specdec.cache import pool_spec
from specdec.drafters.head import VocabConfig
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.models.config import (
    IndexerConfig,
    LayerConfig,
    MLAConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
)
from specdec.models.transformer import Transformer
from specdec.parallel.layout import Layout, make_mesh
from specdec.params import SamplingParams
from specdec.prefill import init
from specdec.step import step
from tests.tpu.compiler import copies_of, four_chips, kernels_in, needs_libtpu, placed

pytestmark = needs_libtpu

DEEPSEEK_V3 = MLAConfig(
    heads=128, q_rank=1536, kv_rank=512, nope_dim=128, rope_dim=64, value_dim=128
)
GLM_5_2 = MLAConfig(
    heads=64,
    q_rank=2048,
    kv_rank=512,
    nope_dim=192,
    rope_dim=64,
    value_dim=256,
    indexer=IndexerConfig(heads=32, head_dim=128, top_k=2048, rope_dim=64),
)
EXPERTS = MoEConfig(width=2048, experts=16, experts_per_token=8, shared_experts=1)
BATCH, LENGTH, DRAFTS, VOCAB_SIZE = 7, 81_920, 2, 1024


def compile_round(generation, family, attention, hidden, **options):
    """Two layers, of which the second has experts and shares any indexer, and an MTP layer."""
    last = LayerConfig(hidden=hidden, attention=attention, mlp=EXPERTS)
    layers = (
        dataclasses.replace(last, mlp=MLPConfig(width=2 * hidden)),
        dataclasses.replace(last, attention=dataclasses.replace(attention, indexer=None)),
    )
    config = ModelConfig(family=family, vocab_size=VOCAB_SIZE, layers=layers, max_length=LENGTH)
    mtp = MTPConfig(layer=last, vocab=VocabConfig(size=VOCAB_SIZE), index_share=True)
    layout = Layout(mesh=make_mesh(cp=4, devices=four_chips(generation)))

    def build():
        target = Transformer(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
        drafter = MTP(mtp, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
        params = SamplingParams(max_new_tokens=LENGTH)
        state = init(target, drafter, [[1]] * BATCH, params, draft_tokens=DRAFTS, layout=layout)
        return target, drafter, state

    def split(cache):
        return cache.replace(pools=placed(cache.pools, layout.sharding(pool_spec(layout, 1))))

    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        target, drafter, state = placed(jax.eval_shape(build), layout.sharding(jax.P()))
        state = state.replace(cache=split(state.cache), draft_cache=split(state.draft_cache))
        lowered = jax.jit(step, donate_argnums=2).lower(target, drafter, state)
    program = lowered.compile(options).as_text()

    assert "all-reduce" in program
    for pool in state.cache.pools[0].values():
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
    kernels = compile_round(generation, "deepseek_v3", DEEPSEEK_V3, 7168)
    assert kernels == {"paged_mla": ATTENTIONS, "grouped_matmul": MATMULS}


@pytest.mark.parametrize("generation", ["v7x"])
def test_sparse_round(generation):
    # Less effort halves the time that this takes to compile.
    kernels = compile_round(generation, "glm_moe_dsa", GLM_5_2, 6144, optimization_level="O0")
    # An indexer runs in the target's first layer, in draft-extend, and for want of a seed.
    assert kernels == {"sparse_mla": ATTENTIONS, "paged_index_scores": 3, "grouped_matmul": MATMULS}

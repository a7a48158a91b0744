"""The arguments of a whole round at real widths, with abstract weights."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from specdec.drafters.head import VocabConfig
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.families.decoder import DecoderConfig, Transformer
from specdec.layers.config import (
    IndexerConfig,
    LayerConfig,
    MLAConfig,
    MLPConfig,
    MoEConfig,
)
from specdec.memory.paged import pages_spec
from specdec.policy.params import SamplingParams
from specdec.round.start import init
from tests.tpu.compiler import placed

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
MODELS = {"deepseek_v3": (DEEPSEEK_V3, 7168), "glm_moe_dsa": (GLM_5_2, 6144)}
"""Each family's attention and hidden width."""
EXPERTS = MoEConfig(width=2048, experts=16, experts_per_token=8, shared_experts=1)
BATCH, LENGTH, DRAFTS, VOCAB_SIZE = 7, 81_920, 2, 1024


def abstract_round(layout, family):
    """Two layers, of which the second has experts and shares any indexer, and an MTP layer."""
    attention, hidden = MODELS[family]
    last = LayerConfig(hidden=hidden, attention=attention, mlp=EXPERTS)
    layers = (
        dataclasses.replace(last, mlp=MLPConfig(width=2 * hidden)),
        dataclasses.replace(last, attention=dataclasses.replace(attention, indexer=None)),
    )
    config = DecoderConfig(family=family, vocab_size=VOCAB_SIZE, layers=layers, max_length=LENGTH)
    mtp = MTPConfig(layer=last, vocab=VocabConfig(size=VOCAB_SIZE), index_share=True)

    def build():
        target = Transformer(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
        drafter = MTP(mtp, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
        params = SamplingParams(max_new_tokens=LENGTH)
        state = init(target, drafter, [[1]] * BATCH, params, draft_tokens=DRAFTS, layout=layout)
        return target, drafter, state

    def split(cache):
        return cache.replace(layers=placed(cache.layers, layout.sharding(pages_spec(layout, 1))))

    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        target, drafter, state = placed(jax.eval_shape(build), layout.sharding(jax.P()))
        state = state.replace(cache=split(state.cache), draft_cache=split(state.draft_cache))
    return target, drafter, state

"""Real models' shapes with RANDOM WEIGHTS, and drafters with FORCED ACCEPTANCE.

A target here always predicts the id after its input: its embedding outweighs what the layers add,
and its head is that embedding shifted by one. So tokens, and the experts that they pick, vary as in
real text, while `Forced` knows the right drafts.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from specdec import Context, Draft, Drafter, Plain
from specdec.drafters.base import Carry
from specdec.drafters.dflash import DFlash, DFlashConfig
from specdec.drafters.eagle3 import Eagle3, Eagle3Config
from specdec.drafters.head import VocabConfig
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.drafters.wrapper import Wrapper
from specdec.families.decoder import DecoderConfig, Transformer
from specdec.layers import config as c
from specdec.layers.norms import CentredNorm
from specdec.memory.kind import Caches


def _model(family: str, vocab: int, *layers: c.LayerConfig) -> DecoderConfig:
    return DecoderConfig(family=family, vocab_size=vocab, layers=layers, max_length=32_768)


def _layer(hidden: int, attention: Any, mlp: int | c.MoEConfig, **more: Any) -> c.LayerConfig:
    wide = c.MLPConfig(width=mlp) if isinstance(mlp, int) else mlp
    return c.LayerConfig(hidden=hidden, attention=attention, mlp=wide, **more)


_QWEN = _layer(4096, c.GQAConfig(heads=32, kv_heads=8, head_dim=128, qk_norm=True), 12_288)
_MLA = c.MLAConfig(heads=16, q_rank=None, kv_rank=512, nope_dim=128, rope_dim=64, value_dim=128)
_MOE = c.MoEConfig(width=1408, experts=64, experts_per_token=6, shared_experts=2, scoring="softmax")
_LITE = [_layer(2048, _MLA, 10_944), *26 * [_layer(2048, _MLA, _MOE)]]
_EXPERTS = c.MoEConfig(width=768, experts=128, experts_per_token=8, scoring="softmax")
_A3B = _layer(2048, c.GQAConfig(heads=32, kv_heads=4, head_dim=128, qk_norm=True), _EXPERTS)
_DELTA = c.DeltaNetConfig(key_heads=16, value_heads=48, key_dim=128, value_dim=128)
_GATED = c.GQAConfig(
    heads=24, kv_heads=4, head_dim=256, qk_norm=True, gated=True, rope=c.RopeConfig(fraction=0.25)
)
_HYBRID = [_layer(5120, kind, 17_408, centred_norms=True) for kind in (*3 * [_DELTA], _GATED)]
MODELS = {
    "qwen3-8b": _model("qwen3", 151_936, *36 * [_QWEN]),
    "deepseek-v2-lite": _model("deepseek_v2", 102_400, *_LITE),
    "qwen3-30b-a3b": _model("qwen3_moe", 151_936, *48 * [_A3B]),
    "qwen3.5-27b": _model("qwen3_5_text", 248_320, *16 * _HYBRID),
}


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: jnp.dtype, scale: float = 1) -> jax.Array:
    return scale * jax.random.normal(jax.random.key(seed, impl="rbg"), shape, dtype)


def _random[M](build: Callable[..., M], config: object) -> M:
    abstract = jax.eval_shape(lambda: build(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16))
    leaves, structure = jax.tree.flatten(abstract)
    weights = [
        normal(seed, x.shape, x.dtype, 0.02) if x.ndim > 1 else jnp.ones(x.shape, x.dtype)
        for seed, x in enumerate(leaves)
    ]
    model = jax.tree.unflatten(structure, weights)
    for _, node in nnx.iter_graph(model):
        if isinstance(node, CentredNorm):
            node.weight[...] -= node.offset
    return model


def random_target(config: DecoderConfig) -> Transformer:
    target = _random(Transformer, config)
    assert target.lm_head is not None
    target.embed_tokens.weight[...] = 512 * jnp.roll(target.head, -1, axis=0)
    return target


def random_drafter(method: str, target: Transformer) -> Drafter:
    """The published drafters' shapes: EAGLE-3 with a quarter-size head, DFlash with five layers."""
    config, depth = target.config, len(target.layers)
    layer, vocab = config.layers[-1], VocabConfig(size=config.vocab_size)
    match method:
        case "eagle3":
            reduced = VocabConfig(
                size=vocab.size, draft_size=min(32_000, vocab.size // 4), own_head=True
            )
            if isinstance(mlp := layer.mlp, c.MoEConfig):  # as wide as a token's experts together
                layer = dataclasses.replace(
                    layer, mlp=c.MLPConfig(width=mlp.width * mlp.experts_per_token)
                )
            taps = (2, depth // 2, depth - 3)
            eagle3 = Eagle3Config(
                layers=(layer,), vocab=reduced, taps=taps, target_hidden=layer.hidden
            )
            return _random(Eagle3, eagle3)
        case "dflash":
            dflash = DFlashConfig(
                layers=5 * (layer,),
                causal=5 * (False,),
                vocab=vocab,
                taps=tuple(2 + n * (depth - 4) // 4 for n in range(5)),
                target_hidden=layer.hidden,
                block_size=16,
                mask_token_id=0,
            )
            return _random(DFlash, dflash)
        case "mtp":
            return _random(MTP, MTPConfig(layer=layer, vocab=vocab))
    return Plain()


class Forced(Wrapper):
    """Does all of a drafter's work, then drafts the next ids, of which `right` are correct."""

    def __init__(self, inner: Drafter, right: int):
        super().__init__(inner)
        self.right, self.zero = right, nnx.data(jnp.int32(0))

    def propose(
        self, target: Transformer, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        draft, caches = self.inner.propose(target, caches, carry, context)
        ahead = jnp.arange(context.draft_tokens)
        tokens = context.anchor[:, None] + 1 + ahead + 100 * (ahead >= self.right)
        # The compiler cannot know that this is zero, so it must keep the real drafts.
        tokens = (tokens + self.zero * draft.tokens.sum()) % target.config.vocab_size
        return draft.replace(tokens=tokens, valid=jnp.ones(tokens.shape, bool)), caches

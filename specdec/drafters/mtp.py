"""Multi-token prediction as in DeepSeek-V3 and GLM: one extra layer, applied recursively."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from specdec.drafters.head import VocabConfig
from specdec.drafters.recurrent import RecurrentDrafter
from specdec.models.config import LayerConfig
from specdec.models.linear import Linear
from specdec.models.norms import RMSNorm
from specdec.models.transformer import FINAL, DecoderLayer, Transformer, cache_spec, run_layers
from specdec.models.view import LayerSpec, Pools, View


@dataclass(frozen=True, kw_only=True)
class MTPConfig:
    layer: LayerConfig
    vocab: VocabConfig


class MTP(RecurrentDrafter):
    taps = (FINAL,)

    def __init__(self, config: MTPConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32):
        self.config = config
        self.hidden = hidden = config.layer.hidden
        super().__init__(config.vocab, hidden, rngs=rngs, dtype=dtype)
        self.enorm = RMSNorm(hidden, config.layer.norm_eps, dtype=dtype)
        self.hnorm = RMSNorm(hidden, config.layer.norm_eps, dtype=dtype)
        self.eh_proj = Linear(2 * hidden, hidden, rngs=rngs, dtype=dtype)
        self.layer = DecoderLayer(config.layer, rngs=rngs, dtype=dtype)
        self.norm = RMSNorm(hidden, config.layer.norm_eps, dtype=dtype)

    @property
    def cache_spec(self) -> tuple[LayerSpec, ...]:
        return cache_spec([self.layer])

    def advance(
        self, target: Transformer, state: Array, next_tokens: Array, view: View, pools: Pools
    ) -> tuple[Array, Pools]:
        # The embedding comes first, as in the released weights; the paper writes the reverse.
        parts = [self.enorm(self.embed(target, next_tokens)), self.hnorm(state)]
        x = self.eh_proj(jnp.concatenate(parts, axis=-1))
        stream, pools = run_layers([self.layer], x, view, pools)
        return self.norm(stream[-1]), pools

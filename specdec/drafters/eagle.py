"""EAGLE-1: predicts the target's next final state from its last one and the next token."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from specdec.drafters.head import VocabConfig
from specdec.drafters.recurrent import RecurrentDrafter
from specdec.families.target import FINAL, Target
from specdec.layers.config import LayerConfig
from specdec.layers.decoder import DecoderLayer, cache_spec, run_layers
from specdec.layers.linear import Linear
from specdec.memory.declared import LayerSpec
from specdec.memory.kind import Caches
from specdec.memory.view import View


@dataclass(frozen=True, kw_only=True)
class EagleConfig:
    layers: tuple[LayerConfig, ...]
    vocab: VocabConfig
    fc_bias: bool = True


class Eagle(RecurrentDrafter):
    taps = (FINAL,)

    def __init__(self, config: EagleConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32):
        self.config = config
        self.hidden = hidden = config.layers[0].hidden
        super().__init__(config.vocab, hidden, rngs=rngs, dtype=dtype)
        self.fc = Linear(2 * hidden, hidden, bias=config.fc_bias, rngs=rngs, dtype=dtype)
        self.layers = nnx.List(
            DecoderLayer(layer, input_norm=index > 0, rngs=rngs, dtype=dtype)
            for index, layer in enumerate(config.layers)
        )

    @property
    def cache_spec(self) -> tuple[LayerSpec, ...]:
        return cache_spec(self.layers)

    def advance(
        self, target: Target, state: Array, tokens: Array, view: View, caches: Caches
    ) -> tuple[Array, Caches]:
        x = self.fc(jnp.concatenate([self.embed(target, tokens), state], axis=-1))
        stream, caches = run_layers(self.layers, x, view, caches)
        return stream[-1], caches

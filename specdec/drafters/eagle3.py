"""EAGLE-3 and 3.1: drafts from a fusion of low, middle and high target states."""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from specdec.drafters.head import VocabConfig
from specdec.drafters.recurrent import RecurrentDrafter
from specdec.families.target import Target
from specdec.layers.config import LayerConfig
from specdec.layers.decoder import DecoderLayer, cache_spec, run_layers
from specdec.layers.linear import Linear
from specdec.layers.norms import RMSNorm
from specdec.memory.declared import LayerSpec
from specdec.memory.kind import Caches
from specdec.memory.view import View


@dataclass(frozen=True, kw_only=True)
class Eagle3Config:
    layers: tuple[LayerConfig, ...]
    vocab: VocabConfig
    taps: tuple[int, ...]
    target_hidden: int
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    """One norm over the concatenated taps."""
    fc_norm: bool = False
    """A norm for each tap."""
    norm_output: bool = False
    """Feed back the state after the final norm, not before it."""


class FusionLayer(DecoderLayer):
    """A layer whose attention reads the token's embedding beside the state."""

    def __init__(self, config: LayerConfig, *, rngs: nnx.Rngs, dtype: DTypeLike):
        super().__init__(config, attention_inputs=2 * config.hidden, rngs=rngs, dtype=dtype)
        self.hidden_norm = RMSNorm(config.hidden, config.norm_eps, dtype=dtype)


class Eagle3(RecurrentDrafter):
    def __init__(self, config: Eagle3Config, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32):
        self.config, self.taps = config, config.taps
        first, *later = config.layers
        self.hidden = first.hidden
        super().__init__(config.vocab, first.hidden, config.target_hidden, rngs=rngs, dtype=dtype)
        norm = partial(RMSNorm, eps=first.norm_eps, dtype=dtype)
        tapped = len(config.taps) * config.target_hidden
        if config.norm_before_fc:
            self.input_norm = norm(tapped)
        if config.fc_norm:
            self.fc_norm = nnx.List(norm(config.target_hidden) for _ in config.taps)
        self.fc = Linear(tapped, first.hidden, rngs=rngs, dtype=dtype)
        self.layers = nnx.List(
            [FusionLayer(first, rngs=rngs, dtype=dtype)]
            + [DecoderLayer(layer, rngs=rngs, dtype=dtype) for layer in later]
        )
        self.norm = norm(first.hidden)

    @property
    def cache_spec(self) -> tuple[LayerSpec, ...]:
        return cache_spec(self.layers)

    def fuse(self, features: tuple[Array, ...]) -> Array:
        x = jnp.concatenate(features, axis=-1)
        if self.config.norm_before_fc:
            x = self.input_norm(x)
        if self.config.fc_norm:
            taps = zip(self.fc_norm, jnp.split(x, len(features), axis=-1), strict=True)
            x = jnp.concatenate([norm(tap) for norm, tap in taps], axis=-1)
        return self.fc(x)

    def advance(
        self, target: Target, state: Array, tokens: Array, view: View, caches: Caches
    ) -> tuple[Array, Caches]:
        first, *later = self.layers
        assert isinstance(first, FusionLayer)
        embedded, normed = first.normed(self.embed(target, tokens)), first.hidden_norm(state)
        attended, cache = first.self_attn(jnp.concatenate([embedded, normed], -1), view, caches[0])
        residual = normed if self.config.norm_before_residual else state
        x = first.feed_forward(residual + attended, view)
        stream, caches = run_layers(later, x, view, caches[1:])
        return self.norm(stream[-1]) if self.config.norm_output else stream[-1], (cache, *caches)

    def logits(self, target: Target, state: Array) -> Array:
        return super().logits(target, state if self.config.norm_output else self.norm(state))

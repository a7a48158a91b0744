"""EAGLE-3 and 3.1: drafts from a fusion of low, middle and high target states."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from specdec.drafters.base import Carry, Context
from specdec.drafters.candidates import Candidates
from specdec.drafters.head import VocabConfig
from specdec.drafters.lookup import Lookup, Match
from specdec.drafters.recurrent import RecurrentDrafter
from specdec.families.target import Target
from specdec.layers.config import LayerConfig
from specdec.layers.decoder import DecoderLayer, cache_spec, run_layers
from specdec.layers.linear import Linear
from specdec.layers.norms import RMSNorm
from specdec.memory.declared import LayerSpec
from specdec.memory.kind import Caches
from specdec.memory.view import View
from specdec.policy.draft import Draft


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
    lookup: int = 0
    """The longest match that its lookup head tells apart; 0 if it has none."""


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
        self.recall, longest = config.lookup or 1, config.lookup
        self.lookup = Lookup(longest, first.hidden, rngs=rngs, dtype=dtype) if longest else None

    def with_lookup(self, longest: int) -> Self:
        """The same drafter with an untrained lookup head, or with none for 0, unless it is so."""
        if longest == self.config.lookup:
            return self
        drafter, dtype = copy.copy(self), self.norm.weight.dtype
        drafter.config, drafter.recall = replace(self.config, lookup=longest), longest or 1
        if longest:
            head = Lookup(longest, self.hidden, rngs=nnx.Rngs(0), dtype=dtype)
            drafter.lookup = nnx.data(jax.tree.map(jnp.zeros_like, head))
        else:
            drafter.lookup = nnx.static(None)
        return drafter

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

    def normed(self, state: Array) -> Array:
        return state if self.config.norm_output else self.norm(state)

    def logits(self, target: Target, state: Array) -> Array:
        return super().logits(target, self.normed(state))

    def pointed(self, target: Target, state: Array, match: Match) -> Candidates:
        """The logits, as the lookup head changes them for `match`."""
        assert self.lookup is not None
        scores = Candidates(self.logits(target, state), self.vocab)
        return self.lookup.pointed(target, self.normed(state), scores, match)

    def candidates(
        self, target: Target, state: Array, recent: Array, context: Context
    ) -> Candidates:
        if self.lookup is None:
            return super().candidates(target, state, recent, context)
        anchor = jnp.expand_dims(context.lengths, range(1, state.ndim - 1))
        return self.pointed(target, state, Match.of(context.tokens, recent, 0 * anchor, anchor))

    def propose(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        draft, caches = super().propose(target, caches, carry, context)
        return draft if self.lookup is None else draft.replace(vocab=None), caches

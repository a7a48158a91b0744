"""Multi-token prediction as in DeepSeek-V3, GLM and Qwen: one extra layer, applied recursively."""

import copy
from dataclasses import dataclass, replace
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from specdec.drafters.base import Carry, Committed, Context, Drafter
from specdec.drafters.candidates import Candidates
from specdec.drafters.head import VocabConfig
from specdec.drafters.index_share import Seed, Seeded, empty_seed, seed_or_else
from specdec.drafters.recurrent import RecurrentDrafter
from specdec.families.target import FINAL, Target
from specdec.layers.config import LayerConfig
from specdec.layers.decoder import DecoderLayer, cache_spec, run_layers
from specdec.layers.indexer import SparseView
from specdec.layers.linear import Linear
from specdec.layers.mla import MLA
from specdec.layers.norms import rms_norm_kind
from specdec.memory.declared import LayerSpec
from specdec.memory.kind import Caches
from specdec.memory.view import View
from specdec.policy.draft import Draft


@dataclass(frozen=True, kw_only=True)
class MTPConfig:
    layer: LayerConfig
    vocab: VocabConfig
    index_share: bool = False
    """Whether a layer with an indexer runs it once a round; see `index_share.py`."""

    @property
    def seed_size(self) -> int:
        """The entries of an IndexShare seed; 0 if there is none."""
        indexer = getattr(self.layer.attention, "indexer", None)
        return indexer.top_k if self.index_share and indexer else 0


class MTP(RecurrentDrafter):
    taps = (FINAL,)

    def __init__(self, config: MTPConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32):
        self.config = config
        self.hidden = hidden = config.layer.hidden
        super().__init__(config.vocab, hidden, rngs=rngs, dtype=dtype)
        norm = partial(rms_norm_kind(config.layer.centred_norms), eps=config.layer.norm_eps)
        self.enorm, self.hnorm = norm(hidden, dtype=dtype), norm(hidden, dtype=dtype)
        self.eh_proj = Linear(2 * hidden, hidden, rngs=rngs, dtype=dtype)
        self.layer = DecoderLayer(config.layer, rngs=rngs, dtype=dtype)
        self.norm = norm(hidden, dtype=dtype)

    @property
    def cache_spec(self) -> tuple[LayerSpec, ...]:
        return cache_spec([self.layer])

    def advance(
        self, target: Target, state: Array, tokens: Array, view: View, caches: Caches
    ) -> tuple[Array, Caches]:
        x = self.layer_input(target, state, tokens)
        stream, caches = run_layers([self.layer], x, view, caches)
        return self.norm(stream[-1]), caches

    def layer_input(self, target: Target, state: Array, tokens: Array) -> Array:
        # The embedding comes first, as in the released weights; the paper writes the reverse.
        parts = [self.enorm(self.embed(target, tokens)), self.hnorm(state)]
        return self.eh_proj(jnp.concatenate(parts, axis=-1))

    def init_carry(self, target: Target, batch: int) -> Carry:
        state, size = super().init_carry(target, batch), self.config.seed_size
        return Seeded(state, empty_seed(batch, size)) if size else state

    def extend(self, target: Target, caches: Caches, rows: Committed) -> tuple[Carry, Caches]:
        if not self.config.seed_size:
            return super().extend(target, caches, rows)
        x = self.layer_input(target, self.fuse(rows.features), rows.next_tokens)
        view, cache = self.layer.narrow(x, rows.view, caches[0])
        assert isinstance(view, SparseView)
        state, caches = super().extend(target, (cache,), replace(rows, view=view))
        return Seeded(state, rows.at_last(view.selection)), caches

    def propose(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        if not self.config.seed_size:
            return super().propose(target, caches, carry, context)
        (state, seed), scores = carry, Candidates(self.logits(target, carry.state), self.vocab)
        first = scores.choose(context, 0, target.config.vocab_size)
        fell_back = jnp.zeros(len(seed), bool)
        if context.draft_tokens > 1:
            x = self.layer_input(target, state[:, None], first[0][:, None])
            (seed, fell_back), caches = self._checked(seed, x, caches, context)
        sharing = replace(context, view=lambda *at: SparseView(context.view(*at), seed[:, None]))
        draft, caches = self.draft_on(target, caches, state, first, sharing)
        return draft.replace(fell_back=fell_back), caches

    def _checked(
        self, seed: Seed, x: Array, caches: Caches, context: Context
    ) -> tuple[tuple[Seed, Array], Caches]:
        """Replaces an invalid seed by what the indexer selects for the layer's input `x`."""
        attention, x, view = self.layer.self_attn, self.layer.normed(x), context.view(0, 1)
        assert isinstance(attention, MLA)
        assert attention.indexer is not None
        # Written outside the branch, which would otherwise work on a copy of the cache.
        cache = view.write(caches[0], attention.indexer.entries(x, view.positions))
        checked = seed_or_else(
            seed, context.lengths, lambda: attention.select(x, view, cache)[:, 0], context.live
        )
        return checked, (cache,)


def without_index_share[D: Drafter](drafter: D) -> D:
    """The same drafter, with any indexer running in every step.

    >>> from specdec.testing import tiny_drafter, tiny_target
    >>> without_index_share(tiny_drafter("mtp", tiny_target("glm_moe_dsa"))).config.index_share
    False
    """
    if isinstance(drafter, MTP) and drafter.config.index_share:
        drafter = copy.copy(drafter)
        drafter.config = replace(drafter.config, index_share=False)
    return drafter

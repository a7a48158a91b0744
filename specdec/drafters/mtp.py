"""Multi-token prediction as in DeepSeek-V3 and GLM: one extra layer, applied recursively."""

import copy
from dataclasses import dataclass, replace

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from specdec.drafters import index_share
from specdec.drafters.base import Carry, Committed, Context, Draft, Drafter
from specdec.drafters.head import VocabConfig
from specdec.drafters.index_share import Seed, Seeded
from specdec.drafters.recurrent import RecurrentDrafter
from specdec.models.config import LayerConfig
from specdec.models.indexer import SparseView
from specdec.models.linear import Linear
from specdec.models.mla import MLA
from specdec.models.norms import RMSNorm
from specdec.models.transformer import FINAL, DecoderLayer, Transformer, cache_spec, run_layers
from specdec.models.view import LayerSpec, Pools, View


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
        x = self.layer_input(target, state, next_tokens)
        stream, pools = run_layers([self.layer], x, view, pools)
        return self.norm(stream[-1]), pools

    def layer_input(self, target: Transformer, state: Array, next_tokens: Array) -> Array:
        # The embedding comes first, as in the released weights; the paper writes the reverse.
        parts = [self.enorm(self.embed(target, next_tokens)), self.hnorm(state)]
        return self.eh_proj(jnp.concatenate(parts, axis=-1))

    def init_carry(self, target: Transformer, batch: int) -> Carry:
        state, size = super().init_carry(target, batch), self.config.seed_size
        return Seeded(state, index_share.no_seed(batch, size)) if size else state

    def extend(self, target: Transformer, pools: Pools, rows: Committed) -> tuple[Carry, Pools]:
        if not self.config.seed_size:
            return super().extend(target, pools, rows)
        x = self.layer_input(target, self.fuse(rows.features), rows.next_tokens)
        view, pool = self.layer.narrow(x, rows.view, pools[0])
        assert isinstance(view, SparseView)
        state, pools = super().extend(target, (pool,), replace(rows, view=view))
        return Seeded(state, rows.at_last(view.chosen)), pools

    def propose(
        self, target: Transformer, pools: Pools, carry: Carry, context: Context
    ) -> tuple[Draft, Pools]:
        if not self.config.seed_size:
            return super().propose(target, pools, carry, context)
        (state, seed), first = carry, self.choose(context, self.logits(target, carry.state), 0)
        if context.draft_tokens > 1:
            x = self.layer_input(target, state[:, None], first[0][:, None])
            seed, pools = self._checked(seed, x, context.view(0, 1), pools, context)
        sharing = replace(context, view=lambda *at: SparseView(context.view(*at), seed[:, None]))
        return self.draft_on(target, pools, state, first, sharing)

    def _checked(
        self, seed: Seed, x: Array, view: View, pools: Pools, context: Context
    ) -> tuple[Seed, Pools]:
        """Replaces an invalid seed by what the indexer chooses for the layer's input `x`."""
        attention, x = self.layer.self_attn, self.layer.normed(x)
        assert isinstance(attention, MLA)
        assert attention.indexer is not None
        # Written outside the branch, which would otherwise work on a copy of the pool.
        pool = view.write(pools[0], attention.indexer.entries(x, view.positions))
        seed = index_share.or_else(
            seed, context.lengths, context.live, lambda: attention.choose(x, view, pool)[:, 0]
        )
        return seed, (pool,)


def without_index_share[D: Drafter](drafter: D) -> D:
    """The same drafter, with any indexer running in every step."""
    if isinstance(drafter, MTP) and drafter.config.index_share:
        drafter = copy.copy(drafter)
        drafter.config = replace(drafter.config, index_share=False)
    return drafter

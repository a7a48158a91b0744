"""DFlash: drafts a whole block in one pass, from masks that attend to the target's states."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specdec.drafters.base import Carry, Committed, Context
from specdec.drafters.blockwise import Blockwise, Slots
from specdec.drafters.head import VocabConfig
from specdec.families.target import Target
from specdec.layers.config import LayerConfig
from specdec.layers.decoder import DecoderLayer, cache_spec
from specdec.layers.linear import Linear, project
from specdec.layers.norms import RMSNorm
from specdec.memory.declared import LayerSpec
from specdec.memory.kind import Caches
from specdec.memory.view import View


@dataclass(frozen=True, kw_only=True)
class DFlashConfig:
    layers: tuple[LayerConfig, ...]
    causal: tuple[bool, ...]
    """For each layer, whether a slot is hidden from the slots before it."""
    vocab: VocabConfig
    taps: tuple[int, ...]
    target_hidden: int
    block_size: int
    mask_token_id: int
    sample_from_anchor: bool = False
    """Slot j predicts the token j + 1 after the anchor, not j, so the anchor's slot drafts too."""
    anchored_window: bool = False
    """A sliding window ends just before the anchor for all slots, not at each slot itself."""
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None


class DFlash(Blockwise):
    def __init__(self, config: DFlashConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32):
        self.config, self.taps = config, config.taps
        drafts = config.block_size - (not config.sample_from_anchor)
        self.default_draft_tokens = self.max_draft_tokens = drafts
        hidden, eps = config.layers[0].hidden, config.layers[0].norm_eps
        super().__init__(config.vocab, hidden, config.target_hidden, rngs=rngs, dtype=dtype)
        self.fc = Linear(len(config.taps) * config.target_hidden, hidden, rngs=rngs, dtype=dtype)
        self.hidden_norm = RMSNorm(hidden, eps, dtype=dtype)
        self.layers = nnx.List(self.layer(c, rngs=rngs, dtype=dtype) for c in config.layers)
        self.norm = RMSNorm(hidden, eps, dtype=dtype)

    def layer(self, config: LayerConfig, *, rngs: nnx.Rngs, dtype: DTypeLike) -> DecoderLayer:
        return DecoderLayer(config, rngs=rngs, dtype=dtype)

    @property
    def cache_spec(self) -> tuple[LayerSpec, ...]:
        return cache_spec(self.layers)

    def reach(self, draft_tokens: int) -> int:
        # The whole block runs however few drafts are wanted: it was trained that way.
        return max(self.config.block_size, draft_tokens + 1)

    def remember(self, features: tuple[Array, ...], view: View, caches: Caches) -> Caches:
        """Writes the context: the same fused states in every layer, past its input norm."""
        # A target's largest activations, summed, can pass float16's range before they are normed.
        tapped = jnp.concatenate(features, axis=-1)
        x = self.hidden_norm(project(tapped, self.fc.weight[...], jnp.float32)).astype(tapped.dtype)
        return tuple(
            view.write(cache, layer.self_attn.entries(x, view.positions))
            for layer, cache in zip(self.layers, caches, strict=True)
        )

    def denoise(
        self,
        target: Target,
        anchors: Int[Array, "batch blocks"],
        view: Callable[[bool], View],
        caches: Caches,
    ) -> tuple[Float[Array, "batch blocks drafts hidden"], Caches]:
        """Runs one block for each anchor, end to end, and returns the slots that draft.

        `view(causal)` covers all `blocks * block_size` rows.
        """
        config, slots = self.config, jnp.arange(self.config.block_size)
        tokens = jnp.where(slots == 0, anchors[..., None], config.mask_token_id)
        x = config.embedding_scale * self.embed(target, tokens.reshape(len(tokens), -1))
        views, written = {causal: view(causal) for causal in set(config.causal)}, []
        if config.anchored_window:
            back = jnp.tile(slots + 1, anchors.shape[1])
            views = {k: replace(v, window_ends=v.positions - back) for k, v in views.items()}  # type: ignore[type-var]
        for layer, causal, cache in zip(self.layers, config.causal, caches, strict=True):
            x, cache = layer(x, views[causal], cache)
            written.append(cache)
        x = self.norm(x).reshape(*tokens.shape, -1)
        return x if config.sample_from_anchor else x[:, :, 1:], tuple(written)

    def logits(self, target: Target, state: Array) -> Array:
        return self.scaled(super().logits(target, state))

    def scaled(self, products: Array) -> Array:
        logits, cap = self.config.logit_scale * products, self.config.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def extend(self, target: Target, caches: Caches, rows: Committed) -> tuple[Carry, Caches]:
        return None, self.remember(rows.features, rows.view, caches)

    def slots(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Slots, Caches]:
        def view(causal: bool) -> View:
            return context.view(0, self.config.block_size, causal)

        slots, caches = self.denoise(target, context.anchor[:, None], view, caches)
        return slots[:, 0, : context.draft_tokens], caches

"""DFlash 2: DFlash with convolutions along the block, and a selector among each slot's best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.products import einsum
from specdec.drafters.blockwise import Following, Slots
from specdec.drafters.candidates import Candidates
from specdec.drafters.dflash import DFlash, DFlashConfig
from specdec.families.target import Target
from specdec.layers.config import LayerConfig
from specdec.layers.decoder import DecoderLayer
from specdec.layers.linear import Embedding, Linear
from specdec.memory.kind import LayerCache
from specdec.memory.view import View
from specdec.policy.cutoffs import shortlist


@dataclass(frozen=True, kw_only=True)
class DFlash2Config(DFlashConfig):
    conv_kernel_size: int = 2
    conv_group_size: int = 16
    """How many channels share the part of a kernel that depends on the input."""
    selector_rank: int = 256
    selector_top_k: int = 16


class Convolutions(nnx.Module):
    """Mixes each slot with those before it, on the way into a sublayer and on the way out."""

    def __init__(self, config: DFlash2Config, *, rngs: nnx.Rngs, dtype: DTypeLike):
        size, hidden = config.conv_kernel_size, config.layers[0].hidden
        self.block_size, self.groups = config.block_size, hidden // config.conv_group_size
        self.base_kernel = nnx.Param(jnp.zeros((2, size, hidden), dtype).at[:, 0].set(1))
        self.kernel_projection = Linear(hidden, 2 * size * self.groups, rngs=rngs, dtype=dtype)

    def __call__(self, x: Float[Array, "batch rows hidden"]) -> tuple[Array, Callable]:
        """The sublayer's input, and the function for its output. Both kernels come from `x`."""
        size, blocks = self.base_kernel.shape[1], (len(x), -1, self.block_size)
        changes = self.kernel_projection(x).reshape(*blocks, 2, size, self.groups, 1)
        kernels = self.base_kernel[...].reshape(2, size, self.groups, -1) + changes

        def convolved(side: int, rows: Array) -> Array:
            # Blocks lie end to end, and none may read the one before it.
            slots = rows.reshape(*blocks, *kernels.shape[-2:])
            padded = jnp.pad(slots, ((0, 0), (0, 0), (size, 0), (0, 0), (0, 0)))
            earlier = (padded[:, :, size - t :][:, :, : self.block_size] for t in range(size))
            terms = (kernels[:, :, :, side, t] * one for t, one in enumerate(earlier))
            return sum(terms, jnp.zeros_like(slots)).reshape(rows.shape)

        return convolved(0, x), lambda out: convolved(1, out)


class ConvolvedLayer(DecoderLayer):
    def __init__(
        self, layer: LayerConfig, config: DFlash2Config, *, rngs: nnx.Rngs, dtype: DTypeLike
    ):
        super().__init__(layer, rngs=rngs, dtype=dtype)
        self.attention_conv = Convolutions(config, rngs=rngs, dtype=dtype)
        self.mlp_conv = Convolutions(config, rngs=rngs, dtype=dtype)

    def __call__(
        self, x: Array, view: View, cache: LayerCache, ahead: Sequence[Linear] = ()
    ) -> tuple[Array, LayerCache]:
        mixed, finish = self.attention_conv(self.normed(x))
        attended, cache = self.self_attn(mixed, view, cache)
        x += finish(attended)
        mixed, finish = self.mlp_conv(self.post_attention_layernorm(x))
        return x + finish(self.mlp(mixed, view.layout)), cache


class Selector(nnx.Module):
    """Scores how well each candidate follows the token before, given the slot's state."""

    def __init__(self, config: DFlash2Config, *, rngs: nnx.Rngs, dtype: DTypeLike):
        size, rank = config.vocab.size, config.selector_rank
        self.predecessor_codebook = Embedding(size, rank, rngs=rngs, dtype=dtype)
        self.successor_codebook = Embedding(size, rank, rngs=rngs, dtype=dtype)
        self.hidden_projection = Linear(config.layers[0].hidden, rank, rngs=rngs, dtype=dtype)

    def __call__(
        self, slots: Float[Array, "... hidden"], previous: Int[Array, "..."], best: Candidates
    ) -> Candidates:
        assert best.ids is not None
        query = self.predecessor_codebook(previous) * self.hidden_projection(slots)
        successors = self.successor_codebook(best.ids)
        scores = best.logits + einsum("...r,...kr->...k", query, successors, jnp.float32)
        return Candidates(scores, jnp.broadcast_to(best.ids, scores.shape))


class DFlash2(DFlash):
    config: DFlash2Config

    def __init__(self, config: DFlash2Config, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32):
        super().__init__(config, rngs=rngs, dtype=dtype)
        self.candidate_selector = Selector(config, rngs=rngs, dtype=dtype)

    def layer(self, config: LayerConfig, *, rngs: nnx.Rngs, dtype: DTypeLike) -> DecoderLayer:
        return ConvolvedLayer(config, self.config, rngs=rngs, dtype=dtype)

    def nominated(self, logits: Float[Array, "batch *drafts vocab"]) -> Candidates:
        """The tokens that the selector chooses among."""
        rows, shape = logits.reshape(len(logits), -1, logits.shape[-1]), (*logits.shape[:-1], -1)
        return Candidates(*(x.reshape(shape) for x in shortlist(rows, self.config.selector_top_k)))

    def following(self, target: Target, slots: Slots) -> Following:
        block = slots, self.nominated(self.logits(target, slots))

        def selected(index: int | Array, previous: Array) -> Candidates:
            slot, best = jax.tree.map(lambda x: x[:, index, None], block)
            return self.candidate_selector(slot, previous, best)

        return selected

"""The decoder layer: attention, then a feed-forward block, each on the normed stream."""

from collections.abc import Iterable, Sequence

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backends import target_device
from specdec.layers.config import DeltaNetConfig, GQAConfig, LayerConfig
from specdec.layers.deltanet import DeltaNet
from specdec.layers.gqa import GQA
from specdec.layers.linear import Linear
from specdec.layers.mixtures import feed_forward_block
from specdec.layers.mla import MLA
from specdec.layers.moe import MLP
from specdec.layers.norms import rms_norm_kind
from specdec.memory.declared import LayerSpec
from specdec.memory.kind import Caches, LayerCache
from specdec.memory.view import View


class DecoderLayer(nnx.Module):
    def __init__(
        self,
        config: LayerConfig,
        *,
        attention_inputs: int | None = None,
        input_norm: bool = True,
        rngs: nnx.Rngs,
        dtype: DTypeLike,
    ):
        hidden, eps, inputs = config.hidden, config.norm_eps, attention_inputs or config.hidden
        norm, mixer = rms_norm_kind(config.centred_norms), config.attention
        self.input_layernorm = norm(hidden, eps, dtype=dtype) if input_norm else None
        if isinstance(mixer, DeltaNetConfig):
            self.linear_attn = DeltaNet(mixer, hidden, eps, rngs=rngs, dtype=dtype)
        else:
            self.self_attn = (
                GQA(mixer, inputs, hidden, eps, norm=norm, rngs=rngs, dtype=dtype)
                if isinstance(mixer, GQAConfig)
                else MLA(mixer, inputs, hidden, rngs=rngs, dtype=dtype)
            )
        self.post_attention_layernorm = norm(hidden, eps, dtype=dtype)
        self.mlp = feed_forward_block(config.mlp, hidden, rngs=rngs, dtype=dtype)

    @property
    def mixer(self) -> GQA | MLA | DeltaNet:
        """The block that looks at earlier tokens, which checkpoints name by its kind."""
        return self.linear_attn if hasattr(self, "linear_attn") else self.self_attn

    def __call__(
        self,
        x: Float[Array, "batch rows hidden"],
        view: View,
        cache: LayerCache,
        ahead: Sequence[Linear] = (),
    ) -> tuple[Float[Array, "batch rows hidden"], LayerCache]:
        """`ahead` are the layers of the product that follows, for the kernels to fetch."""
        if isinstance(mixer := self.mixer, MLA):
            attended, cache = mixer(self.normed(x), view, cache)
            x += attended
        else:
            mlp, norm = self.mlp, self.input_layernorm
            then = [mlp.gate_proj, mlp.up_proj] if isinstance(mlp, MLP) else []
            x, cache = mixer(x, view, cache, norm=norm, residual=x, ahead=then)
        return self.feed_forward(x, view, ahead), cache

    @property
    def has_indexer(self) -> bool:
        return isinstance(self.mixer, MLA) and self.mixer.indexer is not None

    def narrow(self, x: Array, view: View, cache: LayerCache) -> tuple[View, LayerCache]:
        """Runs the indexer ahead of the layer, so that others can share its selection."""
        assert isinstance(self.self_attn, MLA)
        return self.self_attn.narrow(self.normed(x), view, cache)

    def normed(self, x: Array) -> Array:
        return x if self.input_layernorm is None else self.input_layernorm(x)

    def feed_forward(self, x: Array, view: View, ahead: Sequence[Linear] = ()) -> Array:
        norm = self.post_attention_layernorm
        if isinstance(self.mlp, MLP):
            return self.mlp(x, view.layout, norm=norm, residual=x, ahead=ahead)
        return x + self.mlp(norm(x), view.layout)


# Layers are unrolled, since a scan would copy each one's weights; this traces each kind once.
_run_layer, _narrow = jax.jit(DecoderLayer.__call__), jax.jit(DecoderLayer.narrow)


def run_layers(
    layers: Iterable[DecoderLayer], x: Float[Array, "batch rows hidden"], view: View, caches: Caches
) -> tuple[list[Float[Array, "batch rows hidden"]], Caches]:
    """Returns the residual stream before the first layer and after each."""
    stream, written, seen, stack = [x], [], view, list(layers)
    on_gpu = target_device().platform == "gpu"
    # The first layer stands in for a next one at the end, which saves tracing the last apart.
    for layer, after, cache in zip(stack, stack[1:] + stack[:1], caches, strict=True):
        ahead = after.mixer.inputs if on_gpu and isinstance(after.mixer, GQA) else []
        if layer.has_indexer:
            seen, cache = _narrow(layer, x, view, cache)
        x, cache = _run_layer(layer, x, seen, cache, ahead)
        stream.append(x)
        written.append(cache)
    return stream, tuple(written)


def cache_spec(layers: Iterable[DecoderLayer]) -> tuple[LayerSpec, ...]:
    return tuple(layer.mixer.cache_spec for layer in layers)

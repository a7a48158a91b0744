"""The stack of decoder layers that most families are."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specdec.errors import CheckpointError
from specdec.families.family import Family
from specdec.families.keys import layers as layer_keys
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, attending
from specdec.families.target import Hidden, Target, TargetConfig, llama_layer
from specdec.layers.config import GQAConfig, LayerConfig, MLPConfig, RopeConfig
from specdec.layers.decoder import DecoderLayer, cache_spec, run_layers
from specdec.layers.gqa import window
from specdec.layers.linear import Embedding, Linear
from specdec.layers.norms import rms_norm_kind
from specdec.memory.kind import Caches
from specdec.memory.view import View


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(TargetConfig):
    layers: Layers
    tied: bool = False
    hidden: int = field(init=False)
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", self.layers[0].hidden)
        object.__setattr__(self, "depth", len(self.layers))

    @property
    def draft_layer(self) -> LayerConfig:
        last, dense = self.layers[-1], self.layers[0].mlp
        theirs = attending(self.layers)[-1]
        width = dense.width if isinstance(dense, MLPConfig) else None
        rope = RopeConfig(theta=theirs.rope.theta)
        layer = llama_layer(self.hidden, rope, width or 3 * self.hidden)
        if isinstance(theirs, GQAConfig):
            sizes = {name: getattr(theirs, name) for name in ("heads", "kv_heads", "head_dim")}
            whole = replace(theirs.rope, fraction=1.0)
            layer = replace(layer, attention=GQAConfig(**sizes, rope=whole))
        return replace(layer, norm_eps=last.norm_eps)

    @property
    def mtp_layer(self) -> LayerConfig:
        """The last layer's shape, but it always attends, and never by another's indices."""
        attentions = attending(self.layers)
        own = attentions[0 if getattr(attentions[0], "indexer", None) else -1]
        return replace(self.layers[-1], attention=own)

    @property
    def layer_settings(self) -> Layers:
        return self.layers


class Transformer(Target):
    config: DecoderConfig
    embed_tokens: Embedding

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32):
        vocab, hidden = config.vocab_size, config.hidden
        self.embed_tokens = Embedding(vocab, hidden, rngs=rngs, dtype=dtype)
        self.layers = nnx.List(DecoderLayer(c, rngs=rngs, dtype=dtype) for c in config.layers)
        last = config.layers[-1]
        self.norm = rms_norm_kind(last.centred_norms)(hidden, last.norm_eps, dtype=dtype)
        self.lm_head = None if config.tied else Linear(hidden, vocab, rngs=rngs, dtype=dtype)
        pairs = zip(config.layers, cache_spec(self.layers), strict=True)
        kept = [window(layer.attention, config.max_length) or whole for layer, whole in pairs]
        super().__init__(config, kept)

    @property
    def head(self) -> Float[Array, "vocab hidden"]:
        return (self.embed_tokens if self.lm_head is None else self.lm_head).weight[...]

    def forward(
        self, tokens: Int[Array, "batch rows"], view: View, caches: Caches
    ) -> tuple[list[Hidden], Caches]:
        stream, caches = run_layers(self.layers, self.embed_tokens(tokens), view, caches)
        return [*stream, self.norm(stream[-1])], caches


@dataclass(frozen=True, kw_only=True)
class DecoderFamily(Family):
    """`layers` reads them from a config, and `spell` gives the keys that it reads them from."""

    layers: Callable[[JsonConfig], Layers]
    spell: Callable[[Layers], dict[str, Any]] = layer_keys.write

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", layer_keys.KEYS.union(self.keys))

    def read(self, config: JsonConfig, **known: Any) -> DecoderConfig:
        layers = self.layers(config)
        # Qwen's recipe for long context adds YaRN and leaves max_position_embeddings as it was.
        rope = attending(layers)[0].rope
        stretched = int(rope.factor * rope.original_length) if rope.kind == "yarn" else 0
        max_length = max(config.size("max_position_embeddings"), stretched)
        return DecoderConfig(layers=layers, max_length=max_length, **known)

    def write(self, config: DecoderConfig) -> dict[str, Any]:
        if not self.describes(config.layers):
            raise undescribed(config.layers, config.family)
        return self.spell(config.layers) | {"max_position_embeddings": config.max_length}

    def build(self, config: DecoderConfig, *, rngs: nnx.Rngs, dtype: DTypeLike) -> Transformer:
        return Transformer(config, rngs=rngs, dtype=dtype)

    def describes(self, layers: Layers) -> bool:
        """Whether their keys, read as this family's, are exactly these layers."""
        try:
            config = JsonConfig(self.spell(layers)).over(self.defaults)
            return _rounded(self.layers(config)) == _rounded(layers)
        except CheckpointError:
            return False


def undescribed(layers: Layers, *families: str) -> CheckpointError:
    kinds = "\n".join(str(layer) for layer in dict.fromkeys(layers))
    return CheckpointError(f"no {' or '.join(families)} config can describe:\n{kinds}")


def _rounded(layers: Layers) -> Any:
    """YaRN's factors pass through a logarithm on their way to a config and back."""
    text = json.dumps([dataclasses.asdict(layer) for layer in layers])
    return json.loads(text, parse_float=lambda number: float(f"{float(number):.9g}"))

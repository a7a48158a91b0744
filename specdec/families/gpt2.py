"""GPT-2: learned positions, layer norms and a GELU. It is written against the protocol alone."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specdec.families.family import Family
from specdec.families.keys.json_config import JsonConfig
from specdec.families.target import Hidden, Target, TargetConfig
from specdec.layers.linear import Embedding, Linear
from specdec.layers.norms import LayerNorm
from specdec.memory.kind import Caches, LayerCache
from specdec.memory.view import View

# transformers reads each of these under either name.
_ALIASES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
}


@dataclass(frozen=True, kw_only=True)
class GPT2Config(TargetConfig):
    heads: int
    mlp_width: int
    norm_eps: float
    tied: bool

    @property
    def layer_settings(self) -> tuple[int, float]:
        return self.heads, self.norm_eps


class Block(nnx.Module):
    def __init__(self, config: GPT2Config, *, rngs: nnx.Rngs, dtype: DTypeLike):
        self.heads, hidden, wide = config.heads, config.hidden, config.mlp_width
        linear = partial(Linear, bias=True, rngs=rngs, dtype=dtype)
        self.ln_1 = LayerNorm(hidden, config.norm_eps, dtype=dtype)
        self.attn = nnx.Dict(c_attn=linear(hidden, 3 * hidden), c_proj=linear(hidden, hidden))
        self.ln_2 = LayerNorm(hidden, config.norm_eps, dtype=dtype)
        self.mlp = nnx.Dict(c_fc=linear(hidden, wide), c_proj=linear(wide, hidden))

    @jax.jit  # so that it is traced once for all the layers
    def __call__(self, x: Hidden, view: View, cache: LayerCache) -> tuple[Hidden, LayerCache]:
        heads = self.attn["c_attn"](self.ln_1(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        q, keys, values = jnp.split(heads, 3, axis=2)
        cache = view.write(cache, {"keys": keys, "values": values})
        x += self.attn["c_proj"](view.gqa(q, cache, q.shape[-1] ** -0.5).reshape(x.shape))
        return x + self.mlp["c_proj"](jax.nn.gelu(self.mlp["c_fc"](self.ln_2(x)))), cache


class GPT2(Target):
    def __init__(self, config: GPT2Config, *, rngs: nnx.Rngs, dtype: DTypeLike):
        vocab, hidden = config.vocab_size, config.hidden
        entry = config.heads, hidden // config.heads
        super().__init__(config, [{"keys": entry, "values": entry}] * config.depth)
        self.wte = Embedding(vocab, hidden, rngs=rngs, dtype=dtype)
        self.wpe = Embedding(config.max_length, hidden, rngs=rngs, dtype=dtype)
        self.h = nnx.List(Block(config, rngs=rngs, dtype=dtype) for _ in range(config.depth))
        self.ln_f = LayerNorm(hidden, config.norm_eps, dtype=dtype)
        self.lm_head = None if config.tied else Linear(hidden, vocab, rngs=rngs, dtype=dtype)

    def embed_tokens(self, tokens: Int[Array, "..."]) -> Float[Array, "... hidden"]:
        return self.wte(tokens)

    @property
    def head(self) -> Float[Array, "vocab hidden"]:
        return (self.wte if self.lm_head is None else self.lm_head).weight[...]

    def forward(
        self, tokens: Int[Array, "batch rows"], view: View, caches: Caches
    ) -> tuple[list[Hidden], list[LayerCache]]:
        states, written = [self.wte(tokens) + self.wpe(view.positions)], []
        for block, cache in zip(self.h, caches, strict=True):
            x, cache = block(states[-1], view, cache)
            states.append(x)
            written.append(cache)
        return [*states, self.ln_f(states[-1])], written


class GPT2Family(Family):
    def read(self, config: JsonConfig, **known: Any) -> GPT2Config:
        config.choice("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
        config.choice("scale_attn_weights", True)
        config.choice("scale_attn_by_inverse_layer_idx", False)
        config.choice("add_cross_attention", False)
        hidden, depth, heads, max_length = (
            config.size(alias if alias in config else key) for key, alias in _ALIASES.items()
        )
        if hidden % heads:
            raise config.error(f"n_head {heads} does not divide n_embd {hidden}")
        return GPT2Config(
            hidden=hidden,
            depth=depth,
            max_length=max_length,
            heads=heads,
            mlp_width=config.size("n_inner", 4 * hidden),
            norm_eps=config.number("layer_norm_epsilon", 1e-5),
            **known,
        )

    def write(self, config: GPT2Config) -> dict[str, Any]:
        sizes = config.hidden, config.depth, config.heads, config.max_length
        keys = dict(zip(_ALIASES, sizes, strict=True))
        return keys | {"n_inner": config.mlp_width, "layer_norm_epsilon": config.norm_eps}

    def build(self, config: GPT2Config, *, rngs: nnx.Rngs, dtype: DTypeLike) -> GPT2:
        return GPT2(config, rngs=rngs, dtype=dtype)


FAMILY = GPT2Family(
    architecture="GPT2LMHeadModel",
    keys={
        *_ALIASES,
        *_ALIASES.values(),
        *("n_inner", "layer_norm_epsilon", "activation_function", "add_cross_attention"),
        *("scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
        *("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn"),
        *(f"summary_{x}" for x in ("type", "use_proj", "activation", "proj_to_labels")),
    },
    defaults={"tie_word_embeddings": True},
    prefix="transformer.",
    embedding="wte.weight",
    derived=r".*\.attn\.(masked_)?bias",
    transposed=r".*\.c_(attn|proj|fc)\.weight",
)

"""Gemma 4: sliding and full layers of unequal heads, with a norm on each side of every block.

Shared keys, per-layer inputs and experts are switches, and any mix of them loads.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specdec.families.family import Family
from specdec.families.keys import gqa
from specdec.families.keys.gqa import FULL, SLIDING
from specdec.families.keys.json_config import JsonConfig
from specdec.families.target import Hidden, Target, TargetConfig
from specdec.layers.config import GQAConfig, MoEConfig, RopeConfig
from specdec.layers.gelu import GeluExperts, GeluMLP
from specdec.layers.gqa import window
from specdec.layers.linear import Embedding, Linear, project_each, project_onto
from specdec.layers.norms import RMSNorm
from specdec.layers.rope import rotate
from specdec.memory.kind import Caches, LayerCache
from specdec.memory.view import View


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(TargetConfig):
    """What the layers are made of.

    Attributes:
        storing: How many layers, from the first, have keys and values of their own.
        keys_are_values: Whether a full layer projects once for both.
        double_wide: Whether the layers that store nothing have twice the MLP.
        input_width: Of the input that each layer gets from the token; 0 if there is none.
        input_vocab: The rows of those inputs' table.
    """

    attentions: tuple[GQAConfig, ...]
    storing: int
    keys_are_values: bool
    mlp_width: int
    double_wide: bool
    moe: MoEConfig | None
    input_width: int
    input_vocab: int
    norm_eps: float
    logit_cap: float
    tied: bool

    @property
    def layer_settings(self) -> tuple[Any, ...]:
        return self.attentions, self.moe, self.norm_eps, self.logit_cap

    def source(self, layer: int) -> int:
        """The layer whose cache this one reads: the last so far of its kind that has one."""
        earlier = range(min(layer + 1, self.storing))
        return max(i for i in earlier if self.attentions[i] == self.attentions[layer])


def _unit(x: Array, eps: float) -> Array:
    """A norm with no weight, whose result stays in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)


class Attention(nnx.Module):
    def __init__(self, model: GemmaConfig, layer: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        self.config = config = model.attentions[layer]
        hidden, width, stores = model.hidden, config.head_dim, layer < model.storing
        has_values = stores and (config.window or not model.keys_are_values)
        linear = partial(Linear, bias=config.qkv_bias, rngs=rngs, dtype=dtype)
        self.q_proj = linear(hidden, config.heads * width)
        self.k_proj = linear(hidden, config.kv_heads * width) if stores else None
        self.v_proj = linear(hidden, config.kv_heads * width) if has_values else None
        self.o_proj = linear(config.heads * width, hidden)
        self.q_norm = RMSNorm(width, model.norm_eps, dtype=dtype)
        self.k_norm = RMSNorm(width, model.norm_eps, dtype=dtype) if stores else None

    def __call__(self, x: Hidden, view: View, cache: LayerCache) -> tuple[Hidden, LayerCache]:
        config, rows = self.config, x.shape[:2]
        linears = (one for one in (self.q_proj, self.k_proj, self.v_proj) if one is not None)
        projected = project_each(x, view.layout, *linears)
        q, *own = (one.reshape(*rows, -1, config.head_dim) for one in projected)
        if self.k_norm is not None:
            keys = rotate(self.k_norm(own[0]), view.positions, config.rope)
            values = _unit(own[-1], self.k_norm.eps).astype(keys.dtype)
            cache = view.write(cache, {"keys": keys, "values": values})
        q = rotate(self.q_norm(q), view.positions, config.rope)
        out = view.gqa(q, cache, 1.0, config.window).reshape(*rows, -1)
        return project_onto(None, out, view.layout, self.o_proj), cache


class Router(nnx.Module):
    def __init__(self, config: MoEConfig, hidden: int, eps: float, *, rngs: nnx.Rngs):
        self.count, self.eps = config.experts_per_token, eps
        # Float32 in every model: rounding here changes which experts run.
        self.proj = Linear(hidden, config.experts, rngs=rngs, dtype=jnp.float32)
        self.scale = nnx.Param(jnp.ones(hidden, jnp.float32))
        self.per_expert_scale = nnx.Param(jnp.ones(config.experts, jnp.float32))

    def __call__(
        self, x: Float[Array, "... hidden"]
    ) -> tuple[Int[Array, "... chosen"], Float[Array, "... chosen"]]:
        logits = self.proj(_unit(x, self.eps) * self.scale[...] * x.shape[-1] ** -0.5)
        best, chosen = jax.lax.top_k(logits, self.count)
        return chosen, jax.nn.softmax(best) * self.per_expert_scale[...][chosen]


class Block(nnx.Module):
    def __init__(self, config: GemmaConfig, layer: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        hidden, is_wide = config.hidden, config.double_wide and layer >= config.storing
        norm = partial(RMSNorm, hidden, config.norm_eps, dtype=dtype)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.self_attn = Attention(config, layer, rngs=rngs, dtype=dtype)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()
        self.mlp = GeluMLP(config.mlp_width * (1 + is_wide), hidden, rngs=rngs, dtype=dtype)
        self.layer_scalar = nnx.Param(jnp.ones(1, dtype))
        self.routes = config.moe is not None
        if config.moe is not None:
            self.router = Router(config.moe, hidden, config.norm_eps, rngs=rngs)
            self.experts = GeluExperts(config.moe, hidden, rngs=rngs, dtype=dtype)
            self.post_feedforward_layernorm_1 = norm()
            self.pre_feedforward_layernorm_2, self.post_feedforward_layernorm_2 = norm(), norm()
        if width := config.input_width:
            self.per_layer_input_gate = Linear(hidden, width, rngs=rngs, dtype=dtype)
            self.per_layer_projection = Linear(width, hidden, rngs=rngs, dtype=dtype)
            self.post_per_layer_input_norm = norm()

    @jax.jit  # so that each kind of layer is traced once
    def __call__(
        self, x: Hidden, own_input: Array | None, view: View, cache: LayerCache
    ) -> tuple[Hidden, LayerCache]:
        attended, cache = self.self_attn(self.input_layernorm(x), view, cache)
        x += self.post_attention_layernorm(attended)
        fed = self.mlp(self.pre_feedforward_layernorm(x), view.layout)
        if self.routes:
            routed = self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x), view.layout)
            fed = self.post_feedforward_layernorm_1(fed) + self.post_feedforward_layernorm_2(routed)
        x += self.post_feedforward_layernorm(fed)
        if own_input is not None:
            gated = jax.nn.gelu(self.per_layer_input_gate(x)) * own_input
            x += self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return x * self.layer_scalar[...], cache


class Gemma(Target):
    config: GemmaConfig
    embed_tokens: Embedding
    """The bare table, which is what drafters borrow: those that want its scale state it."""

    def __init__(self, config: GemmaConfig, *, rngs: nnx.Rngs, dtype: DTypeLike):
        kept = [
            window(one, config.max_length)
            or dict.fromkeys(("keys", "values"), (one.kv_heads, one.head_dim))
            for one in config.attentions[: config.storing]
        ]
        super().__init__(config, kept)
        vocab, hidden, depth = config.vocab_size, config.hidden, config.depth
        self.embed_tokens = Embedding(vocab, hidden, rngs=rngs, dtype=dtype)
        self.layers = nnx.List(Block(config, i, rngs=rngs, dtype=dtype) for i in range(depth))
        self.norm = RMSNorm(hidden, config.norm_eps, dtype=dtype)
        self.lm_head = None if config.tied else Linear(hidden, vocab, rngs=rngs, dtype=dtype)
        if width := config.input_width:
            rows, columns = config.input_vocab, depth * width
            self.embed_tokens_per_layer = Embedding(rows, columns, rngs=rngs, dtype=dtype)
            self.per_layer_model_projection = Linear(hidden, columns, rngs=rngs, dtype=dtype)
            self.per_layer_projection_norm = RMSNorm(width, config.norm_eps, dtype=dtype)

    @property
    def head(self) -> Float[Array, "vocab hidden"]:
        return (self.embed_tokens if self.lm_head is None else self.lm_head).weight[...]

    def logits(self, hidden: Float[Array, "... hidden"]) -> Float[Array, "... vocab"]:
        logits, cap = super().logits(hidden), self.config.logit_cap
        return cap * jnp.tanh(logits / cap) if cap else logits

    def forward(
        self, tokens: Int[Array, "batch rows"], view: View, caches: Caches
    ) -> tuple[list[Hidden], list[LayerCache]]:
        config, written = self.config, list(caches)
        states = [self.embed_tokens(tokens) * config.hidden**0.5]
        inputs = self._layer_inputs(tokens, states[0]) if config.input_width else None
        for layer, block in enumerate(self.layers):
            source, own_input = (
                config.source(layer),
                None if inputs is None else inputs[:, :, layer],
            )
            x, written[source] = block(states[-1], own_input, view, written[source])
            states.append(x)
        return [*states, self.norm(states[-1])], written

    def _layer_inputs(
        self, tokens: Int[Array, "batch rows"], embedded: Hidden
    ) -> Float[Array, "batch rows layers width"]:
        config = self.config
        shape = (*tokens.shape, config.depth, config.input_width)
        projected = self.per_layer_model_projection(embedded).reshape(shape) * config.hidden**-0.5
        looked_up = self.embed_tokens_per_layer(tokens).reshape(shape) * config.input_width**0.5
        return (self.per_layer_projection_norm(projected) + looked_up) * 2**-0.5


class GemmaFamily(Family):
    def read(self, config: JsonConfig, **known: Any) -> GemmaConfig:
        if "unified" in config.text("model_type"):
            config = config.under({"hidden_size_per_layer_input": 0, "enable_moe_block": False})
        config.choice("hidden_activation", "gelu_pytorch_tanh")
        config.choice("use_bidirectional_attention", "vision")  # which leaves text causal
        attentions = _read_attentions(config)
        storing = len(attentions) - config.count("num_kv_shared_layers", 0)
        if {*attentions[: max(storing, 0)]} != {*attentions}:
            raise config.error("num_kv_shared_layers leaves a layer with no keys of its kind")
        return GemmaConfig(
            hidden=config.size("hidden_size"),
            depth=len(attentions),
            max_length=config.size("max_position_embeddings"),
            attentions=attentions,
            storing=storing,
            keys_are_values=config.flag("attention_k_eq_v"),
            mlp_width=config.size("intermediate_size"),
            double_wide=config.flag("use_double_wide_mlp"),
            moe=_read_moe(config) if config.flag("enable_moe_block") else None,
            input_width=config.count("hidden_size_per_layer_input", 0),
            input_vocab=config.count("vocab_size_per_layer_input", known["vocab_size"]),
            norm_eps=config.number("rms_norm_eps", 1e-6),
            logit_cap=config.number("final_logit_softcapping", 0),
            **known,
        )

    def write(self, config: GemmaConfig) -> dict[str, Any]:
        kinds = [SLIDING if one.window else FULL for one in config.attentions]
        of_kind = dict(zip(kinds, config.attentions, strict=True))
        full, sliding, moe = of_kind[FULL], of_kind.get(SLIDING, of_kind[FULL]), config.moe
        return {
            "hidden_size": config.hidden,
            "num_hidden_layers": config.depth,
            "max_position_embeddings": config.max_length,
            "layer_types": kinds,
            "sliding_window": sliding.window or config.max_length,
            "rope_parameters": {kind: _rope_keys(one.rope) for kind, one in of_kind.items()},
            "num_attention_heads": full.heads,
            "num_key_value_heads": sliding.kv_heads,
            "head_dim": sliding.head_dim,
            "num_global_key_value_heads": full.kv_heads,
            "global_head_dim": full.head_dim,
            "attention_bias": full.qkv_bias,
            "attention_k_eq_v": config.keys_are_values,
            "num_kv_shared_layers": config.depth - config.storing,
            "intermediate_size": config.mlp_width,
            "use_double_wide_mlp": config.double_wide,
            "enable_moe_block": moe is not None,
            "num_experts": moe and moe.experts,
            "top_k_experts": moe and moe.experts_per_token,
            "moe_intermediate_size": moe and moe.width,
            "hidden_size_per_layer_input": config.input_width,
            "vocab_size_per_layer_input": config.input_vocab,
            "rms_norm_eps": config.norm_eps,
            "final_logit_softcapping": config.logit_cap or None,
        }

    def build(self, config: GemmaConfig, *, rngs: nnx.Rngs, dtype: DTypeLike) -> Gemma:
        return Gemma(config, rngs=rngs, dtype=dtype)

    def unused(self, config: GemmaConfig) -> str:
        sharing = "|".join(map(str, range(config.storing, config.depth)))
        return rf"{self.derived}|.*layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\..*"


def _read_attentions(config: JsonConfig) -> tuple[GQAConfig, ...]:
    depth = config.size("num_hidden_layers")
    pattern = [SLIDING if (layer + 1) % 6 else FULL for layer in range(depth)]
    stated = config if "layer_types" in config else config.under({"layer_types": pattern})
    kinds = [*stated.per_layer("layer_types", depth, SLIDING, FULL)[:-1], FULL]

    def read(kind: str) -> GQAConfig:
        if kind not in (ropes := config.section("rope_parameters")):
            raise config.error(f"rope_parameters has no {kind}")
        rope = ropes.section(kind)
        spread = rope.choice("rope_type", "default", "proportional") == "proportional"
        rope.choice("factor", 1.0)
        keys = {"num_hidden_layers": 1, "layer_types": [kind], "rope_scaling": None}
        keys |= {"rope_parameters": rope.under({"rope_type": "default"}).values}
        own = config.under(keys | (_full_sizes(config, kinds) if kind == FULL else {}))
        (one,) = gqa.read(own, qk_norm=True, rope_fraction=1.0 if spread else None)
        return replace(one, rope=replace(one.rope, kind="proportional")) if spread else one

    of_kind = {kind: read(kind) for kind in dict.fromkeys(kinds)}
    return tuple(of_kind[kind] for kind in kinds)


def _full_sizes(config: JsonConfig, kinds: list[str]) -> dict[str, Any]:
    """What the full layers have in place of the sliding ones' `head_dim` and KV heads."""
    if "per_layer_config" not in config.values:
        sizes = {"head_dim": config.size("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            sizes["num_key_value_heads"] = config.size("num_global_key_value_heads")
        return sizes
    listed = config.section("per_layer_config")
    stated = {key.lstrip("0") or "0": listed.section(key).values for key in listed.values}
    own = [stated.get(str(layer), {}) for layer in range(len(kinds))]
    alike = own == [own[-1] if kind == FULL else {} for kind in kinds]
    if not alike or own[-1].keys() - {"head_dim", "num_key_value_heads"}:
        raise config.error(
            "per_layer_config may only give all the full layers one head_dim and "
            "num_key_value_heads"
        )
    return dict(own[-1])


def _read_moe(config: JsonConfig) -> MoEConfig:
    experts, chosen = config.size("num_experts"), config.size("top_k_experts")
    if chosen > experts:
        raise config.error(f"cannot route to top_k_experts {chosen} of {experts} experts")
    width = config.size("moe_intermediate_size")
    return MoEConfig(width=width, experts=experts, experts_per_token=chosen, scoring="softmax")


def _rope_keys(rope: RopeConfig) -> dict[str, Any]:
    keys = {"rope_type": rope.kind, "rope_theta": rope.theta}
    return keys if rope.kind == "default" else keys | {"partial_rotary_factor": rope.fraction}


FAMILY = GemmaFamily(
    architecture="Gemma4ForCausalLM",
    aliases=("gemma4_unified_text",),
    wrappers=("gemma4", "gemma4_unified"),
    keys={
        *("hidden_size", "num_hidden_layers", "max_position_embeddings", "rms_norm_eps"),
        *("layer_types", "sliding_window", "rope_parameters", "per_layer_config"),
        *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias"),
        *("num_global_key_value_heads", "global_head_dim", "attention_k_eq_v"),
        *("num_kv_shared_layers", "use_bidirectional_attention", "final_logit_softcapping"),
        *("intermediate_size", "use_double_wide_mlp", "hidden_activation"),
        *("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"),
        *("hidden_size_per_layer_input", "vocab_size_per_layer_input"),
    },
    defaults={
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
        "head_dim": 256,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            SLIDING: _rope_keys(RopeConfig()),
            FULL: _rope_keys(RopeConfig(kind="proportional", theta=1e6, fraction=0.25)),
        },
    },
    stacks_experts=True,
)

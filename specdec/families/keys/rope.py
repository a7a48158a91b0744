"""RoPE as configs spell it: `rope_theta` beside `rope_scaling`, or `rope_parameters`."""

import math
from dataclasses import replace
from typing import Any

from specdec.families.keys.json_config import JsonConfig
from specdec.layers.config import RopeConfig

_KEYS = {"rope_type", "rope_theta", "partial_rotary_factor"}
_SCALING_KEYS = {"factor", "original_max_position_embeddings"}
_KEYS_OF = {
    "default": set[str](),
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "yarn": {
        *("beta_fast", "beta_slow", "truncate", "finetuned"),
        *("attention_factor", "attn_factor", "mscale", "mscale_all_dim"),
    },
}


def read(
    config: JsonConfig, *, interleaved: bool = False, fraction: float | None = None
) -> tuple[RopeConfig, float]:
    """The rotation, and the correction that MLA applies to its softmax scale.

    Args:
        fraction: The default of `partial_rotary_factor`, in a family that has that setting.
    """
    rope = _merged(config)
    if "factor" in rope and "rope_type" not in rope:
        raise rope.error("RoPE has a scaling factor but no rope_type")
    kind = rope.choice("rope_type", *_KEYS_OF)
    if fraction is None:
        rope.choice("partial_rotary_factor", fraction := 1.0)
    plain = RopeConfig(
        theta=rope.number("rope_theta", 10_000.0),
        interleaved=interleaved,
        fraction=rope.number("partial_rotary_factor", fraction),
    )
    if plain.theta <= 1:
        raise rope.error(f"rope_theta must be above 1, not {plain.theta}")
    # Those of any kind may be left over from a scaling that was switched off.
    own_keys = _KEYS_OF.get(kind) or set().union(*_KEYS_OF.values())
    if unknown := rope.values.keys() - _KEYS - _SCALING_KEYS - own_keys:
        raise rope.error(f"{kind} RoPE has no option {', '.join(sorted(unknown))}")
    if kind == "default":
        return plain, 1.0

    factor, length = rope.number("factor"), "original_max_position_embeddings"
    if factor < 1:
        raise rope.error(f"RoPE's factor must be at least 1, not {factor}")
    original = rope.size(length) if length in rope else config.size("max_position_embeddings")
    scaled = replace(plain, kind=kind, factor=factor, original_length=original)
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if low >= high:
            raise rope.error("low_freq_factor must be below high_freq_factor")
        return replace(scaled, low_freq_factor=low, high_freq_factor=high), 1.0

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(factor)

    rotary, everywhere = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    amplitude = gain(rotary) / gain(everywhere) if rotary and everywhere else gain(1)
    amplitude *= rope.number("attn_factor", 1.0)
    yarn = replace(
        scaled,
        beta_fast=rope.number("beta_fast", 0) or 32.0,
        beta_slow=rope.number("beta_slow", 0) or 1.0,
        truncate=rope.flag("truncate", True),
        amplitude=rope.number("attention_factor", amplitude),
    )
    return yarn, gain(everywhere)


def _merged(config: JsonConfig) -> JsonConfig:
    """Every spelling in one object. Two that disagree are an error, not a matter of priority."""
    flat = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    spellings = [{key: config.values.get(key) for key in flat}]
    spellings += [dict(config.section(key).values) for key in ("rope_scaling", "rope_parameters")]
    merged: dict[str, Any] = {}
    for key, value in (item for spelling in spellings for item in spelling.items()):
        if isinstance(value, dict):
            raise config.error(f"RoPE settings for each layer type ({key}) are not supported")
        key = "rope_type" if key == "type" else key
        value = "yarn" if value == "deepseek_yarn" else value  # vLLM's name for it
        if value is not None and merged.setdefault(key, value) != value:
            raise config.error(f"{key} is given twice, as {merged[key]!r} and as {value!r}")
    return JsonConfig(merged, config.where)


def write(rope: RopeConfig, mscale: float = 1.0) -> dict[str, Any]:
    """Both spellings, since a reader that knows only one would fall back to θ = 10000."""
    scaling: dict[str, Any] = {"rope_type": rope.kind, "rope_theta": rope.theta}
    if rope.kind != "default":
        scaling |= {"factor": rope.factor, "original_max_position_embeddings": rope.original_length}
    if rope.kind == "llama3":
        scaling["low_freq_factor"] = rope.low_freq_factor
        scaling["high_freq_factor"] = rope.high_freq_factor
    if rope.kind == "yarn":
        scaling |= {"beta_fast": rope.beta_fast, "beta_slow": rope.beta_slow}
        scaling |= {"truncate": rope.truncate, "attention_factor": rope.amplitude}
        if mscale != 1 and rope.factor > 1:
            gains = {"mscale": rope.amplitude * mscale, "mscale_all_dim": mscale}
            unit = 0.1 * math.log(rope.factor)
            scaling |= {key: round((gain - 1) / unit, 12) for key, gain in gains.items()}
    spellings = {"rope_theta": rope.theta, "rope_parameters": scaling}
    return spellings if rope.kind == "default" else spellings | {"rope_scaling": scaling}

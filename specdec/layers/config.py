"""What a layer is made of, free of any checkpoint's spelling.

Every layer has its own config, so sliding windows and leading dense layers need no special case.
A stored fingerprint holds the fields' names, so they are part of a format: never rename one.
"""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    theta: float = 10_000.0
    kind: Literal["default", "llama3", "yarn", "proportional"] = "default"
    interleaved: bool = False
    """Rotate adjacent pairs, not the two halves."""
    factor: float = 1.0
    original_length: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    amplitude: float = 1.0
    """Multiplies the sine and cosine: YaRN's attention factor."""
    fraction: float = 1.0
    """The share of a head's channels that turn: the first ones, or if proportional, the fastest
    pairs of a rotation over the whole head."""


@dataclass(frozen=True, kw_only=True)
class GQAConfig:
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeConfig = RopeConfig()
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    window: int | None = None
    """A query at position i sees key k only if i - k < window."""
    gated: bool = False
    """Each head's query is followed by a gate, whose sigmoid multiplies that head's output."""
    sinks: bool = False
    """Each head has one more logit, which has no value."""


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv: int = 4
    """How many tokens the convolution spans."""
    grouped: bool = False
    """Two projections whose outputs go key head by key head, in place of four."""


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    heads: int
    head_dim: int
    top_k: int
    rope_dim: int
    """How many of a head's channels turn, from the first."""
    rope: RopeConfig = RopeConfig()


@dataclass(frozen=True, kw_only=True)
class MLAConfig:
    heads: int
    q_rank: int | None
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    rope: RopeConfig = RopeConfig(interleaved=True)
    mscale: float = 1.0
    """YaRN's correction, which enters the softmax scale squared."""
    latent_eps: float = field(default=1e-6, metadata={"in_fingerprint": False})
    """Stored fingerprints name a GLM model alike with transformers' value and with its own."""
    bias: bool = False
    """On the projections into the latents, and on the output."""
    indexer: IndexerConfig | None = None
    """Chooses the keys that this layer sees, and so do the following layers that have none."""

    @property
    def scale(self) -> float:
        return self.mscale**2 * (self.nope_dim + self.rope_dim) ** -0.5


@dataclass(frozen=True, kw_only=True)
class MLPConfig:
    width: int
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    width: int
    experts: int
    experts_per_token: int
    shared_experts: int = 0
    scoring: Literal["softmax", "sigmoid"] = "sigmoid"
    """DeepSeek-V2's router, or V3's with its correction bias."""
    groups: int = 1
    groups_per_token: int = 1
    normalize: bool = True
    scale: float = 1.0
    gated_shared_width: int = 0
    """Of Qwen's shared expert, which has a gate of its own."""
    limit: float | None = None
    """Where gpt-oss's experts, which also have biases, clamp their activations."""


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    hidden: int
    attention: GQAConfig | MLAConfig | DeltaNetConfig
    mlp: MLPConfig | MoEConfig
    norm_eps: float = 1e-6
    centred_norms: bool = False
    """A norm multiplies by 1 + its weight."""

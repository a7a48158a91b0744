"""Rotary position embedding. Angles come from the positions, so there is no table to outgrow."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels import Turns
from pallas_kernels.rotary.reference import rotated
from specdec.layers.config import RopeConfig


def frequencies(config: RopeConfig, width: int) -> Float[np.ndarray, "pairs"]:
    """Radians a position, for each pair of channels."""
    pair = np.arange(width // 2)
    base = config.theta ** (-2 * pair / width)
    if config.kind == "default":
        return base.astype(np.float32)
    if config.kind == "proportional":
        return np.where(pair < config.fraction * width // 2, base, 0).astype(np.float32)

    # Both schemes slow the long waves by `factor` and keep the short; they differ in the ramp.
    if config.kind == "llama3":
        turns = config.original_length * base / (2 * np.pi)
        fast, slow = config.high_freq_factor, config.low_freq_factor
        slowed = (fast - turns) / (fast - slow)
    else:
        turns = np.array([config.beta_fast, config.beta_slow])
        low, high = np.log(config.original_length / (2 * np.pi * turns)) / np.log(config.theta)
        low, high = low * width / 2, high * width / 2
        if config.truncate:
            low, high = np.floor(low), np.ceil(high)
        low, high = np.maximum(low, 0), np.minimum(high, width - 1)
        slowed = (pair - low) / (high - low or 1e-3)
    slowed = slowed.clip(0, 1)
    return (base * (1 - slowed) + base / config.factor * slowed).astype(np.float32)


def turns_at(positions: Int[Array, "#batch rows"], config: RopeConfig, head_dim: int) -> Turns:
    width = int(head_dim * (1 if config.kind == "proportional" else config.fraction))
    angles = positions[..., None] * frequencies(config, width)
    cos, sin = config.amplitude * jnp.cos(angles), config.amplitude * jnp.sin(angles)
    return Turns(cos, sin, config.interleaved)


def rotate(
    x: Float[Array, "batch rows heads width"],
    positions: Int[Array, "#batch rows"],
    config: RopeConfig,
) -> Float[Array, "batch rows heads width"]:
    """Turns each pair of channels by its angle. Interleaved pairs come out as two halves."""
    return rotated(x, turns_at(positions, config, x.shape[-1]))

"""A short name for a model. Hand-offs and training runs store it, so it must never change."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from pallas_kernels import QuantizedMatrix
from specdec.families.target import Target
from specdec.parallel.matrices import is_quantized

_ODD = np.uint32(2_654_435_761)
"""2³² over the golden ratio: multiplying by it spreads low bits upwards."""


def fingerprint(*models: Any, last_sums: Sequence[int] = ()) -> str:
    """Of every weight's shape and bits, and of a target's layer settings, whatever the mesh.

    A quantised matrix counts as the one that it stands for.

    Args:
        last_sums: Checksums that stand in for the bits of the last weights.
    """
    named = jax.tree.leaves_with_path(models, is_leaf=is_quantized)
    weights = [x for _, x in sorted(named, key=_name)]
    settings = [_stated(m.config.layer_settings) for m in models if isinstance(m, Target)]
    text = repr((settings, [np.shape(x) for x in weights])).encode()
    plain = iter(np.asarray(_sums([x for x in weights if not is_quantized(x)])))
    sums = np.array([_widened_sum(x) if is_quantized(x) else next(plain) for x in weights], "<u4")
    sums[len(sums) - len(last_sums) :] = last_sums
    return hashlib.sha256(text + sums.tobytes()).hexdigest()[:16]


def _name(weight: tuple[jax.tree_util.KeyPath, Any]) -> list[tuple[int, str]]:
    """Its tensor's name, with layers in the order of their numbers."""
    parts = jax.tree_util.keystr(weight[0], simple=True, separator=".").split(".")
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in parts]


def _stated(config: Any) -> Any:
    """Leaves out defaults, so that a setting added later renames no model."""
    if dataclasses.is_dataclass(config):
        fields = (f for f in dataclasses.fields(config) if f.metadata.get("in_fingerprint", True))
        values = ((field, getattr(config, field.name)) for field in fields)
        return sorted((field.name, _stated(x)) for field, x in values if x != field.default)
    if isinstance(config, tuple):
        return list(map(_stated, config))
    return float(config) if isinstance(config, int | float) else config


@jax.jit
def _sums(weights: Sequence[Array]) -> UInt32[Array, "weights"]:
    return jnp.stack([_sum(x) for x in weights])


@jax.jit
def _widened_sum(matrix: QuantizedMatrix) -> UInt32[Array, ""]:
    """One program for all of them could hold the whole model widened."""
    return _sum(matrix.dequantize(matrix.dtype))


def _sum(weight: Array) -> UInt32[Array, ""]:
    """Integers sum alike in any order. Each is first mixed with its place, so that moves show."""
    if jnp.issubdtype(weight.dtype, jax.dtypes.prng_key):
        weight = jax.random.key_data(weight)
    if jnp.issubdtype(weight.dtype, jnp.floating):
        weight = jax.lax.bitcast_convert_type(weight, f"uint{8 * weight.dtype.itemsize}")
    mixed = weight.astype(jnp.uint32)
    for axis in range(weight.ndim):
        mixed = (mixed + jax.lax.broadcasted_iota("uint32", weight.shape, axis)) * _ODD
        mixed ^= mixed >> 15
    return mixed.sum(dtype=jnp.uint32)

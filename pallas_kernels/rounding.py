"""Rounds a matrix to 8- or 4-bit weights."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.quantized import INT4_ZERO, Element, QuantizedMatrix, scale_values

type Scheme = Literal["fp8", "fp8_block", "int4", "mxfp4", "nvfp4"]

_E4M3, _E2M1 = jnp.float8_e4m3fn, jnp.float4_e2m1fn


class _Format(NamedTuple):
    element: Element
    group: int
    scale_type: DTypeLike


SCHEMES: dict[Scheme, _Format] = {
    "fp8": _Format("e4m3", 0, jnp.float32),
    "fp8_block": _Format("e4m3", 128, jnp.bfloat16),
    "int4": _Format("int4", 128, jnp.bfloat16),
    "mxfp4": _Format("e2m1", 32, jnp.uint8),
    "nvfp4": _Format("e2m1", 16, _E4M3),
}


def scheme_of(matrix: QuantizedMatrix) -> Scheme:
    """The scheme that differs from its format in at most the size of a group and a scale's type."""
    if matrix.element == "e2m1":
        return "mxfp4" if matrix.output_scales is None else "nvfp4"
    return "int4" if matrix.element == "int4" else "fp8_block" if matrix.group else "fp8"


def quantize(
    matrix: Float[Array, "*stack outputs inputs"], scheme: Scheme | QuantizedMatrix
) -> QuantizedMatrix:
    """Rounds each weight to the nearest that `scheme` can hold, with no calibration.

    "fp8" has a scale for each output, "fp8_block" and "int4" one for every 128 inputs of it.
    A matrix as the scheme stands for its own codes, groups and type of scales.

    >>> matrix = quantize(jnp.array([[6.0, -3.0, 0.4, 1.6]]), "mxfp4")
    >>> matrix.dequantize().tolist()
    [[6.0, -3.0, 0.5, 1.5]]
    """
    if isinstance(scheme, QuantizedMatrix):
        scale_type = jnp.float32 if scheme.scales is None else scheme.scales.dtype
        return _quantize(matrix, _Format(scheme.element, scheme.group, scale_type))
    if scheme not in SCHEMES:
        raise ValueError(f"scheme must be one of {list(SCHEMES)}, not {scheme!r}")
    return _quantize(matrix, SCHEMES[scheme])


@functools.partial(jax.jit, static_argnums=1)
def _quantize(matrix: Array, form: _Format) -> QuantizedMatrix:
    (*rows, inputs), (element, group, scale_type) = matrix.shape, form
    width = group or inputs
    padded = jnp.pad(matrix.astype(jnp.float32), [*len(rows) * [(0, 0)], (0, -inputs % width)])
    grouped = padded.reshape(*rows, -1, width)
    peaks = jnp.maximum(abs(grouped).max(axis=-1), 2.0**-100)

    def stored(scales: Array) -> Array:
        return jnp.maximum(scales.astype(scale_type), jnp.finfo(scale_type).smallest_subnormal)

    def over(scales: Array, largest: float) -> Array:
        ratios = jnp.clip(grouped / scales.astype(jnp.float32)[..., None], -largest, largest)
        return ratios.reshape(padded.shape)[..., :inputs]

    def e2m1(scales: Array) -> Array:
        rounded = over(scales, 6).astype(_E2M1).astype(jnp.float32)
        bits = lax.bitcast_convert_type((rounded / 64).astype(_E4M3), jnp.uint8)
        return bits >> 4 & 8 | bits >> 2 & 7

    whole = None
    if element == "e4m3":
        scales = stored(peaks / 448)
        codes = lax.bitcast_convert_type(over(scales, 448).astype(_E4M3), jnp.uint8)
    elif element == "int4":
        scales = stored(peaks / 7.5)
        codes = (jnp.minimum(jnp.round(over(scales, 8)), 7) + INT4_ZERO).astype(jnp.uint8)
    elif scale_type == jnp.uint8:
        scales = (jnp.frexp(peaks / 7)[1] + 127).astype(jnp.uint8)
        codes = e2m1(scale_values(scales))
    else:
        whole = peaks.max(axis=-1, keepdims=True) / (6 * 448)
        scales = jnp.clip(peaks / (6 * whole), 2.0**-9, 448).astype(_E4M3)
        codes = e2m1(scales.astype(jnp.float32) * whole)
    each, whole = (scales, whole) if group else (None, scales)
    return QuantizedMatrix.from_codes(element, codes, each, group, None, whole).astype(matrix.dtype)

"""Matrices of 8- and 4-bit weights, which stay that small on the device."""

import dataclasses
import functools
import math
from types import EllipsisType
from typing import Literal, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Num, UInt8, UInt32

type Element = Literal["e4m3", "int4", "e2m1"]
type Matrix = Array | QuantizedMatrix

WORDS = 4  # Of one output in one span. Four threads share a row of the tensor cores' operand.
INT4_ZERO = 8

_E4M3 = jnp.float8_e4m3fn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedMatrix:
    """An `[outputs, inputs]` matrix, or a stack of them, as `(code - zero) * scale * output scale`.

    Build one from a checkpoint's tensors with `fp8`, `int4`, `mxfp4` or `nvfp4`, or by `quantize`.
    Every array has the outputs on its last axis, and the inputs, if at all, on the one before.
    """

    codes: UInt32[Array, "*stack spans outputs*4"]
    """A span is as many inputs as fill four words. Its input `8 * j + h` is field j of half-word h,
    so a thread finds the pairs that the tensor cores want from it in one word."""
    scales: Num[Array, "*stack groups outputs"] | None
    """In the checkpoint's type: floats, or MXFP4's exponents as uint8."""
    zeros: UInt8[Array, "*stack groups outputs"] | None
    """For int4 alone, whose zero is otherwise 8."""
    output_scales: Float[Array, "*stack outputs"] | None
    element: Element = dataclasses.field(metadata={"static": True})
    group: int = dataclasses.field(metadata={"static": True})
    """How many consecutive inputs share a scale and a zero, or 0 if there are no such scales."""
    run: int = dataclasses.field(metadata={"static": True})
    """0 if every span is full. Or else the inputs lie in runs of this many, each of which ends in a
    span that is not: one run, or after `cut` one for each piece."""
    dtype: np.dtype = dataclasses.field(default=np.dtype(jnp.bfloat16), metadata={"static": True})
    """The type of the matrix that it stands for, and so of the rows that a layer gives it."""

    @classmethod
    def fp8(
        cls,
        weight: Float[Array, "*stack outputs inputs"],
        scales: Float[Array, "..."],
        block: tuple[int, int] | None = None,
    ) -> Self:
        """E4M3 weights, times `scales`: one for each `block` of outputs × inputs if that is given,
        or else anything that broadcasts to `[*stack, outputs, 1]`."""
        chex.assert_type([weight, scales], [_E4M3, float])
        *stack, outputs, inputs = weight.shape
        codes = lax.bitcast_convert_type(weight, jnp.uint8)
        if block is None:
            return cls.from_codes("e4m3", codes, output_scales=scales)
        chex.assert_shape(scales, (*stack, -(-outputs // block[0]), -(-inputs // block[1])))
        scales = jnp.repeat(scales, block[0], axis=-2)[..., :outputs, :]
        return cls.from_codes("e4m3", codes, scales, block[1])

    @classmethod
    def int4(
        cls,
        packed: UInt8[Array, "*stack outputs inputs/2"],
        scales: Float[Array, "*stack outputs groups"],
        group: int,
        zeros: UInt8[Array, "*stack outputs groups"] | None = None,
    ) -> Self:
        """`(nibble - zero) * scale`. In every 4-bit format the low nibble is the earlier input."""
        chex.assert_type(scales, float)
        return cls.from_codes("int4", _nibbles(packed), scales, group, zeros)

    @classmethod
    def mxfp4(
        cls,
        packed: UInt8[Array, "*stack outputs inputs/2"],
        exponents: UInt8[Array, "*stack outputs inputs/32"],
    ) -> Self:
        """E2M1 weights, times `2 ** (exponent - 127)`."""
        chex.assert_type(exponents, jnp.uint8)
        return cls.from_codes("e2m1", _nibbles(packed), exponents, 32)

    @classmethod
    def nvfp4(
        cls,
        packed: UInt8[Array, "*stack outputs inputs/2"],
        scales: Float[Array, "*stack outputs inputs/16"],
        matrix_scale: Float[Array, "..."],
    ) -> Self:
        """E2M1 weights, times E4M3 `scales`, times what broadcasts to `[*stack, outputs, 1]`."""
        chex.assert_type(scales, _E4M3)
        return cls.from_codes("e2m1", _nibbles(packed), scales, 16, output_scales=matrix_scale)

    @classmethod
    def from_codes(
        cls,
        element: Element,
        codes: Array,
        scales: Array | None = None,
        group: int = 0,
        zeros: Array | None = None,
        output_scales: Array | None = None,
    ) -> Self:
        """Any format, from a byte for each code. All arrays begin `[*stack, outputs]`."""
        *rows, inputs = codes.shape
        if scales is not None:
            grouped = [x for x in (scales, zeros) if x is not None]
            chex.assert_shape(grouped, (*rows, -(-inputs // group)))
        if output_scales is not None:
            output_scales = jnp.broadcast_to(jnp.float32(output_scales), (*rows, 1))[..., 0]
        return cls(
            _pack(codes, element),
            None if scales is None else jnp.matrix_transpose(scales),
            None if zeros is None else jnp.uint8(zeros).mT,
            output_scales,
            element,
            group,
            inputs if inputs % span(element) else 0,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, spans, words = self.codes.shape
        run = self.run or span(self.element)
        return *stack, words // WORDS, spans // -(-run // span(self.element)) * run

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))

    def astype(self, dtype: DTypeLike) -> Self:
        """The same codes and scales, standing for a matrix of another type."""
        return dataclasses.replace(self, dtype=jnp.dtype(dtype))

    def __getitem__(self, outputs: Int[Array | np.ndarray, " chosen"] | EllipsisType) -> Self:
        """Some outputs of a single matrix, still quantised."""
        if isinstance(outputs, EllipsisType):
            return self
        chex.assert_rank(self.codes, 2)
        grouped = dataclasses.replace(self, codes=None)  # type: ignore[arg-type]
        codes = self.codes.reshape(len(self.codes), -1, WORDS)[:, outputs]
        chosen = jax.tree.map(lambda x: x[..., outputs], grouped)
        return dataclasses.replace(chosen, codes=codes.reshape(len(codes), -1))

    def cut(self, pieces: int) -> Self:
        """The same weights, held so that an equal share of each array is a share of the inputs.

        Groups that a cut would cross get their scales again at a finer grain, which is exact.
        """
        inputs, cut = self.shape[-1], self
        chex.assert_is_divisible(inputs, pieces)
        share = inputs // pieces
        if pieces > 1 and self.group and share % self.group:
            group = math.gcd(self.group, share)
            owners = np.arange(0, inputs, group) // self.group
            scales, zeros = jax.tree.map(lambda x: x[..., owners, :], (self.scales, self.zeros))
            cut = dataclasses.replace(cut, scales=scales, zeros=zeros, group=group)
        if share % (self.run or span(self.element)):
            run = share if share % span(self.element) else 0
            codes = _pack(self._unpadded(_unpack(self.codes, self.element)), self.element, pieces)
            cut = dataclasses.replace(cut, codes=codes, run=run)
        return cut

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "*stack outputs inputs"]:
        """The weights, computed in float32 and rounded once."""
        inputs = self.shape[-1]

        def spread(grouped: Array) -> Array:
            return jnp.repeat(grouped.mT.astype(jnp.float32), self.group, axis=-1)[..., :inputs]

        weights = self._unpadded(code_values(self.codes, self.element))
        if self.element == "int4":
            weights -= INT4_ZERO if self.zeros is None else spread(self.zeros)
        if self.scales is not None:
            weights *= spread(scale_values(self.scales))
        if self.output_scales is not None:
            weights *= self.output_scales[..., None]
        return weights.astype(dtype)

    def _unpadded(self, x: Array) -> Array:
        if not self.run:
            return x
        runs = x.reshape(*x.shape[:-1], self.shape[-1] // self.run, -1)
        return runs[..., : self.run].reshape(self.shape)


def span(element: Element) -> int:
    """The inputs that fill `WORDS` words."""
    return 16 if element == "e4m3" else 32


def _shifts(element: Element) -> Array:
    """Where in a word each code lies, as `[field, 1, half]`."""
    fields = jnp.arange(0, 16, 32 * WORDS // span(element), dtype=jnp.uint32)
    return fields[:, None, None] + jnp.arange(0, 32, 16, dtype=jnp.uint32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pack(codes: UInt8[Array, "*stack outputs inputs"], element: Element, runs: int = 1) -> Array:
    *stack, outputs, inputs = codes.shape
    padding = [*(len(stack) + 2) * [(0, 0)], (0, -(inputs // runs) % span(element))]
    codes = jnp.pad(codes.reshape(*stack, outputs, runs, -1), padding)
    fields = codes.reshape(*stack, outputs, -1, span(element) // 8, WORDS, 2).astype(jnp.uint32)
    words = (fields << _shifts(element)).sum(axis=(-3, -1), dtype=jnp.uint32)
    return words.swapaxes(-3, -2).reshape(*stack, -1, outputs * WORDS)


def _unpack(codes: Array, element: Element) -> UInt8[Array, "*stack outputs inputs"]:
    words = codes.reshape(*codes.shape[:-1], -1, 1, WORDS, 1).swapaxes(-5, -4)
    fields = (words >> _shifts(element)).astype(jnp.uint8).reshape(*words.shape[:-4], -1)
    return fields if element == "e4m3" else fields & 15


def code_values(
    codes: UInt32[Array, "*stack spans outputs*4"], element: Element
) -> Float[Array, "*stack outputs inputs"]:
    """What the codes stand for, before any zero or scale, in float32."""
    fields = _unpack(codes, element)
    if element == "int4":
        return fields.astype(jnp.float32)
    # From the bits, since a CPU converts the small float types at half this speed.
    sign, mantissa, bias = (128, 3, 7) if element == "e4m3" else (8, 1, 1)
    size = fields.astype(jnp.int32) & (sign - 1)
    bits = (size << (23 - mantissa)) + ((127 - bias) << 23)
    normal = lax.bitcast_convert_type(bits, jnp.float32)
    subnormal = size.astype(jnp.float32) * 2.0 ** (1 - bias - mantissa)
    values = jnp.where(size >> mantissa == 0, subnormal, jnp.where(size == 127, jnp.nan, normal))
    return jnp.where(fields & sign == 0, values, -values)


def scale_values(scales: Array) -> Array:
    """Scales in a float type of 16 bits or more, which is bfloat16 if they are single bytes."""
    if scales.dtype == jnp.uint8:
        return lax.bitcast_convert_type(scales.astype(jnp.uint16) << 7, jnp.bfloat16)
    return scales.astype(jnp.float32).astype(jnp.bfloat16) if scales.dtype == _E4M3 else scales


def _nibbles(packed: Array) -> Array:
    chex.assert_type(packed, jnp.uint8)
    return jnp.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)

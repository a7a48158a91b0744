"""Quantised matrices on disk: each format's tensors, joined into one kind of `Tensor`."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
import numpy as np

from pallas_kernels.quantized import INT4_ZERO, Element
from specdec.checkpoints.schemes import Grains
from specdec.errors import CheckpointError

if TYPE_CHECKING:
    from specdec.checkpoints.tensors import Tensor

_E4M3 = jnp.float8_e4m3fn
_ELEMENTS = {"e4m3": _E4M3, "e2m1": jnp.float4_e2m1fn}
_PART = r"(weight|_proj)_(scale|scale_inv|scale_2|global_scale|packed|shape|blocks|scales)$"
ACTIVATION_SCALE = r".*\.((input|input_global|output|activation|q|k|v|kv)_scale|input_zero_point)"
"""Matches those of activations and of the cache, which go unused."""


@dataclass(frozen=True)
class Nibbles:
    """The halves of each byte, side by side. The low one is the earlier."""

    pairs: np.ndarray
    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.pairs.shape[:-1], 2 * self.pairs.shape[-1]

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        start, stop, _ = index[-1].indices(self.shape[-1])
        pairs = self.pairs[*index[:-1], start // 2 : -(-stop // 2)].astype("<u2")
        halves = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
        return halves[..., start % 2 :][..., : stop - start]


@dataclass(frozen=True)
class Repeated:
    """Each value `times` times along each axis, as far as `shape` goes."""

    stored: "Tensor"
    times: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        axes = zip(self.shape, index, self.times, strict=True)
        owners = [np.arange(size)[part] // times for size, part, times in axes]
        values = self.stored[tuple(slice(x[0], x[-1] + 1) for x in owners)]
        for axis, x in enumerate(owners):
            values = values.take(x - x[0], axis)
        return values


@dataclass(frozen=True)
class Quantized:
    """What `QuantizedMatrix.from_codes` takes, still on disk. A slice of it is widened."""

    element: Element
    codes: "Tensor"
    scales: "Tensor | None" = None
    group: int = 0
    output_scales: "Tensor | None" = None
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        codes = self.codes[index]
        if self.element == "int4":
            values = codes.astype(np.float32) - INT4_ZERO
        else:
            values = codes.view(_ELEMENTS[self.element]).astype(np.float32)
        if (each := self.in_groups_of(1).scales) is not None:
            scales = each[index]
            values *= np.float32(scales.view(jnp.float8_e8m0fnu) if each.dtype == "u1" else scales)
        if self.output_scales is not None:
            values *= self.output_scales[*index[:-1], :]
        return values

    def in_groups_of(self, group: int) -> Self:
        """The same weights, with scales at a finer grain. `group` divides the present one."""
        if self.scales is None or group == self.group:
            return self
        *rows, inputs = self.shape
        times = *(1,) * len(rows), self.group // group
        scales = Repeated(self.scales, times, (*rows, -(-inputs // group)))
        return replace(self, scales=scales, group=group)


def joined(tensors: Sequence["Tensor"], join: Callable[[list[Any]], "Tensor"]) -> "Tensor":
    """Applies a `join` that moves only whole rows. Tensors of one format stay in that format."""
    matrices = [x for x in tensors if isinstance(x, Quantized)]
    formats = {(x.element, x.group, getattr(x.scales, "dtype", None)) for x in matrices}
    if len(matrices) < len(tensors) or len(formats) > 1:
        return join(list(tensors))
    names = (n for n in ("codes", "scales", "output_scales") if getattr(matrices[0], n) is not None)
    parts: dict[str, Any] = {n: join([getattr(x, n) for x in matrices]) for n in names}
    return replace(matrices[0], **parts)


def weight_name(name: str) -> str:
    """The weight that a tensor is, or is a part of."""
    return re.sub(_PART, r"\1", name)


def with_scales(stored: Mapping[str, np.ndarray], grains: Grains) -> dict[str, "Tensor"]:
    """Joins each quantised weight's tensors, under the name that it would have unquantised.

    This goes by the tensors that are there, since configs misstate which layers they leave out.
    """
    left, weights = dict(stored), dict.fromkeys(map(weight_name, stored))
    found = {name: x for name in weights if (x := _Parts(name, left).matrix(grains))}
    return {**left, **found}


@dataclass(frozen=True)
class _Parts:
    """Takes one weight's tensors out of those that are `left`."""

    name: str
    left: dict[str, np.ndarray]

    def matrix(self, grains: Grains) -> Quantized | None:
        if self._has("", _E4M3):
            return self._fp8(self._take("").view(np.uint8), grains.blocks)
        if self._has("_packed", np.int32):
            self.left.pop(f"{self.name}_shape", None)
            pairs = np.ascontiguousarray(self._take("_packed")).view(np.uint8)
            return self._int4(Nibbles(pairs), grains.groups)
        if self._has("_blocks", np.uint8):
            blocks = self._take("_blocks")
            return self._mxfp4(Nibbles(blocks.reshape(*blocks.shape[:-2], -1)), "_scales")
        if self._has("_packed", np.uint8) and self._has("_scale", np.uint8):
            return self._mxfp4(Nibbles(self._take("_packed")), "_scale")
        if self._has("_packed", np.uint8):
            return self._nvfp4(Nibbles(self._take("_packed")), "_global_scale", np.reciprocal)
        if self._has("", np.uint8) and self._has("_scale", _E4M3):
            return self._nvfp4(Nibbles(self._take("")), "_scale_2", np.positive)
        return None

    def _fp8(self, codes: np.ndarray, blocks: Iterable[tuple[int, ...]]) -> Quantized:
        # Despite its name, "_scale_inv" multiplies too.
        suffix = "_scale" if f"{self.name}_scale" in self.left else "_scale_inv"
        scales, (*stack, outputs, _) = _floats(self._take(suffix)), codes.shape
        if scales.size in (1, math.prod(stack)) or scales.shape in (
            (*stack, outputs),
            (*stack, outputs, 1),
        ):
            return Quantized("e4m3", codes, output_scales=_by_output(scales, codes))
        height, group = self._grain(suffix, scales, codes, blocks)
        times, shape = (*(1,) * len(stack), height, 1), (*stack, outputs, scales.shape[-1])
        return Quantized("e4m3", codes, Repeated(scales, times, shape), group)

    def _int4(self, codes: Nibbles, groups: Iterable[int]) -> Quantized:
        scales, blocks = _floats(self._take("_scale")), [(1, n) for n in (*groups, codes.shape[-1])]
        return Quantized("int4", codes, scales, self._grain("_scale", scales, codes, blocks)[1])

    def _mxfp4(self, codes: Nibbles, suffix: str) -> Quantized:
        exponents = self._take(suffix, np.uint8, jnp.float8_e8m0fnu).view(np.uint8)
        self._grain(suffix, exponents, codes, [(1, 32)])
        return Quantized("e2m1", codes, exponents, 32)

    def _nvfp4(self, codes: Nibbles, suffix: str, factor: np.ufunc) -> Quantized:
        scales, whole = self._take("_scale", _E4M3), self._take(suffix).astype(np.float32)
        self._grain("_scale", scales, codes, [(1, 16)])
        if whole.size not in (1, math.prod(codes.shape[:-2])):
            raise CheckpointError(f"{self.name}{suffix} has shape {whole.shape}, not one scale")
        return Quantized("e2m1", codes, scales, 16, _by_output(factor(whole), codes))

    def _has(self, suffix: str, dtype: Any) -> bool:
        tensor = self.left.get(self.name + suffix)
        return tensor is not None and tensor.dtype == dtype and tensor.ndim >= 2

    def _take(self, suffix: str, *types: Any) -> np.ndarray:
        if (name := self.name + suffix) not in self.left:
            raise CheckpointError(f"{self.name} is quantised, but its scale {name} is missing")
        if types and self.left[name].dtype not in types:
            raise CheckpointError(f"{name} has the unsupported type {self.left[name].dtype}")
        return self.left.pop(name)

    def _grain(
        self, suffix: str, scales: np.ndarray, codes: "Tensor", blocks: Iterable[tuple[int, ...]]
    ) -> tuple[int, ...]:
        """The first of `blocks` for each of which there is one scale."""
        *stack, outputs, inputs = codes.shape
        for height, width in (blocks := list(blocks)):
            if scales.shape == (*stack, -(-outputs // height), -(-inputs // width)):
                return height, width
        wanted = " or ".join(f"{block} block" for block in blocks) or "row"
        raise CheckpointError(
            f"{self.name}{suffix} has shape {scales.shape}, which is not one scale "
            f"for each {wanted} of a {codes.shape} matrix"
        )


def _floats(scales: np.ndarray) -> np.ndarray:
    """Scales in a type that the kernels take."""
    if scales.dtype == np.uint8:
        scales = scales.view(jnp.float8_e8m0fnu)
    return scales if scales.dtype in (jnp.bfloat16, np.float16) else np.asarray(scales, np.float32)


def _by_output(scales: np.ndarray, codes: "Tensor") -> np.ndarray:
    """`[*stack, outputs, 1]`, from one scale for all, for each matrix or for each output."""
    *stack, outputs, _ = codes.shape
    shape = (*stack, -1, 1) if scales.size > 1 else ()
    return np.broadcast_to(np.asarray(scales, np.float32).reshape(shape), (*stack, outputs, 1))

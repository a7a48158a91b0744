"""The sizes and limits of a TPU core, and how to launch a kernel on one."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from pallas_kernels.backends import Shaped, target_device
from pallas_kernels.varying import varying_axes

type Ref = Any

LANES = 128
SUBLANES = 16  # The rows of a bfloat16 tile, and a whole number of float32 ones.

# Half of the smallest vector memory among the supported chips.
_VMEM_BYTES = 32 * 2**20


def unsupported(a: Shaped, b: Shaped) -> str | None:
    """The objections that every kernel has to multiplying these two."""
    if re.search(r"v[234]", kind := target_device().device_kind):
        return f"needs a TPU v5 or later, not {kind}"
    if a.dtype != b.dtype or a.dtype not in (jnp.bfloat16, jnp.float32):
        return f"needs operands both bfloat16 or both float32, not {a.dtype}, {b.dtype}"
    if row_bytes(b) > 2**15:
        return f"needs rows of at most 32 KiB, not {row_bytes(b)} bytes"
    return None


def widen(x: Array, dtype: jnp.dtype) -> Array:
    """FP8 keys as the queries' type. The chips convert only to and from float32."""
    return x if x.dtype == dtype else x.astype(jnp.float32).astype(dtype)


def stored_width(width: int) -> int:
    """How wide to make a pool's slots to hold `width` numbers; pad keys and queries with zeros.

    Unless the last axis fills whole lanes, XLA stores an array on a TPU with another axis
    innermost, and must transpose all of it before a page can be read. Elsewhere this is `width`.
    """
    return round_up(width, LANES) if target_device().platform == "tpu" else width


def row_bytes(x: Shaped) -> int:
    return x.shape[-1] * x.dtype.itemsize


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def pad_axis(x: Array, axis: int, multiple: int, fill: int = 0) -> Array:
    """Extends an axis to a whole number of tiles."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths, constant_values=fill)


def matmul(a: Array, b: Array, *, transpose: bool = False) -> Float[Array, "rows columns"]:
    """`a @ b` or `a @ b.T`, in float32. Float32 operands are not rounded."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = ((1,), (int(transpose),)), ((), ())
    return lax.dot_general(a, b, axes, precision, preferred_element_type=jnp.float32)


def iota(shape: tuple[int, int], axis: int) -> Array:
    """Always int32: positions must not follow a 16-bit operand's width."""
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def launch(
    name: str,
    kernel: Callable[..., None],
    grid: tuple[int, int | Array],
    scalars: Sequence[Array],
    inputs: Sequence[tuple[Any, Any]],
    outputs: Sequence[tuple[jax.ShapeDtypeStruct, pl.BlockSpec]],
    scratch: Sequence[Any] = (),
) -> list[Array]:
    """Calls `kernel(*scalars, *inputs, *outputs, *scratch)` at each point of the grid.

    An input is a tree of arrays and the tree of their block specs.
    A chip's cores may share the grid's first axis; each walks the second in order.
    """
    arrays, in_specs = zip(*inputs, strict=True)
    # Under shard_map, the results differ between ranks wherever an operand does.
    varying = jax.sharding.ManualAxisType(varying=varying_axes((scalars, arrays)))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=varying) for x, _ in outputs]
    out_specs = [spec for _, spec in outputs]
    spec = pltpu.PrefetchScalarGridSpec(len(scalars), grid, in_specs, out_specs, scratch)
    params = pltpu.CompilerParams(
        dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=_VMEM_BYTES
    )
    call = pl.pallas_call(kernel, shapes, grid_spec=spec, compiler_params=params, name=name)
    return list(call(*scalars, *arrays))

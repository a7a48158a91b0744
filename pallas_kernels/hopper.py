"""What the GPU attention kernels share. On Hopper, 64 query rows meet a page of 64 keys."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Shaped, target_device

type Ref = Any

TILE = 64  # The rows of one tensor-core instruction, and the keys of one page.
MATRIX = plgpu.Layout.WGMMA
ROWS = MATRIX.reduce(1)
# For moving rows between memories: eight threads take 64 columns.
COPY = plgpu.Layout.TILED(plgpu.Tiling(((16, 64), (4, 8))), (-4,), (-2, -3), -1)
FP8 = jnp.dtype(jnp.float8_e4m3fn)

# A running maximum starts finite, so that a row without keys never computes inf - inf.
LOWEST = float(jnp.finfo(jnp.float32).min)


def unsupported(q: Shaped, pool: Shaped) -> str | None:
    """The objections that every kernel has."""
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"needs bfloat16 or float16 queries, not {q.dtype}"
    if pool.dtype not in (q.dtype, FP8):
        return f"needs a cache of {q.dtype} or {FP8}, not {pool.dtype}"
    if pool.shape[1] != TILE:
        return f"needs pages of {TILE} slots, not {pool.shape[1]}"
    return None


def multiprocessors() -> int:
    """How many the target card has; an H100 SXM's if it does not say."""
    return target_device().num_cores or 132


def compiler_params(
    *, auto_barriers: bool = True, reduction_bytes: int = 0
) -> plgpu.CompilerParams:
    """Explicit layouts, hardware exp2, and by default no shared memory for reductions."""
    return plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        approx_math=True,
        reduction_scratch_bytes=reduction_bytes,
        unsafe_no_auto_barriers=not auto_barriers,
    )


def operand(shape: tuple[int, ...], dtype: jnp.dtype, swizzle: int = 128) -> pl.MemoryRef:
    """Shared memory in the order in which the tensor cores read it."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = math.gcd(shape[-1] * itemsize, swizzle)
    transforms = plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def narrow(shape: tuple[int, ...]) -> pl.MemoryRef:
    """Shared memory for FP8, in the order in which `widen_into` reads it fastest."""
    return operand(shape, FP8, swizzle=64)


def widen(x: Array, dtype: DTypeLike) -> Array:
    """Exactly `x`, in a 16-bit type. The hardware widens FP8 only to float16."""
    direct = x.dtype != FP8 or dtype == jnp.float16
    return (x if direct else x.astype(jnp.float32)).astype(dtype)


def widen_into(wide: Ref, source: Ref) -> None:
    """Copies FP8 into an `operand`, sixteen rows at a time so as to need few registers."""
    for n in range(wide.shape[0] // 16):
        rows = chunk(n, 16)
        wide[rows] = widen(plgpu.load(source.at[rows], layout=COPY, optimized=False), wide.dtype)


def full_rows(value: float, dtype: DTypeLike = jnp.float32) -> Array:
    """One number for each row of a tile."""
    return plgpu.layout_cast(jnp.full((TILE,), value, dtype), ROWS)


def zero_tile(width: int) -> Float[Array, "tile width"]:
    """An empty accumulator."""
    return plgpu.layout_cast(jnp.zeros((TILE, width), jnp.float32), MATRIX)


def across(rows: Array, width: int) -> Array:
    """Repeats each row's number over `width` columns."""
    return plgpu.layout_cast(lax.broadcast_in_dim(rows, (TILE, width), [0]), MATRIX)


def fill_from(rows: Int[Array, " tile"], first: Array, value: Array | int) -> Int[Array, " tile"]:
    """Sets `rows[first:]` to `value`."""
    row = plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=ROWS)
    # Keep the array first: Mosaic takes a selection whose first case is a scalar to be unsigned.
    return jnp.where(row < first, rows, value)


def _slivers(tile: Float[Array, "tile keys"]) -> list[Float[Array, "tile 8"]]:
    """A thread holds the same places in every sliver, so slivers combine without shuffles."""
    return [tile[:, first : first + 8] for first in range(0, tile.shape[1], 8)]


def mask_scores(
    scores: Float[Array, "tile keys"],
    position: Array,
    starts: Int[Array, " tile"] | None,
    limits: Int[Array, " tile"],
) -> Float[Array, "tile keys"]:
    """Hides the keys outside each row's `[start, limit)`, in the page that begins at `position`."""
    key = plgpu.broadcasted_iota(jnp.int32, (TILE, 8), 1, layout=MATRIX) + position
    room = across(limits, 8) - key
    lead = None if starts is None else across(starts, 8) - key
    masked = []
    for n, sliver in enumerate(_slivers(scores)):
        seen = 8 * n < room if lead is None else (lead <= 8 * n) & (8 * n < room)
        masked.append(jnp.where(seen, sliver, -jnp.inf))
    return jnp.concatenate(masked, axis=1)


def mask_last_pages(
    scores: Float[Array, "tile keys"], position: Array, limits: Int[Array, " tile"], lowest: Array
) -> Float[Array, "tile keys"]:
    """`mask_scores` for rows that start at 0, skipped in the pages below their `lowest` limit."""
    return lax.cond(
        lowest < position + scores.shape[1],
        lambda: mask_scores(scores, position, None, limits),
        lambda: scores,
    )


def page_id(table: Ref, request: Array, index: Array, pages: int) -> Array:
    """A table entry, forced into the pool: an empty request reads a page too, and ignores it."""
    return jnp.clip(table[request, jnp.minimum(index, table.shape[1] - 1)], 0, pages - 1)


class Softmax(NamedTuple):
    """An online softmax over a tile's rows, in base 2. Threads add up their totals at the end."""

    peak: Float[Array, " tile"]
    totals: Float[Array, "tile 8"]

    @classmethod
    def empty(cls) -> Self:
        return cls(full_rows(LOWEST), zero_tile(8))

    def absorb(self, scores: Array, scale: float) -> tuple[Array, Array, "Softmax"]:
        """Returns a page's weights, the factor by which earlier pages shrink, and the new state."""
        scale *= math.log2(math.e)
        highest = functools.reduce(jnp.maximum, _slivers(scores)).max(axis=1)
        peak = jnp.maximum(self.peak, highest * scale)
        weights = jnp.exp2(scores * scale - across(peak, scores.shape[1]))
        decay = jnp.exp2(self.peak - peak)
        totals = sum(_slivers(weights), start=self.totals * across(decay, 8))
        return weights, decay, Softmax(peak, totals)

    def finish(self) -> tuple[Float[Array, " tile"], Float[Array, " tile"]]:
        """The factor that normalises the output, and the natural lse: -inf without keys."""
        total = self.totals.sum(axis=1)
        return _reciprocal(total), (self.peak + jnp.log2(total)) * math.log(2)


def _reciprocal(total: Array) -> Array:
    """1 / total. A total is at least 1 unless it is 0, and then so is what it divides."""
    return 1.0 / jnp.maximum(total, 0.5)


def clear_slots(values: Ref, begin: Array | int, end: Array) -> None:
    """Zeroes a page's values outside `[begin, end)`: a weight of zero would not cancel a NaN."""
    slot = plgpu.broadcasted_iota(jnp.int32, (TILE, 64), 0, layout=MATRIX)
    keep = (begin <= slot) & (slot < end)

    @pl.loop(0, values.shape[1] // 64)
    def _(i: Array) -> None:
        columns = values.at[:, chunk(i, 64)]
        columns[...] = jnp.where(keep, columns[...], 0)


class Merge(NamedTuple):
    """`pallas_kernels.merge`, a few parts at a time. `spread` repeats a row's number along it."""

    peak: Array
    total: Array
    weighted: Array

    def absorb(
        self, outs: Sequence[Array], lses: Sequence[Array], spread: Callable[[Array], Array]
    ) -> "Merge":
        peak = functools.reduce(jnp.maximum, lses, self.peak)
        decay = jnp.exp(self.peak - peak)
        total, weighted = self.total * decay, self.weighted * spread(decay)
        for out, lse in zip(outs, lses, strict=True):
            weight = jnp.exp(lse - peak)
            total, weighted = total + weight, weighted + out.astype(jnp.float32) * spread(weight)
        return Merge(peak, total, weighted)

    def finish(self, spread: Callable[[Array], Array]) -> tuple[Array, Array]:
        return self.weighted * spread(_reciprocal(self.total)), self.peak + jnp.log(self.total)


def chunk(index: Array | int, size: int) -> pl.Slice:
    """The `index`-th run of `size` elements, with the promise of alignment that tiling needs."""
    start = index * size
    return pl.ds(start if isinstance(start, int) else pl.multiple_of(start, size), size)


def divide(x: Array, by: Array | int) -> tuple[Array, Array]:
    """`divmod` for numbers that are not negative, without the code that would handle signs."""
    return lax.div(x, by), lax.rem(x, by)


def matmul_add(acc: Float[Array, "tile n"], a: Array | Ref, b: Ref) -> Float[Array, "tile n"]:
    """`acc + a @ b` on the tensor cores."""
    return pl.run_state(lambda ref: plgpu.wgmma(ref, a, b))(plgpu.ACC.init(acc))


def sync_warps() -> None:
    """Waits for the other warps of this warpgroup, without the memory fence of `commit_smem`."""
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def fence(kind: str) -> None:
    """A PTX memory fence, for the orderings that Pallas has no operation for."""

    @plgpu.inline_mgpu()
    def emit(_: object) -> None:
        mgpu.utils.inline_ptx(f"fence.{kind};", has_side_effects=True)

    emit()


def store_unoptimized(ref: Ref, value: Array) -> None:
    """A store with bank conflicts or part-filled sectors, which JAX 0.12 must be told to accept."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value

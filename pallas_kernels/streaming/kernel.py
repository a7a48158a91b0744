"""A team of warpgroups multiplies a few rows by 64 outputs of a matrix, or of both gated ones.

There are often too few such tiles to keep the card busy, so a team's members divide the inputs. A
block waits only for others of its cluster, which the card always runs together.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper
from pallas_kernels.backends import Shaped
from pallas_kernels.hopper import TILE, Ref
from pallas_kernels.quantized import Matrix, QuantizedMatrix
from pallas_kernels.streaming import ptx
from pallas_kernels.streaming.ring import RUN, TURNED, Ring, RingShape
from pallas_kernels.streaming.team import Team
from pallas_kernels.streaming.tiling import choose_tiling

ALIGN = 8  # A copy into the tensor cores' order starts on a multiple of this many rows.
# As much of the next kernel's weights as memory delivers in the gap, and the pieces asked for.
_AHEAD_BYTES, _PIECE = 4 * 2**20, 2**14


class Items(NamedTuple):
    """For a stack of matrices, the products to make. A group past the stack's end is skipped."""

    groups: Int[Array, " items"]
    starts: Int[Array, " items"]
    """The first row, in units of `ALIGN`."""


def unsupported(rows: Shaped, matrix: Matrix | Shaped) -> str | None:
    """Why this kernel cannot serve these shapes, or None if it can."""
    if not isinstance(matrix, QuantizedMatrix):
        if rows.dtype not in (jnp.bfloat16, jnp.float16):
            return f"needs bfloat16 or float16, not {rows.dtype}"
        if matrix.shape[-2] % ALIGN or matrix.shape[-1] % TILE:
            return f"needs 16-bit matrices in whole {ALIGN} × {TILE} tiles, not {matrix.shape}"
    elif rows.dtype != jnp.bfloat16:
        return f"needs bfloat16 rows for quantised weights, not {rows.dtype}"
    elif matrix.group % RUN and matrix.group not in (8, 16, 32, 64):
        return f"needs groups of 8, 16, 32, 64 or a multiple of {RUN}, not {matrix.group}"
    elif matrix.run not in (0, matrix.shape[-1]):
        return "needs one piece of a matrix that was cut for ranks, not all of them"
    return None


def multiply(
    rows: Float[Array, "rows inputs"],
    matrices: Sequence[Matrix],
    height: int,
    dtype: jnp.dtype,
    *,
    items: Items | None = None,
    gains: Float[Array, " inputs"] | None = None,
    eps: float = 0,
    offset: float = 0,
    gated: bool = False,
    residual: Float[Array, "rows outputs"] | None = None,
    ahead: Sequence[Matrix] = (),
) -> Float[Array, "products outputs"]:
    """`thin_matmul` of up to `height` rows, or with `items`, of that many rows for each.

    `gains` have the type of the rows. A `residual` has that of the result, and one matrix's width.
    """
    factors, edges = 2 if gated else 1, _tile_edges(matrices)
    tiles, count = edges[-1] // factors, 1 if items is None else len(items.groups)
    rows, residual = _padded(rows, TILE), _padded(residual, TILE)
    team, ring = choose_tiling(
        rows, matrices[0], tiles * count, height, factors, normed=gains is not None
    )
    order = plgpu.TilingTransform((8, 128 // dtype.itemsize)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    scratch: dict[str, Any] = {
        "rings": ring.scratch(rows, matrices[0], team.warpgroups, gains),
        "shared": team.scratch(factors + (gains is not None), height),
        "staged": plgpu.SMEM((height, TILE), dtype, transforms=order),
        "has_residual": None if residual is None else plgpu.Barrier(),
    }
    params = hopper.compiler_params(auto_barriers=False)
    length = len(rows) if items is None else count * height
    out = plgpu.kernel(
        functools.partial(_kernel, team=team, shape=ring, eps=eps, offset=offset),
        out_type=jax.ShapeDtypeStruct((length, tiles * TILE), dtype),
        scratch_types=scratch,
        grid=(count * tiles,),
        grid_names=("team",),
        cluster=(team.blocks,),
        cluster_names=("member",),
        num_threads=team.warpgroups,
        thread_name="warpgroup",
        compiler_params=dataclasses.replace(params, reduction_scratch_bytes=1024),
        kernel_name="streaming_matmul",
    )(
        rows,
        [_with_whole_scales(matrix) for matrix in matrices],
        items,
        gains,
        residual,
        [matrix.codes if isinstance(matrix, QuantizedMatrix) else matrix for matrix in ahead],
    )
    widths = [matrix.shape[-2] for matrix in matrices[::factors]]
    if any(width % TILE for width in widths):
        starts = [edge * TILE for edge in edges]
        return jnp.hstack([out[:, s : s + w] for s, w in zip(starts, widths, strict=False)])
    return out


def _tile_edges(matrices: Sequence[Matrix | Ref]) -> list[int]:
    return [0, *itertools.accumulate(pl.cdiv(matrix.shape[-2], TILE) for matrix in matrices)]


def _padded(x: Array | None, multiple: int) -> Any:
    if x is None or x.shape[-1] % multiple == 0:
        return x
    return jnp.pad(x, [*(x.ndim - 1) * [(0, 0)], (0, -x.shape[-1] % multiple)])


def _with_whole_scales(matrix: Matrix) -> Matrix:
    """The copy engine reads zeros past an array's end, but needs rows of whole 16 bytes."""
    if not isinstance(matrix, QuantizedMatrix):
        return matrix
    return dataclasses.replace(
        matrix,
        scales=_padded(matrix.scales, 16),
        zeros=_padded(matrix.zeros, 16),
        output_scales=_padded(matrix.output_scales, TILE),
    )


def _kernel(
    rows: Ref,
    matrices: Sequence[Ref],
    items: Ref,
    gains: Ref,
    residual: Ref,
    ahead: Sequence[Ref],
    out: Ref,
    *,
    rings: dict[str, Any],
    shared: dict[str, Any],
    staged: Ref,
    has_residual: Ref,
    team: Team,
    shape: RingShape,
    eps: float,
    offset: float,
) -> None:
    (_, depth, height, factors), tiles = shape, out.shape[1] // TILE
    item, tile = hopper.divide(lax.axis_index("team"), tiles)
    stack, start = ((), item) if items is None else ((items.groups[item],), items.starts[item])
    own_rows = pl.ds(pl.multiple_of(start * ALIGN, ALIGN), height)
    place = hopper.chunk(item, height), hopper.chunk(tile, TILE)
    team = dataclasses.replace(team, **shared)
    ring = Ring(shape, matrices[0], lax.axis_index("warpgroup"), **rings)
    # Gated matrices share all tiles. Others follow one another.
    runs = list(itertools.pairwise(_tile_edges(matrices)))
    runs = factors * runs[: len(runs) // factors]

    def fetch(step: Array, slot: Array) -> None:
        for index, (matrix, (begin, end)) in enumerate(zip(matrices, runs, strict=True)):
            own = matrix, (*stack, tile - begin), index % factors, step, slot
            is_ours = len(matrices) == factors or (begin <= tile) & (tile < end)
            pl.when(is_ours)(functools.partial(ring.fetch_weights, *own))
        ring.fetch_rows(rows, own_rows, gains, step, slot)

    def finish(totals: list[Array], scales: list[Array]) -> None:
        if gains is not None:
            norms = lax.rsqrt(totals.pop().sum(axis=0) / gains.shape[0] + eps)
            norms = plgpu.layout_cast(
                lax.broadcast_in_dim(norms, (TILE, height), [1]), hopper.MATRIX
            )
            totals = [x * norms for x in totals]
        if scales:
            totals = [x * hopper.across(s, height) for x, s in zip(totals, scales, strict=True)]
        total, *up = totals
        if up:
            total *= up[0] / (1 + jnp.exp(-total))
        total, turned = plgpu.layout_cast(total, TURNED), staged.transpose((1, 0))
        if residual is not None:
            plgpu.barrier_wait(has_residual)
            total += plgpu.load(turned, layout=TURNED).astype(jnp.float32)
        turned[...] = total.astype(out.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, out.at[place])  # What lies outside `out` is dropped.
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    @pl.when(items is None or items.groups[item] < matrices[0].shape[0])
    def _multiply() -> None:
        member, steps = team.member(), pl.cdiv(rows.shape[1], depth)
        first, end = (lax.div(n * steps, team.size) for n in (member, member + 1))
        ring.start(fetch, first, end - first)
        team.prepare()
        scales = _output_scales(matrices, runs, stack, tile)

        @pl.when(residual is not None and member == 0)
        def _() -> None:
            plgpu.copy_gmem_to_smem(residual.at[place], staged, has_residual)

        products = ring.multiply(fetch, first, end - first, offset)
        team.hand_over(member, products)
        for array in ahead:
            _prefetch(
                array, _AHEAD_BYTES // len(ahead), tile * team.size + member, tiles * team.size
            )
        pl.when(member == 0)(lambda: finish(team.totals(products), scales))


def _output_scales(
    matrices: Sequence[Ref], runs: Sequence[tuple[int, int]], stack: Sequence[Array], tile: Array
) -> list[Float[Array, " tile"]]:
    """One for each factor, or none."""
    scales: list[Array] = []
    for matrix, (begin, end) in zip(matrices, runs, strict=True):
        if isinstance(matrix, QuantizedMatrix) and matrix.output_scales is not None:
            outputs = hopper.chunk(jnp.clip(tile - begin, 0, end - begin - 1), TILE)
            source: Ref = matrix.output_scales.at[*stack, outputs]
            own = plgpu.load(source, layout=hopper.ROWS, optimized=False)
            scales.append(jnp.where(tile < begin, scales.pop(), own) if begin else own)
    return scales


def _prefetch(array: Ref, nbytes: int, warpgroup: Array, warpgroups: int) -> None:
    """Asks the L2 cache for evenly spaced pieces, so that all of their reader's blocks gain."""
    pieces = math.prod(array.shape) * array.dtype.itemsize // _PIECE
    wanted = min(pieces, nbytes // _PIECE)
    code = f"""
        .reg .b32 n; .reg .b64 at; .reg .pred is_wanted;
        mov.u32 n, %tid.x; and.b32 n, n, 127; mad.lo.u32 n, n, {warpgroups}, $1;
        setp.lt.u32 is_wanted, n, {wanted};
        mul.wide.u32 at, n, {pieces // max(wanted, 1)}; mad.lo.u64 at, at, {_PIECE}, $0;
        @is_wanted cp.async.bulk.prefetch.L2.global [at], {_PIECE};
    """
    ptx.run(code, inputs=[array], values=[warpgroup])

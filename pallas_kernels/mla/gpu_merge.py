"""The second kernel of MLA on Hopper: merges the items that the plan cut into parts."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import hopper
from pallas_kernels.hopper import TILE, Ref
from pallas_kernels.mla.plan import Plan, page_count, part_slot

_THREADS = 128
_LINE = 64  # The 16-bit numbers in a line of the L2 cache.


def merge_parts(
    out: Float[Array, "batch rows width"],
    lse: Float[Array, "batch padded_rows"],
    part_outs: Float[Array, "slots item_rows width"],
    part_lses: Float[Array, "slots padded_item_rows"],
    plan: Plan,
) -> tuple[Float[Array, "batch rows width"], Float[Array, "batch padded_rows"]]:
    """Fills in the rows of `out` and `lse` that belong to cut items, in place."""
    items, shares = len(plan.begins), len(plan.first_items)
    if shares == 1:
        return out, lse
    (_, item_rows, width), groups = part_outs.shape, items // out.shape[0]
    # The merge waits on memory, so a block loads several parts at once. Few items have many parts
    # each: they take small blocks, which fill the card and leave registers for more parts.
    if shares > 4 * items:
        block, at_once, vector = (4, 128), min(pl.cdiv(shares, items), 16), 4
    else:
        block, at_once, vector = (8, width), 3, 8
    # A warp reads along a row.
    layout = plgpu.Layout.TILED(plgpu.Tiling(((4, 32 * vector), (vector,))), (-3,), (-2,), -1)
    row_layout = layout.reduce(1)
    out_ref, lse_ref, parts_ref = map(jax.new_ref, (out, lse, part_outs))

    def across(rows: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(rows, block, [0]), layout)

    def kernel(part_lses: Ref, plan: Plan) -> None:
        # An item is cut only if it is the last to begin in some share. Try the shorter list.
        candidate, quota = lax.axis_index("candidate"), plan.quota[0]
        item = candidate if items < shares else plan.stop_items[candidate] - 1
        begin = plan.begins[item]
        first_share = lax.div(begin, quota)
        last_share = lax.div(begin + page_count(plan.key_ends[item], TILE) - 1, quota)
        request, group = hopper.divide(item, groups)
        first_row = lax.axis_index("rows") * block[0]
        first_column = lax.axis_index("columns") * block[1]
        rows, columns = pl.ds(first_row, block[0]), pl.ds(first_column, block[1])
        out_rows = pl.ds(group * item_rows + first_row, block[0])
        wanted = (first_share < last_share) & (out_rows.start < out.shape[1])

        def absorb(i: Array, state: hopper.Merge) -> hopper.Merge:
            outs, lses = [], []
            for n in range(at_once):
                share = first_share + i * at_once + n
                slot = part_slot(jnp.minimum(share, last_share), first_share)
                part = parts_ref.at[slot, rows, columns]
                outs.append(plgpu.load(part, layout=layout, optimized=False))
                part_lse = plgpu.load(part_lses.at[slot, rows], layout=row_layout, optimized=False)
                lses.append(part_lse + jnp.where(share <= last_share, 0.0, -jnp.inf))
            return state.absorb(outs, lses, across)

        @pl.when(wanted if items < shares else wanted & (first_share == candidate))
        def _() -> None:
            peak, total = (
                plgpu.layout_cast(jnp.full(block[0], x, jnp.float32), row_layout)
                for x in (hopper.LOWEST, 0.0)
            )
            steps = lax.div(last_share - first_share, at_once) + 1
            merged = lax.fori_loop(0, steps, absorb, hopper.Merge(peak, total, across(total)))
            merged_out, merged_lse = merged.finish(across)
            out_ref[request, out_rows, columns] = merged_out.astype(out.dtype)

            @pl.when(first_column == 0)
            def _() -> None:
                hopper.store_unoptimized(lse_ref.at[request, out_rows], merged_lse)

            corner = first_row, first_column
            _discard_parts(parts_ref, first_share, last_share, corner, block)

    plgpu.kernel(
        kernel,
        grid=(min(items, shares), item_rows // block[0], width // block[1]),
        grid_names=("candidate", "rows", "columns"),
        compiler_params=hopper.compiler_params(auto_barriers=False),
        kernel_name="paged_mla_merge",
    )(part_lses, plan)
    return jax.freeze(out_ref), jax.freeze(lse_ref)


def _discard_parts(
    parts: Ref,
    first_share: Array,
    last_share: Array,
    corner: tuple[Array, Array],
    block: tuple[int, int],
) -> None:
    """Drops a merged block of each part from the L2 cache, which would else write it to memory."""
    _, rows, width = parts.shape
    lines_a_row = block[1] // _LINE
    lines_a_part = block[0] * lines_a_row
    lines = (last_share - first_share + 1) * lines_a_part
    one_a_thread = plgpu.Layout.WG_STRIDED((_THREADS,), vec_size=1)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), one_a_thread))
    def discard(_: object, parts: Ref, offsets: mgpu.FragmentedArray) -> None:
        @offsets.foreach
        def _each(offset: Ref, _: object) -> None:
            start, element = mgpu.utils.memref_ptr(parts), parts.type.element_type
            address = mgpu.utils.getelementptr(start, [offset], element)
            mgpu.utils.inline_ptx("discard.global.L2 [$0], 128;", address, has_side_effects=True)

    hopper.sync_warps()  # All have read their rows.

    @pl.loop(0, lax.div(lines + _THREADS - 1, _THREADS))
    def _batch(i: Array) -> None:
        thread = plgpu.broadcasted_iota(jnp.int32, (_THREADS,), 0, layout=one_a_thread)
        part, line = hopper.divide(jnp.minimum(thread + i * _THREADS, lines - 1), lines_a_part)
        row, column = hopper.divide(line, lines_a_row)
        row += part_slot(part + first_share, first_share) * rows + corner[0]
        discard(parts, row * width + column * _LINE + corner[1])

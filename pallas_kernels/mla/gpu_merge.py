"""The second kernel of MLA on Hopper: merges the items that the plan cut into parts."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import hopper
from pallas_kernels.hopper import TILE, Ref
from pallas_kernels.mla.plan import Plan, page_count, part_slot

# The merge waits on memory, so a block loads this many rows of parts before it uses any.
_LOADS_IN_FLIGHT = 22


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
    item_rows, groups = part_outs.shape[1], items // out.shape[0]
    # Few items have many parts each, and many items have few.
    chunk = min(max(shares // items, 2), _LOADS_IN_FLIGHT)
    block_rows = max(n for n in (1, 2, 4, 8) if n * chunk <= _LOADS_IN_FLIGHT)
    out_ref, lse_ref = jax.new_ref(out), jax.new_ref(lse)

    def kernel(part_outs: Ref, part_lses: Ref, plan: Plan) -> None:
        # An item is cut only if it is the last to begin in some share. Try the shorter list.
        index, quota = lax.axis_index("candidate"), plan.quota[0]
        item = index if items < shares else plan.stop_items[index] - 1
        begin = plan.begins[item]
        first_share = lax.div(begin, quota)
        last_share = lax.div(begin + page_count(plan.key_ends[item], TILE) - 1, quota)
        cut = first_share < last_share
        first_row = lax.axis_index("block") * block_rows
        request, group = hopper.divide(item, groups)

        def absorb(i: Array, states: list[tuple[Array, ...]]) -> list[tuple[Array, ...]]:
            wanted = [first_share + i * chunk + n for n in range(chunk)]
            slots = [part_slot(lax.min(share, last_share), quota, begin) for share in wanted]
            rows = [first_row + n for n in range(block_rows)]
            outs = [[hopper.load_row(part_outs.at[slot, row]) for slot in slots] for row in rows]
            lses = [
                [
                    jnp.where(share <= last_share, part_lses[slot, row], -jnp.inf)
                    for share, slot in zip(wanted, slots, strict=True)
                ]
                for row in rows
            ]
            return list(map(hopper.absorb_parts, states, outs, lses))

        def store(row: Array, peak: Array, total: Array, acc: Array) -> None:
            out_ref[request, row] = (acc * hopper.reciprocal(total)).astype(out.dtype)
            lse_ref[request, row] = peak + jnp.log(total)

        @pl.when(cut if items < shares else cut & (first_share == index))
        def _() -> None:
            width = out.shape[2]
            zeros = plgpu.layout_cast(
                jnp.zeros(width), plgpu.Layout.WG_STRIDED((width,), vec_size=4)
            )
            empty = [(jnp.float32(hopper.LOWEST), jnp.float32(0), zeros)] * block_rows
            states = lax.fori_loop(0, lax.div(last_share - first_share, chunk) + 1, absorb, empty)
            for n, state in enumerate(states):
                row = group * item_rows + first_row + n
                pl.when(row < out.shape[1])(functools.partial(store, row, *state))

    plgpu.kernel(
        kernel,
        grid=(min(items, shares), item_rows // block_rows),
        grid_names=("candidate", "block"),
        compiler_params=hopper.compiler_params(auto_barriers=False),
        kernel_name="paged_mla_merge",
    )(part_outs, part_lses, plan)
    return jax.freeze(out_ref), jax.freeze(lse_ref)

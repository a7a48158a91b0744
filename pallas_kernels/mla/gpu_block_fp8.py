"""`gpu_block.py` for an FP8 cache, which the tensor cores cannot multiply by 16-bit queries.

Each accumulator fetches its half of a page, and widens it into the stage that it has just finished
with, while the scorer is busy with the page before:

    scorer         score 0   softmax 0                  score 1   softmax 1
    accumulators   widen 1               accumulate 0   widen 2               accumulate 1

Pages take two stages in turn. A segment's queries pass through the second before its page 1 does.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper
from pallas_kernels.hopper import TILE, Ref
from pallas_kernels.mla.gpu_block import HALF, LATENT, ROTARY, Segment, row_factors

# The scorer holds fewer query columns than for a 16-bit cache, to leave registers for widening.
SCORER_REGISTERS, ACCUMULATOR_REGISTERS = 168, 168
_IN_REGISTERS = 320


class Shared(NamedTuple):
    """A block's shared memory: buffers, then barriers."""

    narrow_latents: Ref  # For each accumulator, half of a page's columns.
    narrow_rotary: Ref  # For each accumulator, half of a page's rows.
    latents: Ref  # Each stage in two halves.
    rotary: Ref
    q_tail: Ref
    weights: Ref
    factors: Ref  # For each row, the softmax's decay; then the reciprocal of its total.
    q_loaded: Ref
    loaded: Ref  # An accumulator's narrow buffers are full.
    widened: Ref  # A stage is full.
    scored: Ref  # `weights` is ready; at first, the queries have left the second stage.
    accumulated: Ref  # `weights` is free.


def allocate(dtype: jnp.dtype) -> Shared:
    """221 KiB of the 227 that a block may have."""
    return Shared(
        narrow_latents=hopper.narrow((2, TILE, HALF)),
        narrow_rotary=hopper.narrow((2, TILE // 2, ROTARY)),
        latents=hopper.operand((2, 2, TILE, HALF), dtype),
        rotary=hopper.operand((2, TILE, ROTARY), dtype),
        q_tail=hopper.operand((TILE, LATENT + ROTARY - _IN_REGISTERS), dtype),
        weights=hopper.operand((TILE, TILE), dtype),
        factors=plgpu.SMEM((2, TILE), jnp.float32),
        q_loaded=plgpu.Barrier(num_arrivals=3),
        loaded=plgpu.Barrier(num_arrivals=2, num_barriers=2),
        widened=plgpu.Barrier(num_arrivals=2, num_barriers=2),
        scored=plgpu.Barrier(),
        accumulated=plgpu.Barrier(num_arrivals=2),
    )


def score(
    shared: Shared,
    work: Segment,
    q: Ref,
    limits: Int[Array, " tile"],
    lowest_limit: Array,
    scale: float,
) -> Float[Array, " tile"]:
    """The scorer's side of a segment. Returns the lse."""
    cut = _IN_REGISTERS - HALF
    plgpu.barrier_wait(shared.accumulated)  # The last segment's output has left.
    for half in range(2):
        source = q.at[:, hopper.chunk(half, HALF)]
        plgpu.copy_gmem_to_smem(source, shared.latents.at[1, half], shared.q_loaded)
    plgpu.copy_gmem_to_smem(q.at[:, _IN_REGISTERS:], shared.q_tail, shared.q_loaded)
    plgpu.barrier_wait(shared.q_loaded)
    q_low, q_high = shared.latents[1, 0], shared.latents[1, 1, :, :cut]

    def hand_over() -> None:
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.scored)

    def absorb(i: Array, softmax: hopper.Softmax) -> hopper.Softmax:
        stage, position = lax.rem(i, 2), (work.first_page + i) * TILE
        low, high = (shared.latents.at[stage, half] for half in range(2))

        def multiply(acc: Ref) -> None:
            for a, b in (
                (q_low, low),
                (q_high, high.at[:, :cut]),
                (shared.q_tail.at[:, :-ROTARY], high.at[:, cut:]),
                (shared.q_tail.at[:, -ROTARY:], shared.rotary.at[stage]),
            ):
                plgpu.wgmma(acc, a, b.transpose((1, 0)))

        hand_over()
        plgpu.barrier_wait(shared.widened.at[stage])
        plgpu.barrier_wait(shared.accumulated)
        scores = pl.run_state(multiply)(plgpu.ACC.init(hopper.zero_tile(TILE)))
        scores = hopper.mask_last_pages(scores, position, limits, lowest_limit)
        weights, decay, softmax = softmax.absorb(scores, scale)
        shared.weights[...] = weights.astype(q.dtype)
        shared.factors[0] = decay
        return softmax

    softmax = lax.fori_loop(0, work.pages, absorb, hopper.Softmax.empty())
    shared.factors[1], lse = softmax.finish()
    hand_over()
    return lse


def accumulate(shared: Shared, work: Segment, half: Array) -> Ref:
    """An accumulator's side of a segment. Returns its half of the output, in shared memory.

    The caller arrives on `accumulated` when it has copied that out.
    """
    columns, rows = hopper.chunk(half, HALF), hopper.chunk(half, TILE // 2)
    buffers = shared.narrow_latents.at[half], shared.narrow_rotary.at[half]

    def fetch(i: Array | int, page: Ref) -> None:
        @pl.when(i < work.pages)
        def _() -> None:
            pieces = page.at[:, columns], page.at[rows, LATENT:]
            for piece, buffer in zip(pieces, buffers, strict=True):
                plgpu.copy_gmem_to_smem(piece, buffer, shared.loaded.at[half])

    def widen(i: Array | int) -> None:
        stage, written = lax.rem(i, 2), work.key_end - (work.first_page + i) * TILE
        latents, successor = shared.latents.at[stage, half], work.page(i + 1)
        plgpu.barrier_wait(shared.loaded.at[half])
        hopper.widen_into(latents, buffers[0])
        hopper.widen_into(shared.rotary.at[stage, rows], buffers[1])

        @pl.when(written < TILE)
        def _() -> None:
            hopper.sync_warps()
            hopper.clear_slots(latents, 0, written)

        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.widened.at[stage])
        fetch(i + 1, successor)

    def absorb(i: Array, acc: Array) -> Array:
        @pl.when(i + 1 < work.pages)
        def _() -> None:
            hopper.sync_warps()  # None is still reading the values that this replaces.
            widen(i + 1)

        plgpu.barrier_wait(shared.scored)
        values = shared.latents.at[lax.rem(i, 2), half]
        acc = hopper.matmul_add(acc * row_factors(shared.factors, 0), shared.weights, values)
        plgpu.barrier_arrive(shared.accumulated, predicate=i + 1 < work.pages)
        return acc

    fetch(0, work.page(0))
    hopper.sync_warps()  # The last segment's output has left.
    widen(0)
    plgpu.barrier_wait(shared.scored)
    plgpu.barrier_arrive(shared.accumulated)
    acc = lax.fori_loop(0, work.pages, absorb, hopper.zero_tile(HALF))
    staged = shared.latents.at[0, half]
    hopper.sync_warps()
    staged[...] = (acc * row_factors(shared.factors, 1)).astype(staged.dtype)
    plgpu.commit_smem()
    return staged

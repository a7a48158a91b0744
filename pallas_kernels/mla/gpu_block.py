"""One block of the Hopper MLA kernel: three warpgroups that work through a segment together.

The *scorer* multiplies a tile of 64 query rows by each page and runs the online softmax. Two
*accumulators* each multiply its weights by half of the value columns, and fetch the next pages.
The scorer hands over a page's weights only when it has nearly scored the next one, so that the
tensor cores have work while it is busy with the softmax:

    scorer         score 0   softmax 0   score 1   softmax 1      score 2   softmax 2
    accumulators                                   accumulate 0             accumulate 1

That keeps two pages in use, and a third must be on its way. They fit in shared memory because most
columns of the queries stay in the scorer's registers. The pages' latent columns go round a ring,
one *turn* each. A segment's queries take a turn too, and its output leaves from its last page's.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper
from pallas_kernels.hopper import TILE, Ref

LATENT, ROTARY = 512, 64
HALF = LATENT // 2
_STAGES = 3
SCORER_REGISTERS, ACCUMULATOR_REGISTERS = 184, 160
# As many query columns as the scorer can hold beside a page's scores.
_IN_REGISTERS = 448


class Shared(NamedTuple):
    """A block's shared memory: buffers, then barriers."""

    latents: Ref  # The ring, each stage in two halves.
    rotary: Ref
    q_tail: Ref
    weights: Ref
    factors: Ref  # For each row, the softmax's decay; then the reciprocal of its total.
    loaded: Ref  # A stage's two halves have arrived, and with them `rotary` or `q_tail`.
    scored: Ref  # `weights` is ready, and `rotary` is free.
    accumulated: Ref  # `weights` is free.


def allocate(dtype: jnp.dtype) -> Shared:
    """225 KiB of the 227 that a block may have."""
    return Shared(
        latents=hopper.operand((_STAGES, 2, TILE, HALF), dtype),
        rotary=hopper.operand((TILE, ROTARY), dtype),
        q_tail=hopper.operand((TILE, LATENT + ROTARY - _IN_REGISTERS), dtype),
        weights=hopper.operand((TILE, TILE), dtype),
        factors=plgpu.SMEM((2, TILE), jnp.float32),
        loaded=plgpu.Barrier(num_arrivals=3, num_barriers=_STAGES),
        scored=plgpu.Barrier(),
        accumulated=plgpu.Barrier(num_arrivals=2),
    )


class Segment(NamedTuple):
    """A run of one request's pages. Its queries take `turn`, and page `i` takes `turn + 1 + i`."""

    pool: Ref
    table: Ref
    request: Array
    first_page: Array
    pages: Array
    key_end: Array
    turn: Array

    def page(self, i: Array | int) -> Ref:
        index = self.first_page + i
        return self.pool.at[hopper.page_id(self.table, self.request, index, self.pool.shape[0])]

    def stage(self, i: Array | int) -> Array:
        return lax.rem(self.turn + 1 + i, _STAGES)


def _fetch_half(shared: Shared, source: Ref, stage: Array, half: Array | int) -> None:
    columns = hopper.chunk(half, HALF)
    target = shared.latents.at[stage, half]
    plgpu.copy_gmem_to_smem(source.at[:, columns], target, shared.loaded.at[stage])


def _fetch_rotary(shared: Shared, page: Ref, stage: Array) -> None:
    plgpu.copy_gmem_to_smem(page.at[:, LATENT:], shared.rotary, shared.loaded.at[stage])


def _start(shared: Shared, work: Segment, q: Ref) -> tuple[Array, Array]:
    """Fills the ring, and returns the columns of `q` that stay in registers."""
    pages = [work.page(i) for i in range(_STAGES)]

    def fetch_page(i: int) -> None:
        @pl.when(i < work.pages)
        def _() -> None:
            for half in range(2):
                _fetch_half(shared, pages[i], work.stage(i), half)
            plgpu.async_prefetch(pages[i].at[:, LATENT:])

    stage = work.stage(-1)
    for half in range(2):
        _fetch_half(shared, q, stage, half)
    plgpu.copy_gmem_to_smem(q.at[:, _IN_REGISTERS:], shared.q_tail, shared.loaded.at[stage])
    fetch_page(0)
    _fetch_rotary(shared, pages[0], work.stage(0))
    plgpu.barrier_wait(shared.accumulated)  # The last segment's output has left the ring.
    fetch_page(1)
    plgpu.barrier_wait(shared.loaded.at[stage])
    q_low, q_high = shared.latents[stage, 0], shared.latents[stage, 1, :, : _IN_REGISTERS - HALF]
    plgpu.commit_smem()
    fetch_page(2)
    return q_low, q_high


def score(
    shared: Shared,
    work: Segment,
    q: Ref,
    limits: Int[Array, " tile"],
    lowest_limit: Array,
    scale: float,
) -> Float[Array, " tile"]:
    """The scorer's side of a segment. Returns the lse."""
    q_low, q_high = _start(shared, work, q)

    def absorb(i: Array, softmax: hopper.Softmax) -> hopper.Softmax:
        stage = work.stage(i)
        low, high = (shared.latents.at[stage, half] for half in range(2))
        position = (work.first_page + i) * TILE
        cut = _IN_REGISTERS - HALF

        def multiply(acc: Ref) -> None:
            plgpu.wgmma(acc, shared.q_tail.at[:, -ROTARY:], shared.rotary.transpose((1, 0)))
            plgpu.wgmma(acc, shared.q_tail.at[:, :-ROTARY], high.at[:, cut:].transpose((1, 0)))
            plgpu.wgmma(acc, q_high, high.at[:, :cut].transpose((1, 0)))
            plgpu.wgmma_wait(2)  # The rotary product is done.
            hopper.fence("proxy.async.shared::cta")  # `commit_smem`, without its wait.
            plgpu.barrier_arrive(shared.scored)
            plgpu.wgmma(acc, q_low, low.transpose((1, 0)))

        plgpu.barrier_wait(shared.loaded.at[stage])
        scores = pl.run_state(multiply)(plgpu.ACC.init(hopper.zero_tile(TILE)))
        scores = hopper.mask_last_pages(scores, position, limits, lowest_limit)
        weights, decay, softmax = softmax.absorb(scores, scale)
        weights = weights.astype(q.dtype)
        plgpu.barrier_wait(shared.accumulated)
        shared.weights[...] = weights
        shared.factors[0] = decay
        return softmax

    softmax = lax.fori_loop(0, work.pages, absorb, hopper.Softmax.empty())
    reciprocal, lse = softmax.finish()
    shared.factors[1] = reciprocal
    last = work.pages - 1
    written = work.key_end - (work.first_page + last) * TILE

    @pl.when(written < TILE)
    def _() -> None:
        for half in range(2):
            hopper.clear_slots(shared.latents.at[work.stage(last), half], 0, written)

    plgpu.commit_smem()
    plgpu.barrier_arrive(shared.scored)
    return lse


def row_factors(factors: Ref, which: int) -> Float[Array, "tile half"]:
    """What the scorer has left for each row, spread over an accumulator's columns."""
    return hopper.across(plgpu.load(factors.at[which], layout=hopper.ROWS, optimized=False), HALF)


def accumulate(shared: Shared, work: Segment, half: Array) -> Ref:
    """An accumulator's side of a segment. Returns its half of the output, in shared memory.

    The caller arrives on `accumulated` when it has copied that out.
    """

    def await_scorer(i: Array | int) -> None:
        """Page `i - 1` has its weights, and page `i` no longer needs the rotary buffer."""
        page = work.page(i + 1)
        plgpu.barrier_wait(shared.scored)
        wanted = (half == 0) & (i + 1 < work.pages)
        pl.when(wanted)(lambda: _fetch_rotary(shared, page, work.stage(i + 1)))

    def absorb(i: Array, acc: Array) -> Array:
        stage, successor = work.stage(i), work.page(i + _STAGES)
        await_scorer(i + 1)
        acc *= row_factors(shared.factors, 0)
        acc = hopper.matmul_add(acc, shared.weights, shared.latents.at[stage, half])
        plgpu.barrier_arrive(shared.accumulated, predicate=i + 1 < work.pages)

        @pl.when(i + _STAGES < work.pages)
        def _() -> None:
            hopper.sync_warps()
            _fetch_half(shared, successor, stage, half)
            # The rotary columns have nowhere to go yet, so bring them as far as the L2 cache.
            plgpu.async_prefetch(successor.at[:, LATENT:], predicate=half == 1)

        return acc

    await_scorer(0)
    plgpu.barrier_arrive(shared.accumulated)
    acc = lax.fori_loop(0, work.pages, absorb, hopper.zero_tile(HALF))
    staged = shared.latents.at[work.stage(work.pages - 1), half]
    hopper.sync_warps()  # None is still reading the values that the output replaces.
    staged[...] = (acc * row_factors(shared.factors, 1)).astype(staged.dtype)
    plgpu.commit_smem()
    return staged

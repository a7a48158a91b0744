"""How a product is divided, from its static shapes."""

import itertools

from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels import hopper
from pallas_kernels.hopper import TILE
from pallas_kernels.quantized import Matrix, QuantizedMatrix
from pallas_kernels.streaming.ring import RUN, RingShape
from pallas_kernels.streaming.team import Team

_SHARED_BYTES, _BLOCK_BYTES = 228 * 1024, 3 * 1024  # Of a multiprocessor, and besides the buffers.
_MOST_STAGES = 6


def choose_tiling(
    rows: Array, matrix: Matrix, tiles: int, height: int, factors: int, *, normed: bool
) -> tuple[Team, RingShape]:
    """A tile's team, and as long a ring as leaves all blocks resident at once.

    Otherwise the last few would have the memory bus to themselves.
    """
    inputs = rows.shape[1]
    if isinstance(matrix, QuantizedMatrix):
        teams, most = _widening_teams(tiles, inputs, height), 4
        rings = [(2 * RUN, 3), (RUN, 2)]
        if matrix.group > RUN and matrix.group % (2 * RUN):
            rings = [(RUN, 2)]  # A stage must lie within one group, or begin with one.
    else:
        # Few rows' experts come in several waves anyway, and gain more from longer runs.
        most = 2 if len(matrix.shape) > 2 and height <= 16 else 3
        teams = _reading_teams(tiles, inputs, height)
        rings = [(256, 3), (128, 3), (64, 3)]  # Long runs of a matrix's rows read fastest.

    def fitting(team: Team, neighbours: int, depth: int, least: int) -> RingShape | None:
        sums = (1 + (team.size - 1) * (factors + normed)) * TILE * height * 4
        room = (_SHARED_BYTES // neighbours - _BLOCK_BYTES - sums) // team.warpgroups
        stage = RingShape(1, depth, height, factors).nbytes(rows, matrix) + normed * 2 * depth
        needed = pl.cdiv(inputs, depth * team.size)
        stages = min(room // stage, needed, _MOST_STAGES)
        return RingShape(stages, depth, height, factors) if stages >= min(least, needed) else None

    crowds = [(team, min(_crowd(tiles, team.blocks), most)) for team in teams]
    crowds += [(Team(1, 1), neighbours) for neighbours in range(most - 1, 0, -1)]
    return next(
        (team, ring)
        for (team, neighbours), shape in itertools.product(crowds, rings)
        if (ring := fitting(team, neighbours, *shape))
    )


def _crowd(tiles: int, blocks: int) -> int:
    """The blocks on the busiest multiprocessor. Clusters of four leave a tenth of those out."""
    cores = hopper.multiprocessors()
    return pl.cdiv(tiles * blocks, cores if blocks <= 2 else cores - cores // 11)


def _reading_teams(tiles: int, inputs: int, height: int) -> list[Team]:
    """For 16-bit weights, best first.

    A cluster costs about a microsecond, and a quarter of the multiprocessors can nearly fill the
    bus, unless they are the pairs of neighbours that clusters get, or have many rows to read too.
    """
    cores, most = hopper.multiprocessors(), 1
    if tiles <= cores // 5 and inputs > 1024:
        most = min(inputs // 512, 4 if height <= 16 else 2)
    elif tiles <= cores // 2 and inputs >= 4096 and (tiles > cores // 4 or height > 16):
        most = 2
    return [Team(blocks, 1) for blocks in (4, 2, 1) if blocks <= most]


def _widening_teams(tiles: int, inputs: int, height: int) -> list[Team]:
    """For quantised weights, best first.

    Widening takes most of a multiprocessor's time, so all should have equal shares, and about four
    warpgroups that hide each other's latencies.
    """
    clusters = [blocks for blocks in (1, 2, 4) if blocks <= max(inputs // 512, 1)]
    blocks = min(clusters, key=lambda n: _crowd(tiles, n) / n * (1 + n / 20))
    crowd, share = _crowd(tiles, blocks), inputs // blocks
    if crowd == 1 and blocks <= 2 and height <= 16 and share >= 4096:
        most = 4
    else:
        most = 2 if crowd <= (3 if height <= 16 else 1) and share >= 512 else 1
    return [*(Team(blocks, n) for n in (4, 2, 1) if n <= most), Team(1, 1)]

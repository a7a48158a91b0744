"""The scheduler's plans as the arrays that the programs take.

Each is a copy, since the scheduler goes on changing its tables while a call is in flight.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from specdec.engine.packed import Packed
from specdec.engine.programs import Extras, Newcomers, Tables
from specdec.engine.scheduler import Piece, Seat
from specdec.engine.sizes import DRAFTER, Sizes
from specdec.memory.declared import Remembering
from specdec.memory.kind import FOREVER
from specdec.memory.paged import NOWHERE
from specdec.policy.settings import Settings
from specdec.round.prefill import Chunk


class Arguments:
    def __init__(
        self, sizes: Sizes, blank: Settings, policy_state: Any, models: Sequence[Remembering]
    ):
        """`blank` pads the requests' settings, and `policy_state` is a new request's."""
        self._sizes, self._blank, self.policy_state = sizes, blank, policy_state
        self._pools = tuple(
            tuple(
                (r, sizes.pool_of(index, r)) for r in sorted({m.retention for m in model.memories})
            )
            for index, model in enumerate(models)
        )

    def prefill(
        self, pieces: Sequence[Piece], tables: np.ndarray, width: int, extras: Extras
    ) -> Packed:
        sizes = self._sizes
        columns: list[Any] = [np.zeros(width * sizes.shards, kind) for kind in "iii??"]
        columns[0][:] = NOWHERE
        rows = self.rows([piece.seat for piece in pieces], width)
        for row, piece in zip(rows, pieces, strict=True):
            values = piece.seat.slot, piece.start, piece.size, piece.ends, piece.samples
            for column, value in zip(columns, values, strict=True):
                column[row] = value
        if extras:
            columns.append(scored := np.full((width * sizes.shards, sizes.piece), -1, np.int32))
            for row, piece in zip(rows, pieces, strict=True):
                first, ids = piece.scored
                scored[row, first : first + len(ids)] = ids
        new = [piece.seat for piece in pieces if piece.start == piece.seat.reused]
        newcomers = self.newcomers(new, min(width, sizes.slots) * sizes.shards)
        return self._packed(tables, newcomers, Chunk(*columns))

    def decode(self, seats: Sequence[Seat], tables: np.ndarray) -> Packed:
        return self._packed(
            tables, self.slots(seats, self._sizes.slots).reshape(-1, self._sizes.slots)
        )

    def adopt(self, seat: Seat, tables: np.ndarray) -> Packed:
        # Reused pages are shared, and so are not written. A blind drafter's pool reused none.
        starts = [seat.reused, 0 if self._sizes.blind else seat.reused]
        spans = np.array([[start, seat.request.prompt_length] for start in starts], np.int32)
        return self._packed(tables, self.newcomers([seat], 1), self.slots([seat], 1), spans)

    def export(self, seats: Sequence[Seat], tables: np.ndarray) -> Packed:
        return self._packed(tables, self.slots(seats, 1))

    def reused_draft_pages(self, seat: Seat) -> np.ndarray:
        sizes = self._sizes
        pages = np.full(sizes.table_width, NOWHERE, np.int32)
        lease = seat.leases[sizes.pool_of(DRAFTER, FOREVER)]
        skipped = list(lease.pages.values())[: seat.reused // sizes.page_tokens]
        pages[: len(skipped)] = np.add(skipped, seat.shard * sizes.pages)
        return pages

    def newcomers(self, seats: Sequence[Seat], rows: int) -> Newcomers:
        slots, settings = np.full(rows, NOWHERE, np.int32), [self._blank] * rows
        tokens = np.zeros((rows, self._sizes.max_length), np.int32)
        states = [self.policy_state] * rows
        for row, seat in enumerate(seats):
            states[row] = seat.request.policy_state
            slots[row], settings[row] = seat.slot, seat.request.settings
            tokens[row, : len(seat.request.tokens)] = seat.request.tokens
        stacked = jax.tree.map(lambda *column: np.array(column), *states)
        return Newcomers(slots, tokens, Settings.stack(settings), stacked)

    def slots(self, seats: Sequence[Seat], width: int) -> np.ndarray:
        """Each shard's in order, padded to `width`."""
        slots = np.full(width * self._sizes.shards, NOWHERE, np.int32)
        slots[self.rows(seats, width)] = [seat.slot for seat in seats]
        return slots

    def rows(self, seats: Sequence[Seat], width: int) -> list[int]:
        """A row for each, within its shard's block of `width`."""
        blocks = [iter(range(s * width, (s + 1) * width)) for s in range(self._sizes.shards)]
        return [next(blocks[seat.shard]) for seat in seats]

    def _packed(self, tables: np.ndarray, *rest: Any) -> Packed:
        return Packed.of(Tables(tables, self._pools), *rest)

"""A stand-in for the device, so that the scheduler can be given thousands of requests.

Its "entry" for a position is a hash of the text up to there. Every pass checks all that its pools'
retentions let it read, and so fails on a page that is missing, stale or another request's.
"""

from types import SimpleNamespace

import numpy as np

from specdec import Info, Status
from specdec.engine.runner import Call

VOCAB = 5


def hashes(tokens):
    found = [1]
    for token in tokens:
        found.append((found[-1] * 1_000_003 + token + 1) % 2_147_483_647)
    return found[1:]


def answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(hashes(tokens)[-1] % VOCAB)
    return tokens[len(prompt) :]


class NumpyRunner:
    identity = first_identity = "hashes"
    version = 0

    def __init__(self, real):
        self.sizes, self.options, self.slots = real.sizes, real.options, {}
        self.tuner = real.tuner
        pages = [
            (self.sizes.shards, pool.pages, self.sizes.page_tokens) for pool in self.sizes.pools
        ]
        self.pages = [np.zeros(shape, np.int64) for shape in pages]

    def admit(self, seat, tables):
        request = seat.request
        self.slots[seat.slot] = SimpleNamespace(tokens=list(request.tokens), live=False)
        if request.handoff:
            for index, pool in enumerate(self.sizes.pools):
                reads = pool.retention.reads or request.length
                first = max(request.length - reads, seat.reused)
                self._write(seat, tables, index, range(first, request.length), request.length)
            self.slots[seat.slot].live, request.handoff = True, None

    def prefill(self, pieces, tables, demand):
        rows, started = [], set()
        for piece in pieces:
            seat, own, end = piece.seat, self.slots[piece.seat.slot], piece.start + piece.size
            last = max(other.start + other.size for other in pieces if other.seat is seat)
            self._pass(seat, tables, piece.start, end, last, chained=seat in started)
            started.add(seat)
            own.live = piece.ends
            if piece.samples:
                rows.append((seat, [self._emit(seat, 1)]))
        return self._call(rows, 0)

    def decode(self, seats, tables, demand):
        rows, room = [], [self.sizes.rows] * self.sizes.shards
        for seat in seats:
            own = self.slots[seat.slot]
            if own.live and room[seat.shard]:
                room[seat.shard] -= 1
                rows.append((seat, [self._round(seat, tables) for _ in range(self.sizes.rounds)]))
        return self._call(rows, self.sizes.rounds, seats)

    def export(self, seat, tables):
        self._pass(seat, tables, seat.request.length, seat.request.length, None)
        return {}, {}

    def _round(self, seat, tables):
        own = self.slots[seat.slot]
        if not own.live:
            return []
        start = len(own.tokens) - 1
        for table in tables:  # The drafts are written too, whatever becomes of them.
            assert (
                table[seat.slot, (start + self.sizes.draft_tokens) // self.sizes.page_tokens] >= 0
            )
        added = self._emit(seat, 1 + hashes(own.tokens)[-1] // 7 % (self.sizes.draft_tokens + 1))
        self._pass(seat, tables, start, start + len(added), start + len(added))
        return added

    def _emit(self, seat, count):
        own = self.slots[seat.slot]
        added = answer(own.tokens, min(count, seat.request.max_length - len(own.tokens)))
        own.tokens += added
        own.live = len(own.tokens) < seat.request.max_length
        return added

    def _pass(self, seat, tables, start, end, last, chained=False):
        expected, size = hashes(self.slots[seat.slot].tokens), self.sizes.page_tokens
        for index, pool in enumerate(self.sizes.pools):
            is_state = pool.retention.writes
            seen = np.arange(max(start - (pool.retention.reads or start), 0), start)
            if len(seen) and not (is_state and chained):
                pages = tables[index, seat.slot, seen // size]
                assert (pages >= 0).all()
                found = self.pages[index][seat.shard, pages, 0 if is_state else seen % size]
                assert found.tolist() == expected[seen[0] : start]
            self._write(seat, tables, index, range(start, end), last)

    def _write(self, seat, tables, index, positions, last):
        """A state needs a page only where the pass ends."""
        entries, size = hashes(self.slots[seat.slot].tokens), self.sizes.page_tokens
        is_state = self.sizes.pools[index].retention.writes
        for position in positions:
            page = tables[index, seat.slot, position // size]
            assert page >= 0 or (is_state and position + 1 < last)
            if page >= 0:
                place = 0 if is_state else position % size
                self.pages[index][seat.shard, page, place] = entries[position]

    def _call(self, rows, rounds, seats=None):
        shape = max(rounds, 1), len(rows), self.sizes.draft_tokens + 1
        tokens, added = np.zeros(shape, np.int32), np.zeros(shape[:2], np.int32)
        for row, (_, each) in enumerate(rows):
            for index, new in enumerate(each):
                tokens[index, row, : len(new)], added[index, row] = new, len(new)
        live = [self.slots[seat.slot].live for seat, _ in rows]
        status = np.broadcast_to(np.where(live, Status.RUNNING, Status.LENGTH), added.shape)
        info = Info(tokens, 0.0 * tokens, added, added - 1, tokens[..., 1:], status, None)
        reply = np.array([seat.slot for seat, _ in rows], int), info, None
        return Call(
            seats or [seat for seat, _ in rows], rounds, SimpleNamespace(read=lambda: reply)
        )

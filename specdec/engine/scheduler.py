"""Which requests are on the device, and in which slots and pages. No device work happens here."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from specdec.engine.events import Event
from specdec.engine.pages import Lease, PagePool, extend_keys
from specdec.engine.request import Request
from specdec.engine.sizes import Sizes


@dataclass(eq=False)
class Seat:
    """One stay of a request on the device. A result for a seat that has been left is dropped.

    Attributes:
        leases: Its pages in each pool.
        reused: Tokens that came from the prefix cache.
        filled: Tokens whose prefill has been planned.
        published: Pages already offered to the prefix cache.
        rounds: Those that its unread calls count for, which it may have to sit out.
    """

    request: Request
    shard: int
    slot: int
    leases: list[Lease]
    reused: int
    filled: int
    published: int
    prefilled: bool = False
    rounds: int = 0


class Piece(NamedTuple):
    seat: Seat
    start: int
    size: int
    ends: bool

    @property
    def samples(self) -> bool:
        """A request that resumes has its next token already."""
        return self.ends and not self.seat.request.output

    @property
    def scored(self) -> tuple[int, Sequence[int]]:
        """The tokens whose log-probabilities are wanted of its rows, after the first such row."""
        start, ids = self.seat.request.unscored
        first = max(start - self.start, 0)
        return first, ids[max(self.start - start, 0) : max(self.start + self.size - start, 0)]


class Scheduler:
    """First come, first served. When pages run out, the youngest request goes back to waiting.

    Only the pools that keep every token can run out: `Sizes` gives the others all that they need.
    """

    def __init__(self, sizes: Sizes):
        self.sizes, shards = sizes, range(sizes.shards)
        self.pools = [[PagePool(size) for size in sizes.pools] for _ in shards]
        shape = len(sizes.pools), sizes.shards * sizes.slots, sizes.table_width
        self.tables = np.full(shape, -1, np.int32)
        self._free = [list(range(s * sizes.slots, (s + 1) * sizes.slots))[::-1] for s in shards]
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.seats: dict[Request, Seat] = {}  # oldest first

    def __len__(self) -> int:
        return len(self.waiting) + len(self.seats)

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)
        if seat := self.seats.pop(request, None):
            for lease in seat.leases:
                lease.drop_below(self.sizes.table_width)
            self._free[seat.shard].append(seat.slot)

    def preempt(self, request: Request) -> Event[Request]:
        self.remove(request)
        self.add(request)
        self.waiting.move_to_end(request, last=False)
        return Event("preempted", request)

    def forget_prefixes(self) -> None:
        for pools in self.pools:
            for pool in pools:
                pool.forget()

    def plan_chunk(self) -> tuple[list[Seat], list[Piece]]:
        """Fills a prefill chunk, admitting requests as it needs them. Returns those too."""
        self._trim()
        admitted, pieces = [], []
        room = [self.sizes.pieces] * self.sizes.shards
        for seat in self.seats.values():
            pieces += self._cut(seat, room)
        while self.waiting and (new := self._admit(next(iter(self.waiting)), room)):
            admitted.append(new)
            pieces += self._cut(new, room)
        return admitted, pieces

    def decodable(self) -> list[Seat]:
        """Those that are prefilled, and not bound to end in the rounds sent, if they run them."""
        return [
            seat
            for request, seat in self.seats.items()
            if seat.prefilled
            and not request.prefill_only
            and request.length + 1 + seat.rounds < request.max_length
        ]

    def reserve(self) -> bool:
        """Gives every decodable request the pages for one more call, or says that it cannot."""
        self._trim()
        return all(map(self._grow, self.decodable()))

    def make_room(self) -> list[Event[Request]]:
        """As `reserve`, but preempts until it can."""
        events = []
        self._trim()
        for seat in self.decodable():
            while seat.request in self.seats and not self._grow(seat):
                youngest = next(s for s in reversed(self.seats.values()) if s.shard == seat.shard)
                events.append(self.preempt(youngest.request))
        return events

    def publish(self, seat: Seat, length: int) -> None:
        """Offers for reuse the full pages among a request's first `length` tokens."""
        request, sizes = seat.request, self.sizes
        full = min(length, len(request.tokens) - sizes.lookahead) // sizes.page_tokens
        if not sizes.pools[0].reused or full <= seat.published:
            return
        extend_keys(request.keys, request.tokens, full, sizes.page_tokens, sizes.lookahead)
        for lease in seat.leases:
            lease.publish(request.keys, seat.published, full)
            if lease.pool.retention.writes:  # An answer's snapshots must not crowd out prompts'.
                first = max(request.prompt_length // sizes.page_tokens, seat.published - 2)
                for key in request.keys[first : full - 1]:
                    lease.pool.supersede(key)
        seat.published = full

    def _pages_needed(self, request: Request, rounds_sent: int) -> int:
        """Enough for the next call's last round, should every draft before it be accepted."""
        if request.prefill_only:
            return self.sizes.pages_for(request.length)
        ahead = (rounds_sent + self.sizes.rounds - 1) * (self.sizes.draft_tokens + 1)
        return self.sizes.pages_for(min(request.length + ahead, request.max_length - 1))

    def _grow(self, seat: Seat) -> bool:
        needed = self._pages_needed(seat.request, seat.rounds)
        short = [lease for lease in seat.leases if lease.end < needed]
        if any(needed - lease.end > lease.pool.available for lease in short):
            return False
        for lease in short:
            lease.extend(0, needed)
        return True

    def _trim(self) -> None:
        """Frees the pages that no later call will read. Calls that were sent have their tables."""
        for index, size in enumerate(self.sizes.pools):
            for request, seat in self.seats.items() if size.retention.reads else ():
                length = request.length if seat.prefilled else seat.filled
                first = size.retention.first_page(length, self.sizes.page_tokens)
                seat.leases[index].drop_below(first)

    def _admit(self, request: Request, room: list[int]) -> Seat | None:
        """Seats a request in the shard that holds most of its prefix, or else is emptiest."""
        sizes, needed = self.sizes, self._pages_needed(request, 0)
        reusable = request.reusable // sizes.page_tokens * sizes.pools[0].reused
        offers = []
        for shard, pools in enumerate(self.pools):
            if not (room[shard] and self._free[shard]):
                continue
            extend_keys(request.keys, request.tokens, reusable, sizes.page_tokens, sizes.lookahead)
            hits, shared = self._prefix(pools, request.keys[:reusable])
            if all(pool.can_hold(pages, needed) for pool, pages in zip(pools, shared, strict=True)):
                offers.append((hits, len(self._free[shard]), -shard, shared))
        if not offers:
            return None

        hits, _, negated, shared = max(offers)
        shard, reused = -negated, hits * sizes.page_tokens
        slot, leases = self._free[shard].pop(), []
        for pool, table, pages in zip(self.pools[shard], self.tables, shared, strict=True):
            leases.append(Lease(pool, table[slot], pages, hits))
            if not pool.retention.reads:
                leases[-1].extend(0, needed)
        del self.waiting[request]
        self.seats[request] = seat = Seat(request, shard, slot, leases, reused, reused, hits)
        if request.cached_tokens is None:
            request.cached_tokens = reused
        return seat

    def _prefix(self, pools: list[PagePool], keys: list[bytes]) -> tuple[int, list[list[int]]]:
        """The most pages of `keys` that every pool can resume after, and each pool's for that."""

        def wanted(pool: PagePool, hits: int) -> list[bytes]:
            first = pool.retention.first_page(hits * self.sizes.page_tokens, self.sizes.page_tokens)
            return keys[first:hits] if pool.reused else []

        def has(pool: PagePool, hits: int) -> bool:
            return len(pool.match(needed := wanted(pool, hits))) == len(needed)

        whole = [pool for pool in pools if pool.reused and not pool.retention.reads]
        hits = min((len(pool.match(keys)) for pool in whole), default=0)
        while not all(has(pool, hits) for pool in pools if pool not in whole):
            hits -= 1
        return hits, [pool.match(wanted(pool, hits)) for pool in pools]

    def _cut(self, seat: Seat, room: list[int]) -> list[Piece]:
        if seat.prefilled:
            return []
        pieces, length, start = [], seat.request.length, seat.filled
        if seat.request.handoff:
            seat.filled = length
        while seat.filled < length and room[seat.shard]:
            size = min(self.sizes.piece, length - seat.filled)
            pieces.append(Piece(seat, seat.filled, size, seat.filled + size == length))
            seat.filled += size
            room[seat.shard] -= 1
        seat.prefilled = seat.filled == length
        self._cover(seat, start)
        # The device runs calls in order, so these pages are written before anyone reads them.
        self.publish(seat, seat.filled)
        return pieces

    def _cover(self, seat: Seat, start: int) -> None:
        """Gives the pools that do not keep every token their pages for a prefill from `start`."""
        page_tokens = self.sizes.page_tokens
        end = -(-seat.filled // page_tokens)
        for lease in seat.leases:
            retention, first = lease.pool.retention, start // page_tokens
            if not retention.reads:
                continue
            if seat.request.handoff:  # which fills only what is still read
                first, lease.whole_from = retention.first_page(seat.filled, page_tokens), end
            lease.extend(max(first, end - (retention.writes or end)), end)
            if seat.prefilled:
                lease.extend(0, self._pages_needed(seat.request, 0))

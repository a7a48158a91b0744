"""Page ids: who holds them, and which finished ones a later request may reuse."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from specdec.engine.sizes import PoolSize


def extend_keys(
    keys: list[bytes], tokens: Sequence[int], pages: int, page_tokens: int, lookahead: int
) -> None:
    """Grows `keys` to name the content of the first `pages` pages of `tokens`.

    A key covers the page's tokens, all before them, and the drafter's `lookahead` after them.
    """
    for page in range(len(keys), pages):
        covered = array("i", tokens[page * page_tokens : (page + 1) * page_tokens + lookahead])
        parent = keys[-1] if keys else b""
        keys.append(hashlib.blake2b(parent + covered.tobytes(), digest_size=16).digest())


class PagePool:
    """A page is free, held by requests, or cached: unheld but worth keeping, until evicted."""

    def __init__(self, size: PoolSize):
        self.retention, self.reused = size.retention, size.reused
        self.holders = [0] * size.pages
        self.free = list(range(size.pages - 1, -1, -1))
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached)

    def match(self, keys: Sequence[bytes]) -> list[int]:
        """The published pages for the longest prefix of `keys`."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def can_hold(self, shared: Sequence[int], total: int) -> bool:
        """Whether `shared` can be topped up to `total` pages, where a request needs them all."""
        if self.retention.reads:
            return True
        return total - len(shared) <= self.available - sum(page in self.cached for page in shared)

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self.holders[page] += 1
            self.cached.pop(page, None)

    def allocate(self) -> int:
        if self.free:
            page = self.free.pop()
        else:
            page, _ = self.cached.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self.holders[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: it is useless without those before it, so it should be evicted sooner.
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            if page in self._key_of:
                self.cached[page] = None
            else:
                self.free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Offers a page whose content is final. Nobody writes to it again."""
        twin = self._page_of.get(key)
        if twin is not None and twin in self.cached:
            # The idle twin is nearer to eviction, so the new page takes its place.
            del self.cached[twin], self._key_of[twin]
            self.free.append(twin)
        elif twin is not None:
            return
        self._page_of[key], self._key_of[page] = page, key

    def supersede(self, key: bytes) -> None:
        """Makes a cached page the next to be evicted."""
        if (page := self._page_of.get(key, -1)) in self.cached:
            self.cached.move_to_end(page, last=False)

    def forget(self) -> None:
        """Makes nothing reusable."""
        self.free.extend(self.cached)
        self.cached.clear()
        self._page_of.clear()
        self._key_of.clear()


class Lease:
    """The pages that one request holds in one pool, which it keeps its row of a table in step with.

    Attributes:
        pages: Page ids by their place in the request, in order. Some places may have none.
        end: The place after the last that it was given.
        whole_from: Pages before this place may be written only in part, and are never offered.
    """

    def __init__(self, pool: PagePool, table: np.ndarray, shared: Sequence[int], hits: int):
        """Starts with `shared` pages, which come just before the place `hits`."""
        self.pool, self._table, self.whole_from = pool, table, 0
        self.end = hits if shared else 0
        self.pages = dict(enumerate(shared, self.end - len(shared)))
        table[self.end - len(shared) : self.end] = shared
        pool.hold(shared)

    def extend(self, first: int, end: int) -> None:
        """Adds new pages up to `end`, leaving out any before `first`."""
        for place in range(max(first, self.end), end):
            self._table[place] = self.pages[place] = self.pool.allocate()
        self.end = max(self.end, end)

    def drop_below(self, first: int) -> None:
        self.pool.release([self.pages.pop(place) for place in list(self.pages) if place < first])
        self._table[:first] = -1

    def publish(self, keys: Sequence[bytes], first: int, end: int) -> None:
        for place in range(max(first, self.whole_from), end) if self.pool.reused else ():
            if place in self.pages:
                self.pool.publish(self.pages[place], keys[place])

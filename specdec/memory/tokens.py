"""The memory of attention: entries for each token, kept for ever or for a window."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from jax.typing import DTypeLike
from jaxtyping import Array

from specdec.errors import whole_number
from specdec.memory import fp8
from specdec.memory.kind import Exported, LayerCache, Memory, Page, Retention
from specdec.memory.paged import PagedView, pages_spec
from specdec.parallel.layout import Layout


class Entry(NamedTuple):
    """The size of one thing that a layer remembers about each token."""

    heads: int
    width: int


@dataclass(frozen=True)
class Tokens(Memory):
    """Every token's entries, for ever. A layer declares it as a mapping from names to sizes."""

    entries: tuple[tuple[str, Entry], ...]

    @classmethod
    def of(cls, sizes: Mapping[str, tuple[int, int]]) -> Self:
        return cls(tuple((name, Entry(*size)) for name, size in sizes.items()))

    def pages(self, layout: Layout, dtype: DTypeLike) -> dict[str, Page]:
        dtype = fp8.DTYPE if layout.cache_dtype else dtype
        return {
            name: Page((layout.page_tokens, heads * width), dtype, pages_spec(layout, heads))
            for name, (heads, width) in self.entries
        }

    def commit(self, view: PagedView, cache: LayerCache, kept: dict[str, Array]) -> LayerCache:
        return view.store(cache, kept)

    def discard(self, before: LayerCache, after: LayerCache) -> LayerCache:
        """Guesses lie beyond the length, where nothing reads them; `before` would be a copy."""
        return after.replace(staged={})

    def export(self, view: PagedView, cache: LayerCache) -> Exported:
        return Exported(view.read(cache), {})

    def adopt(self, view: PagedView, cache: LayerCache, exported: Exported) -> LayerCache:
        shape, flat = view.positions.shape, exported.per_token
        return view.write(cache, {n: flat[n].reshape(*shape, *size) for n, size in self.entries})


@dataclass(frozen=True, init=False)
class Window(Tokens):
    """The `keys` and `values` of the last `size` tokens. Older pages are freed.

    A query at position i sees key k only if i - k < `size`.

    >>> Window(128, heads=2, width=64).retention.first_page(length=1000, page_tokens=64)
    13
    """

    size: int

    def __init__(self, size: int, *, heads: int, width: int):
        entry = Entry(heads, width)
        super().__init__((("keys", entry), ("values", entry)))
        object.__setattr__(self, "size", whole_number("a window's size", size))

    @property
    def retention(self) -> Retention:
        return Retention(reads=self.size)

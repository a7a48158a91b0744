"""What a layer declares that it remembers, and for how long.

Allocation, commit, prefix reuse and hand-off all follow from the declaration, so the round and the
engine name no kind of layer.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from specdec.errors import SpecdecError
from specdec.parallel.layout import Layout


class Retention(NamedTuple):
    """Which of a request's pages stay in use. Layers of one retention share page ids.

    Attributes:
        reads: How many tokens before its first a pass may read; 0 for all.
        writes: How many of a prefill pass's pages are worth writing, from its last; 0 for all.
    """

    reads: int = 0
    writes: int = 0

    def first_page(self, length: int, page_tokens: int) -> int:
        """The first that a request still needs once `length` tokens are committed."""
        return max(length - self.reads, 0) // page_tokens if self.reads else 0

    def span(self, ahead: int, page_tokens: int) -> int:
        """The most pages that a request with a limit to its reads uses, writing `ahead` tokens."""
        return -(-(self.reads + ahead) // page_tokens) + 1


FOREVER = Retention()


class Page(NamedTuple):
    """One page of one of a layer's arrays. `spec` also has the axis that counts the pages."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    spec: P


class Exported(NamedTuple):
    """A layer's part of a hand-off: `[batch, tokens, width]` arrays, and `[batch, ...]` ones."""

    per_token: dict[str, Array]
    per_request: dict[str, Array]


@dataclass(frozen=True)
class Memory:
    """A kind of memory. Each `view` here is a `PagedView`."""

    @property
    def retention(self) -> Retention:
        return FOREVER

    def pages(self, layout: Layout, dtype: DTypeLike) -> dict[str, Page]:
        """The arrays to allocate, for a model that computes in `dtype`."""
        raise NotImplementedError

    def commit(self, view: Any, cache: "LayerCache", kept: dict[str, Any]) -> "LayerCache":
        """Stores the rows that a verdict kept, of those that a pass staged."""
        raise NotImplementedError

    def discard(self, before: "LayerCache", after: "LayerCache") -> "LayerCache":
        """Forgets what a drafter's guesses did to the cache."""
        return before

    def export(self, view: Any, cache: "LayerCache") -> Exported:
        """What the requests hold, free of any paging. The view's rows are all their tokens."""
        raise NotImplementedError

    def adopt(self, view: Any, cache: "LayerCache", exported: Exported) -> "LayerCache":
        """The inverse of `export`, for the view's real rows."""
        raise NotImplementedError


class LayerCache(struct.PyTreeNode):
    """What one layer remembers. Only a view knows how it is arranged.

    Attributes:
        staged: `[batch, rows, ...]` arrays that wait for a verdict.
    """

    memory: Memory = struct.field(pytree_node=False)
    stored: dict[str, Array] = struct.field(default_factory=dict)
    staged: dict[str, Any] = struct.field(default_factory=dict)

    def storing(self, arrays: dict[str, Array]) -> Self:
        return self.replace(stored=self.stored | arrays)

    def staging(self, rows: dict[str, Any]) -> Self:
        return self.replace(staged=appended(self.staged, rows))

    @property
    def recurrence(self) -> Any:
        """The layer's memory, which must be `Stateful`."""
        if not hasattr(self.memory, "recur"):
            raise SpecdecError(f"recur needs a layer that declares Recurrent, not {self.memory}")
        return self.memory

    def window(self, asked: int | None) -> int | None:
        """How far back attention sees: as far as it asks, and the layer's memory lasts."""
        return min(filter(None, (asked, self.memory.retention.reads)), default=None)


type Caches = tuple[LayerCache, ...]


def appended(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Joins `[batch, rows, ...]` arrays of the same name along their rows."""

    def join(*parts: Array) -> Array:
        return jax.lax.concatenate(parts, 1)

    return old | {n: jax.tree.map(join, old[n], x) if n in old else x for n, x in new.items()}


def rows_at(rows: Array, places: Int[Array, "batch places"]) -> Array:
    """Each request's own `places` among its `[batch, rows, ...]`."""
    places = jnp.expand_dims(places, tuple(range(2, rows.ndim)))
    return jnp.take_along_axis(rows, places, axis=1, mode="clip", wrap_negative_indices=False)

"""How a layer reaches what it remembers.

A model is written once, against `View`. Inference hands it a view of the paged cache, and training
and the references a dense one.
"""

from typing import Any, Protocol

import jax
from jaxtyping import Array, Float, Int

from specdec.memory.kind import LayerCache
from specdec.parallel.attention import Attended
from specdec.parallel.layout import Layout

type Entries = dict[str, Float[Array, "batch rows heads width"]]
type Selection = Int[Array, "batch rows k"]
"""For each row, the positions that sparse attention reads. -1 is an empty entry."""


class View(Protocol):
    """One forward pass: where its rows are, and which earlier tokens each of them sees.

    >>> from specdec.memory.dense import DenseView
    >>> DenseView.over(3, start=5).positions.tolist()
    [[5, 6, 7]]
    """

    @property
    def positions(self) -> Int[Array, "#batch rows"]:
        """Each row's place in its text. Rows need not be consecutive, nor in order."""

    @property
    def layout(self) -> Layout: ...

    def write(self, cache: LayerCache, entries: Entries) -> LayerCache:
        """Adds the rows' own entries, which comes before attending."""

    def gqa(
        self,
        q: Float[Array, "batch rows heads width"],
        cache: LayerCache,
        scale: float,
        window: int | None = None,
        sinks: Float[Array, "heads"] | None = None,
    ) -> Float[Array, "batch rows heads width"]:
        """Attends over the entries `keys` and `values`.

        Each of `sinks` is one more logit in its head's softmax, unscaled and with no value.
        """

    def mla(
        self, q: Float[Array, "batch rows heads width"], cache: LayerCache, scale: float, rank: int
    ) -> Float[Array, "batch rows heads rank"]:
        """Attends over the entry `latents`, whose first `rank` channels are the values."""

    def select(
        self,
        q: Float[Array, "batch rows heads width"],
        weights: Float[Array, "batch rows heads"],
        cache: LayerCache,
        k: int,
    ) -> Selection:
        """The `k` of the entry `index_keys` that score highest; of equals, the earlier."""

    def sparse_mla(
        self, q: Array, cache: LayerCache, selection: Selection, scale: float, rank: int
    ) -> Array:
        """`mla` over the selected positions alone."""

    def recur(self, cache: LayerCache, inputs: Any) -> tuple[Any, LayerCache]:
        """Steps a `Recurrent` state over `[batch, rows, ...]` inputs, and gives its outputs."""


def with_sinks(
    attended: Attended, sinks: Float[Array, "heads"] | None
) -> Float[Array, "batch rows heads width"]:
    """The output, less the sinks' share. It follows the last merge, so that each counts once."""
    out, lse = attended
    if sinks is None:
        return out
    return (out * jax.nn.sigmoid(lse - sinks)[..., None]).astype(out.dtype)

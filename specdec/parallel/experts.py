"""How ranks share a layer's routed experts: a slice of every one each, or some whole ones each."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from specdec.parallel.layout import Axes, Layout

_TILE = 128
"""The kernels' tiles and every quantised format's groups divide it."""


class ExpertSplit(NamedTuple):
    """The mesh axes that deal out whole experts, or else those that slice each one's width."""

    whole: Axes = None
    sliced: Axes = None

    @classmethod
    def of(cls, layout: Layout, experts: int, width: int) -> Self:
        """Routing cannot unbalance slices, so they come first, unless they would cut a tile."""
        tiles = layout.split(width // _TILE) if width % _TILE == 0 else None
        splits = (
            cls(sliced=tiles),
            cls(whole=layout.split(experts)),
            cls(sliced=layout.split(width)),
        )
        return max(splits, key=lambda split: layout.size(split.axes))

    @property
    def axes(self) -> Axes:
        """Those over which the ranks' outputs are summed."""
        return self.whole or self.sliced

    @property
    def wide(self) -> P:
        """Of `[experts, width, ...]`: the gate's and the up projection's matrices and biases."""
        return P(self.whole, self.sliced)

    @property
    def narrow(self) -> P:
        """Of `[experts, hidden, width]`."""
        return P(self.whole, None, self.sliced)

    def own(self, chosen: Int[Array, "*chosen"], held: int) -> Int[Array, "*chosen"]:
        """Each expert's index among the `held` on this rank, or `held` if it is on another.

        Call it under `shard_map`.
        """
        if not self.whole:
            return chosen
        index = chosen - held * jax.lax.axis_index(self.whole)
        return jnp.where((index >= 0) & (index < held), index, held)

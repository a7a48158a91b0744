"""Prefill context parallelism: which rank computes which rows of a chunk."""

import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Int

from specdec.parallel.layout import Layout


class SplitRows(Layout):
    """The layout of a pass whose rows are dealt to the context-parallel ranks."""

    @property
    def rows(self) -> P:
        return P("dp", "cp")


def row_order(rows: int, cp_size: int, split: str) -> Int[np.ndarray, "rows"]:
    """The rows in the order in which the ranks take them, an equal run each.

    >>> row_order(8, 2, "zigzag").tolist(), row_order(8, 2, "round_robin").tolist()
    ([0, 1, 6, 7, 2, 3, 4, 5], [0, 2, 4, 6, 1, 3, 5, 7])
    """
    if split == "round_robin":
        return np.arange(rows).reshape(-1, cp_size).T.ravel()
    chunks = np.arange(rows).reshape(2 * cp_size, -1)
    return np.stack([chunks[:cp_size], chunks[::-1][:cp_size]], axis=1).ravel()

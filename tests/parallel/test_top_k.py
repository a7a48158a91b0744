"""The ranks agree on the best of all their keys."""

import jax
import numpy as np
import pytest

from specdec import Layout, make_mesh
from specdec.parallel.sparse import best_across_ranks


@pytest.mark.parametrize("rows", [3, 32], ids=["a round", "a piece of a prompt"])
def test_every_rank_gets_every_rows_best_and_ties_go_to_the_earlier(rows):
    layout, k = Layout(mesh=make_mesh(cp=4)), 5
    scores = np.random.default_rng(0).integers(12, size=(2, rows, 24)).astype(np.float32)

    def local(scores):
        return best_across_ranks(scores[..., 0], np.full((2, rows), 6, np.int32), k, layout)[0][
            None
        ]

    run = layout.shard_map(local, jax.P(None, None, None, "cp"), jax.P("cp"))
    found = jax.jit(run)(scores.reshape(2, rows, 6, 4))
    expected = np.argsort(-scores, kind="stable")[..., :k]
    np.testing.assert_array_equal(np.sort(found), [np.sort(expected)] * 4)

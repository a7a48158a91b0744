"""The ranks agree on the best of all their keys."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from specdec import Layout, make_mesh
from specdec.parallel import sparse


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("rows", [3, 32], ids=["a round", "a piece of a prompt"])
def test_every_rank_gets_every_rows_best_and_ties_go_to_the_earlier(rows, platform, monkeypatch):
    monkeypatch.setattr(sparse, "target_device", lambda: SimpleNamespace(platform=platform))
    layout, k = Layout(mesh=make_mesh(cp=4)), 5
    scores = np.random.default_rng(0).integers(12, size=(2, rows, 24)).astype(np.float32)
    scores[0, 0, 3:] = -np.inf  # Ranks have fewer than k to offer, and one has none.

    def local(scores):
        limits = np.full((2, rows), 6, np.int32)
        return sparse.best_across_ranks(scores[..., 0], limits, k, layout)[0][None]

    run = layout.shard_map(local, jax.P(None, None, None, "cp"), jax.P("cp"))
    found = jax.jit(run)(scores.reshape(2, rows, 6, 4))
    expected = np.sort(np.argsort(-scores, kind="stable")[..., :k])
    expected[0, 0, 3:] = -1
    np.testing.assert_array_equal(found, [expected] * 4)

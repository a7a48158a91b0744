"""A GPU routes a few rows by plain sums and ranks."""

from types import SimpleNamespace

import jax
import numpy as np

from specdec.layers import moe
from specdec.layers.config import MoEConfig
from specdec.testing.tiny import randomized


def test_a_few_rows_are_routed_as_many_are(monkeypatch):
    config = MoEConfig(width=8, experts=12, experts_per_token=3)
    router = randomized(lambda rngs: moe.Router(config, 24, rngs=rngs))
    x = np.random.default_rng(0).normal(size=(2, 5, 24)).astype(np.float32)
    chosen, weights = jax.jit(lambda: router(x))()

    monkeypatch.setattr(moe, "target_device", lambda: SimpleNamespace(platform="gpu"))
    found = jax.jit(lambda: router(x))()
    np.testing.assert_array_equal(found[0], chosen)
    np.testing.assert_allclose(found[1], weights, rtol=1e-5)

"""On a mesh of GPUs each rank gives the thin kernel its own share of a matrix."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from benchmarks.communication import collectives_in
from pallas_kernels import Choice, record_choices
from specdec import Layout, make_mesh, quantized
from specdec.layers import thin
from specdec.memory.dense import DenseView
from specdec.parallel.weights import shard_weights
from specdec.testing import tiny_target
from tests.helpers import ATOL, slow_unless

CASES = [("llama", "int4"), ("deepseek_v32", None), ("gemma4_text", None)]


@pytest.mark.parametrize(("family", "scheme"), slow_unless(CASES[:1], CASES))
def test_the_shares_give_the_whole_product_and_no_weight_moves(family, scheme, monkeypatch):
    @jax.jit(static_argnums=2)
    def hidden(target, tokens, layout):
        view = DenseView.over(tokens.shape[1]).replace(layout=layout)
        return target(tokens, view, target.empty_caches(), ())[0].hidden

    target, tokens = tiny_target(family), np.arange(6).reshape(2, 3)
    target = quantized(target, scheme) if scheme else target
    expected, layout = hidden(target, tokens, Layout()), Layout(mesh=make_mesh(dp=2, cp=2))

    # The reference stands in for the kernel. A recording keeps these traces from other tests.
    monkeypatch.setattr(thin, "target_device", lambda: SimpleNamespace(platform="gpu"))
    monkeypatch.setattr(thin, "thin_matmul_implementation", lambda *_, **__: Choice("mosaic_gpu"))
    spread = shard_weights(target, layout)
    with record_choices() as choices:
        program = hidden.lower(spread, tokens, layout).compile()
    assert "thin_matmul" in dict(choices)
    np.testing.assert_allclose(program(spread, tokens), expected, atol=ATOL)
    moved = [one for results in collectives_in(program.as_text()) for one in results]
    assert {one.kind for one in moved} >= {"all-reduce"}
    if scheme:  # The other families' activations move as matrices too.
        assert all(len(one.shape) > 2 for one in moved), moved

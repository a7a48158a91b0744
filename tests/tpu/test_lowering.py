"""The TPU kernels lower to Mosaic with JAX alone.

That catches an operation or a block shape that Pallas refuses. Memory limits, vector layouts and
copies of a pool are the compiler's business, and only `.ci/tpu` sees them.
"""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from specdec import step
from specdec.parallel.layout import AXES, Layout
from tests.helpers import slow_unless
from tests.kernels.backends import pretend_device
from tests.tpu.calls import CORNERS, MODELS
from tests.tpu.rounds import abstract_round

CHIPS = {
    "v5e": ("TPU v5 lite", 1, "tpu"),
    "v5p": ("TPU v5p", 2, "tpu"),
    "v6e": ("TPU v6 lite", 1, "tpu"),
    "v7x": ("TPU7x", 1, "tpu"),
}


def kernels_of(function, *args):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    return set(re.findall(r'@tpu_custom_call\(.*kernel_name = "(\w+)"', text))


@pytest.mark.parametrize("generation", slow_unless(["v5p"], CHIPS))
@pytest.mark.parametrize("case", MODELS | CORNERS)
def test_kernels(generation, case):
    name, *call = (MODELS | CORNERS)[case]
    with pretend_device(*CHIPS[generation]):
        assert kernels_of(*call) == {name}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("generation", "family", "attention_kernels"),
    [
        ("v5p", "deepseek_v3", {"paged_mla"}),
        ("v7x", "glm_moe_dsa", {"sparse_mla", "paged_index_scores"}),
    ],
    ids=["dense", "sparse"],
)
def test_a_round_over_four_chips(generation, family, attention_kernels, monkeypatch):
    chip = AbstractDevice(*CHIPS[generation])
    mesh = AbstractMesh((1, 4, 1), AXES, (AxisType.Auto,) * 3, abstract_device=chip)
    # A layout takes only a mesh with devices, since the caches are allocated on them.
    zeros = jnp.zeros
    monkeypatch.setattr("specdec.parallel.layout._with_our_axes", lambda mesh, axes: mesh)
    monkeypatch.setattr(jnp, "zeros", lambda *args, device=None, **kw: zeros(*args, **kw))
    arguments = abstract_round(Layout(mesh=mesh), family)
    with jax.sharding.use_abstract_mesh(mesh):
        assert kernels_of(step, *arguments) == {*attention_kernels, "grouped_matmul"}

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import quantize, record_choices, thin_experts
from specdec import Layout
from specdec.layers.config import MoEConfig
from specdec.layers.moe import MoE
from specdec.testing.tiny import randomized
from tests.kernels.backends import each_backend, pretend_device
from tests.kernels.streaming_model import running
from tests.kernels.test_thin_matmul import product

EXPERTS, WIDTH, HIDDEN = 7, 64, 128


@each_backend(
    only=lambda backend: backend.implementation != "mosaic_tpu",
    slow=lambda backend: backend.dtype != jnp.float32,
)
@pytest.mark.parametrize(("count", "scheme"), [(3, None), (9, "fp8")])
def test_matches_float64_and_reads_no_idle_expert(backend, count, scheme):
    rng = np.random.default_rng(0)
    shapes = 2 * [(EXPERTS, WIDTH, HIDDEN)] + [(EXPERTS, HIDDEN, WIDTH)]
    matrices = plain = [(rng.normal(size=shape) / 10).astype(backend.dtype) for shape in shapes]
    if scheme:
        matrices = [quantize(jnp.asarray(matrix), scheme) for matrix in plain]
        plain = [np.asarray(matrix.dequantize(jnp.float32)) for matrix in matrices]
    else:
        plain[2][-1] = np.nan
    rows = rng.normal(size=(count, HIDDEN)).astype(backend.dtype)
    chosen = np.resize(np.int32([[4, 1], [1, EXPERTS], [0, 4], [5, 2]]), (count, 2))
    weights = rng.random((count, 2), np.float32)
    with running(backend):
        operands = jax.tree.map(jnp.asarray, (rows, chosen, weights, matrices))
        found = thin_experts(*operands, implementation=backend.implementation)

    expected = np.zeros(rows.shape)
    for (row, n), expert in np.ndenumerate(chosen):
        if expert < EXPERTS:
            *wide, down = (matrix[expert] for matrix in plain)
            expected[row] += weights[row, n] * product(
                product(rows[row], wide, True), [down], False
            )
    error = np.linalg.norm(np.asarray(found, float) - expected, axis=1)
    assert (error < 2 * backend.tolerance * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.slow
def test_lowers_for_cuda_and_has_a_gradient():
    def total(rows, matrices):
        return thin_experts(rows, jnp.ones((6, 8), int), jnp.ones((6, 8)), matrices).sum()

    shapes = (6, 2048), (128, 768, 2048), (128, 768, 2048), (128, 2048, 768)
    rows, *matrices = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    with pretend_device():
        text = jax.jit(total).trace(rows, matrices).lower(lowering_platforms=("cuda",)).as_text()
        assert jax.eval_shape(jax.grad(total), rows, matrices).shape == rows.shape
    assert text.count("custom_call @mosaic_gpu") == 2


@each_backend(only=lambda backend: backend.implementation == "mosaic_gpu", slow=lambda _: True)
def test_a_layer_routes_and_mixes_a_few_rows_as_it_does_many(backend):
    config = MoEConfig(width=WIDTH, experts=EXPERTS, experts_per_token=3, scoring="softmax")
    layer = randomized(lambda rngs: MoE(config, HIDDEN, rngs=rngs, dtype=backend.dtype))
    layer.gate.weight[...] = layer.gate.weight[...].at[4:].set(layer.gate.weight[:3])  # ties
    x = jnp.asarray(np.random.default_rng(0).normal(size=(9, 2, HIDDEN)), backend.dtype)
    expected = np.asarray(layer(x, Layout(implementation="xla"))[:2], float)
    with running(backend), record_choices() as choices:
        found = np.asarray(layer(x[:2], Layout()), float)
    assert {(name, choice.name) for name, choice in choices} == {("thin_experts", "mosaic_gpu")}
    assert np.linalg.norm(found - expected) < 2 * backend.tolerance * np.linalg.norm(expected)

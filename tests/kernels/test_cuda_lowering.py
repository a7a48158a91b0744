"""The GPU kernels lower for CUDA without a GPU, which checks their layouts and shared memory."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.mosaic import gpu as mgpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from pallas_kernels.backends import compute_capability
from tests.kernels.backends import pretend_device
from tests.kernels.problems import FP8, QWEN3, SMOLLM2, Heads, causal, make_problem, mla


def lower(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def kernels_in(text):
    return text.count("custom_call @mosaic_gpu")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("shape", "batch", "queries", "window", "kernels"),
    [
        (mla(16), 1, 6, False, 2),
        (SMOLLM2, 1, 1, False, 1),
        (QWEN3, 64, 16, True, 2),
        slow(Heads(8, 1, 128), 1, 4, False, 2),
        slow(mla(20), 200, 1, False, 2),
        slow(mla(128), 2, 64, False, 1),
        slow(Heads(4, 1, 256), 1, 17, True, 2),
    ],
    ids=str,
)
def test_layers_share_one_lowering(shape, batch, queries, window, kernels):
    limits = causal([100] * batch, queries)
    starts = limits // 2 if window else None
    problem = make_problem(
        shape,
        limits,
        jnp.bfloat16,
        starts=starts,
        max_pages=1024 if shape.kv_heads == 1 else 64,
        pages=2 * batch,
    )
    with pretend_device():
        text = lower(lambda *args: [problem.attend(*args) for _ in range(3)], *problem.arguments)
    assert kernels_in(text) == kernels


@pytest.mark.slow
@pytest.mark.parametrize("shape", [mla(16), QWEN3], ids=str)
def test_fp8_on_hopper(shape):
    problem = make_problem(shape, causal([9], 4), jnp.bfloat16, cache=FP8, max_pages=4)
    with pretend_device():
        assert kernels_in(lower(problem.attend, *problem.arguments))


@pytest.mark.parametrize(
    ("card", "shape", "queries", "cache"),
    [
        ("L4", mla(16), 1, FP8),
        slow("A100", Heads(8, 1, 512), 4, None),
        slow("RTX 5090", Heads(8, 1, 128), 16, None),
    ],
    ids=str,
)
def test_the_mma_kernel_lowers_for_other_cards(card, shape, queries, cache, monkeypatch):
    """Mosaic takes an absent card for a Hopper, so it is told the architecture."""
    problem = make_problem(shape, causal([9], queries), jnp.bfloat16, cache=cache, max_pages=4)
    with pretend_device(card):
        monkeypatch.setattr(mgpu.utils, "_infer_arch", compute_capability)
        assert kernels_in(lower(problem.attend, *problem.arguments)) == 2


@pytest.mark.parametrize(
    ("card", "shape"), [("H200", mla(16)), ("H200", SMOLLM2), ("A100", SMOLLM2)], ids=str
)
def test_inside_shard_map_and_while_loop(card, shape):
    problem = make_problem(shape, causal([100, 7], 2), jnp.bfloat16, max_pages=600, pages=16)
    device = AbstractDevice(card, 132, "gpu")
    mesh = AbstractMesh((4,), ("rank",), (AxisType.Auto,), abstract_device=device)

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("rank")), out_specs=jax.P("rank"))
    def run(q, pools):
        limits = problem.limits - jax.lax.axis_index("rank")
        attend = functools.partial(problem.attend, q, pools, problem.table, limits, None)
        # The carry has the reference's type, so a kernel's result must vary over ranks as well.
        return jax.lax.while_loop(
            lambda result: result[1].max() < 0, lambda _: attend(), attend("xla")
        )

    with jax.sharding.use_abstract_mesh(mesh):
        assert kernels_in(lower(run, problem.q, problem.pools))

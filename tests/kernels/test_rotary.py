import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import HeadNorms, Turns, rotary_implementation, rotate_and_store
from tests.kernels.backends import each_backend, pretend_device
from tests.kernels.thread_models import modelled_threads

# Query heads, KV heads, their width, the pairs that turn, whether interleaved, the norms' offset.
SHAPES = {
    "SmolLM2's": (9, 3, 64, 32, False, None),
    "normed": (4, 2, 128, 64, False, 0.0),
    "a quarter turns, under centred norms": (2, 1, 256, 32, False, 1.0),
    "some neighbours turn": (1, 1, 128, 20, True, None),
}
SLOTS = np.int32([9, -1, 2])


def problem(shape, dtype):
    rng, (heads, kv_heads, width, pairs, interleaved, offset) = np.random.default_rng(0), shape
    x = 3 * rng.normal(size=(len(SLOTS), heads + 2 * kv_heads, width))
    x[0, -1, 5], x[2, -1, 40] = np.nan, -np.inf
    angles = rng.uniform(0, 7, (len(SLOTS), pairs)).astype(np.float32)
    pools = rng.normal(size=(2, 3, 4, kv_heads * width)).astype(dtype)
    norms = None
    if offset is not None:
        norms = HeadNorms(*rng.normal(size=(2, width)).astype(dtype), eps=0.5, offset=offset)
    turns = Turns(np.cos(angles), np.sin(angles), interleaved)
    return (x.astype(dtype), turns, *pools, SLOTS), norms


def turned(x, turns, gains):
    if gains is not None:
        x = gains * x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 0.5)
    pairs = turns.cos.shape[1]
    x, kept = np.split(x, [2 * pairs], axis=-1)
    a, b = (x[..., ::2], x[..., 1::2]) if turns.interleaved else np.split(x, 2, axis=-1)
    both = (a + 1j * b) * (turns.cos + 1j * turns.sin)[:, None]
    return np.concatenate([both.real, both.imag, kept], axis=-1)


@pytest.mark.parametrize("shape", SHAPES)
@each_backend(only=lambda backend: backend.implementation != "mosaic_tpu")
def test_against_float64(backend, shape):
    (x, turns, *pools, slots), norms = problem(SHAPES[shape], backend.dtype)
    run = partial(rotate_and_store, norms=norms, implementation=backend.implementation)
    with backend.context(), modelled_threads() if backend.interpreted else contextlib.nullcontext():
        results = jax.jit(run)(x, turns, *pools, slots)

    heads, kv_heads = SHAPES[shape][:2]
    q, keys, values = np.split(x.astype(float), [heads, heads + kv_heads], axis=1)
    gains = [norms and w.astype(float) + norms.offset for w in jax.tree.leaves(norms) or 2 * [None]]
    q, keys, spoilt = (
        turned(q, turns, gains[0]),
        turned(keys, turns, gains[1]),
        ~np.isfinite(values),
    )
    keys[spoilt], values[spoilt] = np.nan, 0
    expected = [q, *(pool.astype(float) for pool in pools)]
    for pool, new in zip(expected[1:], (keys, values), strict=True):
        pool[2, 1], pool[0, 2] = new[0].ravel(), new[2].ravel()
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == backend.dtype
        tolerance = 2 * backend.tolerance
        np.testing.assert_allclose(np.asarray(result, float), wanted, tolerance, 2 * tolerance)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_kernel_lowers_for_cuda_and_writes_the_pools_in_place(dtype):
    operands, norms = problem(SHAPES["normed"], dtype)
    with pretend_device():
        traced = jax.jit(partial(rotate_and_store, norms=norms)).trace(*operands)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    (call,) = (line for line in text.splitlines() if "custom_call @mosaic_gpu" in line)
    assert call.count("#stablehlo.output_operand_alias") == 2


@pytest.mark.parametrize(
    ("width", "cache", "reason"), [(96, jnp.bfloat16, "in 64s"), (64, jnp.float8_e4m3fn, "16-bit")]
)
def test_xla_takes_other_heads_and_caches(width, cache, reason):
    heads, pool = jnp.zeros((1, 3, width), jnp.bfloat16), jnp.zeros((1, 4, width), cache)
    with pretend_device():
        assert reason in rotary_implementation(heads, pool).declined["mosaic_gpu"]

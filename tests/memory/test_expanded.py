"""A long stretch of one prompt is attended to with heads expanded."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import record_choices
from specdec import Layout, make_mesh
from specdec.memory.expanded import expanded_or
from specdec.memory.kind import FOREVER
from specdec.memory.kv_cache import KVCache
from specdec.memory.tokens import Tokens
from specdec.testing import tiny_target
from specdec.testing.reference import reference_logits
from tests.helpers import ATOL, engine_for, prompts_of
from tests.kernels.backends import pretend_device


def attend(tables, counts, layout, rows=64, width=1, dtype=jnp.float32):
    """Gives 1 where heads were absorbed. Otherwise it gives 0, as the cache holds nothing else."""
    cache = KVCache.allocate([Tokens.of({"latents": (1, 576)})], lambda _: 2, layout, dtype)
    view = cache.replace(page_tables={FOREVER: tables}).view(0 * counts, counts, jnp.arange(rows))
    q = jnp.ones((len(counts), rows, 2, width + 64), dtype)
    absorbed = functools.partial(jnp.ones_like, q[..., :width])
    up = jnp.ones((2, 2 * width, 512), dtype)
    return expanded_or(absorbed, q, up, view, cache.layers[0], 1.0, width)


@pytest.mark.parametrize(
    ("pages", "counts", "expands"),
    [
        ([0, 0, 0, 0, 0], [64, 64, 64, 64, 9], True),
        ([0, 1, 1, 1, 1], [0, 64, 64, 64, 64], True),
        ([0, 1, 1, 1, 1], [1, 64, 64, 64, 64], False),
        ([0, 0, 0, 0, 0], [64, 64, 64, 63, 0], False),
    ],
)
def test_only_many_rows_of_one_request_expand(pages, counts, expands):
    out = jax.jit(attend, static_argnums=2)(jnp.array(pages)[:, None], jnp.array(counts), Layout())
    assert out.any() != expands


@pytest.mark.parametrize(
    ("rows", "width", "implementation", "kernels"),
    [(64, 128, None, 1), (6, 128, None, 0), (64, 192, None, 0), (64, 128, "mosaic_mma", 0)],
    ids=["prefill", "round", "other widths", "another kernel was named"],
)
def test_a_gpu_expands_only_with_its_kernel(rows, width, implementation, kernels):
    layout = Layout(implementation=implementation)
    run = functools.partial(attend, layout=layout, rows=rows, width=width, dtype=jnp.bfloat16)
    with pretend_device():
        traced = jax.jit(run).trace(np.zeros((64, 2), np.int32), np.zeros(64, np.int32))
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("custom_call @mosaic_gpu") == program.count("stablehlo.case") == kernels


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, "all"])
def test_long_and_mixed_chunks_give_the_log_probabilities_of_no_cache(mesh):
    target, prompts = tiny_target("deepseek_v3", max_length=640), prompts_of(600, 300)
    options = {"max_length": 640, "prefill_tokens": 256, "page_size": 16}
    engine = engine_for(target, None, mesh=mesh and make_mesh(dp=2, cp=2, tp=2), **options)
    with record_choices() as choices:
        results = engine.generate(prompts, max_new_tokens=1)
    assert "expanded_mla" in dict(choices)
    for prompt, result in zip(prompts, results, strict=True):
        expected = jax.nn.log_softmax(reference_logits(target, prompt)[-1])
        assert result.token_ids == [expected.argmax()]
        np.testing.assert_allclose(result.logprobs, [expected.max()], atol=ATOL)

"""Targets against transformers, in float32."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec.checkpoints import load_target
from specdec.memory.kind import FOREVER
from specdec.parallel.layout import Layout
from tests.helpers import paged, slow_unless
from tests.parity import loaded
from tests.parity.recordings import TARGETS, Recording


@pytest.mark.parametrize("name", TARGETS)
def test_logits_without_a_cache(name):
    arrays = Recording.load(name).arrays
    run = jax.jit(lambda model, tokens: model.logits(model.uncached(tokens).hidden))
    logits = run(loaded.target(name), arrays["inputs"][None])
    np.testing.assert_allclose(logits[0], arrays["logits"], rtol=0, atol=1e-4)


COVERED = {"kimi_k25", "glm4_moe", "qwen3_moe", "mistral", "gemma4_unified", "qwen3_5_moe"}
"""These attend as another does, or are paged beside a drafter elsewhere."""
PAGED = [name for name in TARGETS if name not in COVERED]


@pytest.mark.parametrize("name", slow_unless(["llama3", "deepseek_v3"], PAGED))
def test_logits_through_the_paged_cache(name):
    arrays, model, width = Recording.load(name).arrays, loaded.target(name), 7
    cache = paged(model.memories, [[7, 2, 9, 0, 4]], Layout(page_size=8))
    tables = {memory.retention: cache.page_tables[FOREVER] for memory in model.memories}
    cache = cache.replace(page_tables=tables)

    @jax.jit
    def run(model, cache, tokens, start, count):
        view = cache.view(start[None], count[None], jnp.arange(width))
        out, caches = model(tokens[None], view, cache.layers)
        return model.logits(out.hidden[0]), cache.replace(layers=caches)

    inputs, start = np.pad(arrays["inputs"], (0, width)), 0
    for count in [7, 7, 3, 1, 1, 7, 2, 7, 1, 4]:
        logits, cache = run(model, cache, inputs[start : start + width], start, count)
        expected = arrays["logits"][start : start + count]
        np.testing.assert_allclose(np.asarray(logits)[:count], expected, rtol=0, atol=1e-4)
        start += count
    assert start == len(arrays["inputs"])


@pytest.mark.parametrize("name", TARGETS)
def test_a_sparse_config_means_what_transformers_expands_it_to(name, tmp_path):
    recording = Recording.load(name)
    expanded = dataclasses.replace(recording, config=recording.facts["saved_config"])
    assert load_target(expanded.write(tmp_path)).config == loaded.target(name).config

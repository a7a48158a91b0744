"""Checks and times one layer's attention over a whole prompt, in each of MLA's forms.

    python -m benchmarks.attention_prefill [--output FILE]

Needs a Hopper GPU. All data is random. The prompt is 81,920 tokens, in chunks of 2,048. The dense
forms have DeepSeek-V2-Lite's heads, and the sparse form and its indexer have GLM-5.2's.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_kernels as kernels
from benchmarks import sparse
from benchmarks.attention_shapes import FLOPS
from benchmarks.sparse import GPU, LENGTH, PAGE_SIZE, RANK, WIDTH, normal, shuffled_table
from benchmarks.turns import IN_ORDER, Measure, Work, finish, take_turns
from pallas_kernels.expanded_mla.api import expanded_mla

CHUNK, PAGES = 2048, LENGTH // PAGE_SIZE
HEADS, NOPE, ROPE, VALUE = 16, 128, 64, 128
SCALE = (NOPE + ROPE) ** -0.5
TOLERANCE = 1e-2  # Either form rounds a projection to bfloat16.


def expanded(q: Array, up: Array, *cache: Array) -> Array:
    return expanded_mla(q, up, *cache, scale=SCALE, value_width=VALUE, **GPU)[0]


def absorbed(q: Array, up: Array, *cache: Array) -> Array:
    q = jnp.concatenate(
        [jnp.einsum("bqhd,hdr->bqhr", q[..., :NOPE], up[:, :NOPE]), q[..., NOPE:]], 3
    )
    latents, _ = kernels.paged_mla(q, *cache, scale=SCALE, value_width=RANK, **GPU)
    return jnp.einsum("bqhr,hdr->bqhd", latents, up[:, NOPE:])


def whole_prompt(attend: Callable[..., Any], *inputs: Array) -> Callable[[], Any]:
    """Compiles `attend(*inputs, limits)` for every chunk in turn. A launch gives the last's."""

    def run(*inputs: Array) -> Any:
        def chunk(index: Array | int, _: Any) -> Any:
            return attend(*inputs, index * CHUNK + jnp.arange(1, CHUNK + 1)[None])

        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk, 0, None))
        return jax.lax.fori_loop(0, LENGTH // CHUNK, chunk, empty)

    program = jax.jit(run, compiler_options=IN_ORDER).lower(*inputs).compile()
    return functools.partial(program, *inputs)


def milliseconds(launch: Callable[[], Any]) -> float:
    """The median of three launches, after one to warm up."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(launch())
        times.append(time.perf_counter() - start)
    return round(1e3 * statistics.median(times[1:]), 1)


def error_against_float64(out: Array, *inputs: Array) -> float:
    """The worst of a few of the last chunk's queries."""
    q, up, pool, table = (np.asarray(x) for x in inputs)
    q, up, slots = (x.astype(float) for x in (q[0], up, pool[table[0]].reshape(LENGTH, -1)))
    errors = []
    for j in (0, 777, CHUNK - 1):
        seen = slots[: LENGTH - CHUNK + j + 1]
        query = np.hstack([np.einsum("hd,hdr->hr", q[j, :, :NOPE], up[:, :NOPE]), q[j, :, NOPE:]])
        scores = SCALE * query @ seen.T
        weights = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        expected = np.einsum("hr,hdr->hd", weights @ seen[:, :RANK], up[:, NOPE:])
        actual = np.asarray(out)[0, j].astype(float)
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return round(float(np.max(errors)), 5)


def prepare_dense(attend: Callable[..., Array]) -> Measure:
    q, up = normal(1, CHUNK, HEADS, NOPE + ROPE), normal(HEADS, NOPE + VALUE, RANK) * RANK**-0.5
    inputs = q, up, normal(PAGES, PAGE_SIZE, WIDTH), shuffled_table(1, PAGES)
    launch = whole_prompt(attend, *inputs)

    def measure() -> dict[str, Any]:
        floor = 1e3 * HEADS * (NOPE + ROPE + VALUE) * LENGTH**2 / FLOPS
        row = {"floor_ms": round(floor, 1), "error": error_against_float64(launch(), *inputs)}
        assert row["error"] < TOLERANCE, row
        return row | {"ms": milliseconds(launch)}

    return measure


def prepare_sparse() -> Measure:
    """Index scores, top-k and attention. A chunk is rows of 64 queries, as in the engine."""
    rows, checked = (CHUNK // 64, 64), np.s_[-1:, -4:]
    table = jnp.tile(shuffled_table(1, PAGES), (rows[0], 1))
    index_q = normal(*rows, sparse.INDEX_HEADS, sparse.INDEX_WIDTH)
    weights = normal(*rows, sparse.INDEX_HEADS, dtype="f4")
    index_pool, pool = (normal(PAGES, PAGE_SIZE, width) for width in (sparse.INDEX_WIDTH, WIDTH))
    q = normal(*rows, sparse.HEADS, WIDTH)

    def attend(*inputs: Array) -> list[Array]:
        index_q, weights, index_pool, q, pool, table, limits = inputs
        limits = limits.reshape(rows)
        scores = kernels.paged_index_scores(index_q, weights, index_pool, table, limits, **GPU)
        chosen = kernels.top_k_positions(scores, sparse.TOP_K, limits=limits, **GPU)
        options = {"scale": sparse.SCALE, "value_width": RANK, **GPU}
        attended = kernels.sparse_mla(q, pool, table, chosen, **options)
        return [x[checked] for x in (limits, scores, chosen, *attended)]

    launch = whole_prompt(attend, index_q, weights, index_pool, q, pool, table)

    def measure() -> dict[str, Any]:
        limits, scores, chosen, *attended = launch()
        indexing = index_q[checked], weights[checked], index_pool, table, limits
        sparse.check(indexing, (q[checked], pool, table), scores, chosen, attended)
        flops = sparse.INDEX_HEADS * sparse.INDEX_WIDTH * LENGTH**2
        flops += 2 * sparse.HEADS * (WIDTH + RANK) * sparse.TOP_K * LENGTH
        return {"floor_ms": round(1e3 * flops / FLOPS, 1), "ms": milliseconds(launch)}

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    work: Work = {
        "expanded": functools.partial(prepare_dense, expanded),
        "absorbed": functools.partial(prepare_dense, absorbed),
        "sparse": prepare_sparse,
    }
    finish(work, take_turns(work), args.output)


if __name__ == "__main__":
    main()

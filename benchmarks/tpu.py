"""Checks the Mosaic TPU kernels against their float32 references, and times them against XLA.

    python -m benchmarks.tpu [CASE ...] [--output FILE] [--rehearse]

Needs a TPU, v5 or later. `--rehearse` runs toy sizes in the interpreter on a CPU instead, which
tries out this script; those times mean nothing.
"""

import argparse
import contextlib
import dataclasses
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

import pallas_kernels
from benchmarks.attention_shapes import SHAPES, Shape

PAGE_SIZE, TOP_K, TOLERANCE = 64, 2048, 1e-2
_RNG = np.random.default_rng(0)

type Call = tuple[Callable[..., Any], list[Any]]


def normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(_RNG.integers(2**31)), shape, jnp.bfloat16)


def paged(shape: Shape, width: int, pools: int = 1) -> list[Any]:
    """Queries, pools, a shuffled page table and causal limits."""
    lengths = np.array(shape.lengths, np.int32)
    counts = -(-lengths // PAGE_SIZE)
    table = np.full((len(lengths), counts.max()), -1, np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = _RNG.permutation(counts.sum())
    limits = lengths[:, None] - np.arange(shape.queries, dtype=np.int32)[::-1]
    pool = (int(counts.sum()), PAGE_SIZE, max(shape.kv_heads, 1) * width)
    q = normal(*limits.shape, shape.heads, width)
    return [q, *(normal(*pool) for _ in range(pools)), table, limits]


def dense(shape: Shape) -> Call:
    if shape.kv_heads:
        return partial(pallas_kernels.paged_gqa, scale=shape.scale), paged(shape, shape.width, 2)
    attend = partial(pallas_kernels.paged_mla, scale=shape.scale, value_width=shape.value_width)
    return attend, paged(shape, pallas_kernels.stored_width(shape.width))


def index_scores(shape: Shape) -> Call:
    q, *rest = paged(shape, 128)
    return pallas_kernels.paged_index_scores, [q, normal(*q.shape[:3]), *rest]


def sparse(shape: Shape) -> Call:
    *rest, limits = paged(shape, pallas_kernels.stored_width(shape.width))
    k = min(TOP_K, limits.min())
    chosen = [np.sort(_RNG.permutation(limit)[:k]) for limit in limits.ravel()]
    attend = partial(pallas_kernels.sparse_mla, scale=shape.scale, value_width=shape.value_width)
    return attend, [*rest, np.array(chosen, np.int32).reshape(*limits.shape, k)]


def experts(shape: Shape) -> Call:
    """Eight of 32 experts for each token. With 128 heads, the matrices are DeepSeek-V3's."""
    rows = 8 * shape.queries * len(shape.lengths)
    outputs, inputs = 16 * shape.heads, 56 * shape.heads
    sizes = _RNG.multinomial(rows, np.full(32, 1 / 32)).astype(np.int32)
    return pallas_kernels.grouped_matmul, [normal(rows, inputs), normal(32, outputs, inputs), sizes]


_LONG = (81_920,) * 8
CASES: dict[str, tuple[Callable[[Shape], Call], Shape]] = {
    **{name: (dense, shape) for name, shape in SHAPES.items()},
    "index-deepseek": (index_scores, Shape(_LONG, 4, 64)),
    "index-glm": (index_scores, Shape(_LONG, 6, 32)),
    "sparse-deepseek": (sparse, Shape(_LONG, 4, 128)),
    "sparse-glm": (sparse, Shape(_LONG, 6, 64)),
    "experts-deepseek": (experts, Shape(_LONG, 4, 128)),
}


def relative_error(actual: jax.Array, expected: jax.Array) -> float:
    """That of the worst request. Only identical infinities agree, and NaN agrees with nothing."""
    actual, expected = (np.asarray(x, np.float32).reshape(len(x), -1) for x in (actual, expected))
    hidden = np.isinf(expected) & (actual == expected)
    actual, expected = np.where(hidden, 0, actual), np.where(hidden, 0, expected)
    norm = partial(np.linalg.norm, axis=1)
    return float((norm(actual - expected) / np.maximum(norm(expected), 1e-30)).max())


def microseconds(call: Callable[[], Any], calls: int) -> float:
    """The time of a call: the median of five runs of `calls` back to back."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / calls)
    return round(1e6 * statistics.median(times[1:]), 1)


def measure(operation: Callable[..., Any], args: list[Any], calls: int) -> dict[str, float]:
    args = jax.device_put(args)
    kernel, xla = (jax.jit(partial(operation, implementation=x)) for x in ("mosaic_tpu", "xla"))
    expected = xla(*(x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x for x in args))
    errors = jax.tree.leaves(jax.tree.map(relative_error, kernel(*args), expected))
    return {
        "error": round(float(np.max(errors)), 5),
        "us": microseconds(lambda: kernel(*args), calls),
        "xla_us": microseconds(lambda: xla(*args), calls),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--output", type=Path, help="write the results here as JSON")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes, on a CPU")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if not args.rehearse and jax.default_backend() != "tpu":
        parser.error("found no TPU; --rehearse tries the script without one")

    rows: dict[str, dict[str, float]] = {}
    with contextlib.ExitStack() as stack:
        if args.rehearse:
            mesh = AbstractMesh((), (), abstract_device=AbstractDevice("TPU v6 lite", 1, "tpu"))
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
            stack.enter_context(pltpu.force_tpu_interpret_mode())
        for name in args.cases or CASES:
            make, shape = CASES[name]
            if args.rehearse:
                heads = 2 * shape.kv_heads or 8
                shape = dataclasses.replace(shape, lengths=(70, 20), heads=heads, calls=1)
            rows[name] = measure(*make(shape), shape.calls)
            print(name, rows[name], flush=True)

    if args.output:
        device = "interpreter" if args.rehearse else jax.devices()[0].device_kind
        report = {"device": device, "jax": jax.__version__, "cases": rows}
        args.output.write_text(json.dumps(report, indent=1) + "\n")
    if wrong := [name for name, row in rows.items() if not row["error"] < TOLERANCE]:
        sys.exit(f"wrong results: {', '.join(wrong)}")


if __name__ == "__main__":
    main()

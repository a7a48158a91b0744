"""Checks and times the GPU attention kernels against FlashInfer, on the same inputs.

    python -m benchmarks.attention [SHAPE ...] [--output FILE]

Needs a Hopper GPU, torch, nvcc and flashinfer-python. Each side runs many calls over four rotating
pools, so that no call finds its keys in the L2 cache, and both are timed by the same clock.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import pallas_kernels
from benchmarks import attention_peer
from benchmarks.attention_shapes import DRAWN_SHAPES, MLA_SHAPES, SHAPES, Shape
from benchmarks.turns import IN_ORDER, Measure, finish, take_turns
from pallas_kernels import Implementation
from pallas_kernels.mla.gpu import plan_work

PAGE_SIZE = 64
POOLS = 4
PASSES = 8
TOLERANCE = 5e-3
# Each column of the results: a back end, or None for the default, and the cache's type.
VARIANTS: dict[str, tuple[Implementation | None, DTypeLike]] = {
    "mma_us": ("mosaic_mma", jnp.bfloat16),
    "fp8_us": (None, jnp.float8_e4m3fn),
    "us": (None, jnp.bfloat16),  # Last, so that it finds the card as warm as the peer does.
}


def make_inputs(shape: Shape, normal: Callable[..., Any]) -> tuple[Any, ...]:
    """Outputs and queries for each call, the pools, a shuffled page table and causal limits."""
    lengths = np.array(shape.lengths, np.int32)
    counts = -(-lengths // PAGE_SIZE)
    table = np.full((len(lengths), max(counts.max(), 128)), -1, np.int32)
    used = np.arange(table.shape[1]) < counts[:, None]
    table[used] = np.random.default_rng(0).permutation(counts.sum())
    limits = lengths[:, None] - np.arange(shape.queries, dtype=np.int32)[::-1]
    rows = (*limits.shape, shape.heads)
    outs = [np.full((*rows, shape.value_width), np.nan, jnp.bfloat16)] * shape.calls
    qs = [normal(*rows, shape.width) for _ in range(shape.calls)]
    pool = (int(counts.sum()), PAGE_SIZE, max(shape.kv_heads, 1) * shape.width)
    pools = [[normal(*pool) for _ in range(2 if shape.kv_heads else 1)] for _ in range(POOLS)]
    return outs, qs, pools, table, limits


def program(shape: Shape, implementation: Implementation | None) -> Any:
    """Passes in a loop on the device. Like a model's layers, the calls of a pass share a plan."""

    def attend(*args: jax.Array) -> jax.Array:
        options = {"scale": shape.scale, "implementation": implementation}
        if shape.kv_heads:
            return pallas_kernels.paged_gqa(*args, **options)[0]
        return pallas_kernels.paged_mla(*args, value_width=shape.value_width, **options)[0]

    def run(outs: Any, qs: Any, pools: Any, table: jax.Array, limits: jax.Array) -> list[jax.Array]:
        def one_pass(n: jax.Array, _: Any) -> list[jax.Array]:
            paging = table, limits + n // PASSES  # Adds 0, but XLA cannot hoist the pass.
            return [attend(q, *pools[i % POOLS], *paging) for i, q in enumerate(qs)]

        return jax.lax.fori_loop(0, PASSES, one_pass, outs)

    # Writing to the same buffers each time lets XLA replay its CUDA graph unchanged.
    return jax.jit(run, donate_argnums=0, compiler_options=IN_ORDER)


def microseconds(launch: Callable[[Any], Any], state: Any, wait: Callable, calls: int) -> float:
    """The time of a call: the median of five runs of three launches back to back."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(3):
            state = launch(state)
        wait(state)
        times.append((time.perf_counter() - start) / (3 * calls))
    return round(1e6 * statistics.median(times[1:]), 1)


def planning_program(shape: Shape) -> Any:
    """MLA's plan alone, many times, each depending on the last."""

    def one_pass(_: jax.Array, limits: jax.Array) -> jax.Array:
        for _ in range(shape.calls):
            plan = plan_work(limits, shape.heads, capacity=max(shape.lengths))
            limits += jnp.minimum(sum(x[-1] for x in jax.lax.optimization_barrier(plan)), 0)
        return limits

    run = functools.partial(jax.lax.fori_loop, 0, PASSES, one_pass)
    return jax.jit(run, donate_argnums=0, compiler_options=IN_ORDER)


def prepare(shape: Shape) -> Measure:
    """Compiles, and returns the measurement, which needs the card to itself."""
    examples = make_inputs(shape, lambda *dims: jax.ShapeDtypeStruct(dims, jnp.bfloat16))

    def compiled(implementation: Implementation | None, cache: DTypeLike) -> Any:
        outs, qs, pools, *paging = examples
        pools = jax.tree.map(lambda pool: pool.update(dtype=cache), pools)
        return program(shape, implementation).lower(outs, qs, pools, *paging).compile()

    runs = {name: compiled(*variant) for name, variant in VARIANTS.items()}
    plan = None if shape.kv_heads else planning_program(shape).lower(examples[-1]).compile()
    calls = PASSES * shape.calls
    attention_peer.warm_up()

    def measure() -> dict[str, Any]:
        inputs = jax.device_put(make_inputs(shape, attention_peer.random_normal)[1:])
        row = {"floor_us": round(shape.floor_us(), 1), "error": 0.0}
        for name, (_, cache) in VARIANTS.items():
            qs, pools, *paging = inputs
            pools = [[pool.astype(cache) for pool in each] for each in pools]
            exact = [pool.astype(jnp.bfloat16).block_until_ready() for pool in pools[0]]
            error = attention_peer.error_against_float64(shape, qs, [exact], *paging)
            own = qs, pools, *paging
            outs = runs[name](jax.device_put(examples[0]), *own)
            worst = error(outs[0])
            assert worst < TOLERANCE, (name, worst)
            row["error"] = max(row["error"], worst)
            launch = functools.partial(lambda run, own, outs: run(outs, *own), runs[name], own)
            row[name] = microseconds(launch, outs, jax.block_until_ready, calls)
        # Each head width costs FlashInfer a long compilation, so the rarer ones go without.
        if shape.width in (128, 576):
            replay, out = attention_peer.flashinfer_graph(shape, PASSES, *inputs)
            peer_us = microseconds(replay, None, attention_peer.synchronize, calls)
            row |= {"flashinfer_us": peer_us, "ratio": round(row["us"] / peer_us, 3)}
            error = attention_peer.error_against_float64(shape, *inputs)
            assert error(out) < TOLERANCE, "the peer solved another problem"
        if plan:
            limits = jax.device_put(examples[-1])
            row["planning_us"] = microseconds(plan, limits, jax.block_until_ready, calls)
        return row

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", choices=SHAPES, metavar="SHAPE")
    parser.add_argument("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    work = {name: functools.partial(prepare, SHAPES[name]) for name in args.shapes or SHAPES}
    report = take_turns(work) | {"flashinfer-python": metadata.version("flashinfer-python")}
    gqa = [name for name, shape in SHAPES.items() if shape.kv_heads]
    for kind, names in {"mla": MLA_SHAPES, "drawn": DRAWN_SHAPES, "gqa": gqa}.items():
        rows = [report["shapes"].get(name) for name in names]
        if all(rows):
            slowdown = statistics.geometric_mean(row["mma_us"] / row["us"] for row in rows)
            report[f"mma_{kind}_geometric_mean"] = round(slowdown, 3)
        if all(row and "ratio" in row for row in rows):
            mean = statistics.geometric_mean(row["ratio"] for row in rows)
            report[f"{kind}_geometric_mean"] = round(mean, 3)
            print(f"{kind}: {mean:.3f} of FlashInfer's time (geometric mean)")
    finish(work, report, args.output)


if __name__ == "__main__":
    main()

"""A layer's matmuls in each weight format, with RANDOM WEIGHTS, against the byte floor and XLA.

    python -m benchmarks.matmuls [qwen3-8b] [llama-3.2-1b] [qwen3-30b-experts] [--output FILE]

Layers follow one another in one loop on the device, with the engine's compiler options. A dense
layer has its norms and residuals, and one small kernel where attention would be. It runs on
"xla", on the "kernels" with XLA around them, or "fused": with the norms and residuals inside the
kernels, each of which fetches ahead for the next. All must agree with XLA.
"""

import argparse
import itertools
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from benchmarks.attention_shapes import BYTES_PER_SECOND
from benchmarks.turns import Measure, finish, take_turns
from pallas_kernels import (
    Implementation,
    QuantizedMatrix,
    grouped_matmul,
    quantize,
    thin_matmul,
)
from pallas_kernels.thin_matmul.reference import rms_norm
from specdec.round.compiling import GPU_OPTIONS

FORMATS = "bfloat16", "fp8", "fp8_block", "int4", "mxfp4", "nvfp4"
BACK_ENDS: dict[str, Implementation] = {
    "xla": "xla",
    "kernels": "mosaic_gpu",
    "fused": "mosaic_gpu",
}
PASSES, EPS, TOLERANCE = 6, 1e-6, 2e-2


class Layer(NamedTuple):
    gains: list[Array]
    matrices: list[Any]


class Dense(NamedTuple):
    hidden: int
    kv: int
    mlp: int
    formats: tuple[str, ...]
    rows: tuple[int, ...] = (1, 16, 64, 2048)
    layers: int = 12

    def shapes(self) -> list[tuple[int, ...]]:
        outputs = self.hidden, self.kv, self.kv, self.hidden, self.mlp, self.mlp
        return [*((n, self.hidden) for n in outputs), (self.hidden, self.mlp)]

    def ways(self, rows: int) -> list[str]:
        return ["xla", *(rows == 1) * ["kernels"], *(rows <= 64) * ["fused"]]

    def share_read(self, rows: int) -> float:
        return 1

    def run(self, way: str, x: Array, layer: Layer, following: Layer) -> Array:
        (first, second), (*qkv, o, gate, up, down) = layer

        def matmul(x: Array, matrices: list, norm: Any, residual: Any, ahead: list) -> Array:
            product = partial(thin_matmul, gated=len(matrices) == 2, implementation=BACK_ENDS[way])
            if way == "fused":
                return product(x, matrices, norm=norm, residual=residual, ahead=ahead)
            out = product(x if norm is None else rms_norm(x, *norm), matrices)
            return out if residual is None else residual + out

        heads = matmul(x, qkv, (first, EPS), None, [o])
        x = matmul(heads[:, : self.hidden] + heads[:, -self.hidden :], [o], None, x, [gate, up])
        wide = matmul(x, [gate, up], (second, EPS), None, [down])
        return matmul(wide, [down], None, x, following.matrices[:3])


class Experts(NamedTuple):
    """Each row goes to `chosen` experts. Routing is uniform, and drawn beforehand."""

    hidden: int
    mlp: int
    experts: int
    chosen: int
    formats: tuple[str, ...]
    rows: tuple[int, ...] = (1, 16, 2048)
    layers: int = 4

    def shapes(self) -> list[tuple[int, ...]]:
        return [*2 * [(self.experts, self.mlp, self.hidden)], (self.experts, self.hidden, self.mlp)]

    def ways(self, rows: int) -> list[str]:
        return ["xla", "kernels"]

    def sizes(self, rows: int) -> np.ndarray:
        order = np.random.default_rng(0).random((rows, self.experts)).argsort(axis=1)
        return (order < self.chosen).sum(axis=0)

    def share_read(self, rows: int) -> float:
        return float(np.mean(self.sizes(rows) > 0))

    def run(self, way: str, x: Array, layer: Layer, following: Layer) -> Array:
        (gate, up, down), sizes = layer.matrices, jnp.int32(self.sizes(len(x)))
        x, sizes = jax.lax.optimization_barrier((x, sizes))  # As if a router had just made them.
        matmul = partial(grouped_matmul, group_sizes=sizes, implementation=BACK_ENDS[way])
        rows = jnp.tile(rms_norm(x, layer.gains[0], EPS), (self.chosen, 1))
        rows = matmul(jax.nn.silu(matmul(rows, gate)) * matmul(rows, up), down)
        return x + rows.reshape(self.chosen, *x.shape).sum(axis=0)


MODELS: dict[str, Dense | Experts] = {
    "qwen3-8b": Dense(4096, 1024, 12_288, FORMATS),
    "llama-3.2-1b": Dense(2048, 512, 8192, ("bfloat16",)),
    "qwen3-30b-experts": Experts(2048, 768, 128, 8, ("bfloat16", "int4")),
}


@partial(jax.jit, static_argnums=(1, 2), compiler_options=GPU_OPTIONS)
def random_matrix(seed: int, shape: tuple[int, ...], scheme: Any) -> Array | QuantizedMatrix:
    matrix = jax.random.normal(jax.random.key(seed, impl="rbg"), shape) * shape[-1] ** -0.5
    return matrix.astype(jnp.bfloat16) if scheme == "bfloat16" else quantize(matrix, scheme)


class Stack:
    """Passes over some layers, compiled for one number of rows."""

    def __init__(self, model: Dense | Experts, way: str, layers: list[Layer], x: np.ndarray):
        run_layer = jax.jit(partial(model.run, way))

        def run(state: tuple[Array, Array], layers: list, passes: Array) -> tuple[Array, Array]:
            def one_pass(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                stream = [state[0]]
                for pair in itertools.pairwise([*layers, layers[0]]):
                    stream.append(run_layer(stream[-1], *pair))
                return stream[-1], stream[1]

            return jax.lax.fori_loop(0, passes, one_pass, state)

        # Writing to the same buffers each time lets XLA replay its CUDA graph unchanged.
        lowered = jax.jit(run, donate_argnums=0).lower((x, x), layers, np.int32(1))
        self._run, self._layers, self._x = lowered.compile(GPU_OPTIONS), layers, x

    def measure(self) -> tuple[float, np.ndarray]:
        """A layer's microseconds, as the median of three runs, and what the first layer adds."""
        state = self._run(jax.device_put((self._x, self._x)), self._layers, np.int32(1))
        added, times = np.asarray(state[1], np.float32) - self._x.astype(np.float32), []
        passes = jax.device_put(np.int32(PASSES if len(self._x) <= 64 else 1))
        for _ in range(4):
            start = time.perf_counter()
            state = self._run(self._run(state, self._layers, passes), self._layers, passes)
            jax.block_until_ready(state)
            times.append(time.perf_counter() - start)
        return round(
            1e6 * statistics.median(times[1:]) / (2 * int(passes) * len(self._layers)), 1
        ), added


def prepare(model: Dense | Experts, scheme: str, counts: list[int] | None) -> Measure:
    """Compiles, and returns the measurement, which needs the card to itself."""
    rng, stacks = np.random.default_rng(0), {}
    layer = Layer(
        [jnp.asarray(rng.uniform(0.5, 1.5, model.hidden).astype(jnp.bfloat16)) for _ in range(2)],
        [random_matrix(seed, shape, scheme) for seed, shape in enumerate(model.shapes())],
    )
    layers = [layer, *(jax.device_put(layer, may_alias=False) for _ in range(model.layers - 1))]
    floor_us = 1e6 * sum(x.nbytes for x in jax.tree.leaves(layer)) / BYTES_PER_SECOND
    for rows in counts or model.rows:
        x = rng.normal(size=(rows, model.hidden)).astype(jnp.bfloat16)
        # Widening in XLA is slow both to compile and to run, so two layers of it are enough.
        depths = {} if scheme == "bfloat16" else {"xla": 2}
        stacks[rows] = {
            way: Stack(model, way, layers[: depths.get(way)], x) for way in model.ways(rows)
        }

    def figures(rows: int) -> dict[str, float]:
        row, added = {"floor_us": round(floor_us * model.share_read(rows), 1)}, {}
        for way, stack in stacks[rows].items():
            row[f"{way}_us"], added[way] = stack.measure()
            error = np.linalg.norm(added[way] - added["xla"]) / np.linalg.norm(added["xla"])
            assert error < TOLERANCE, (rows, way, error)
        return row

    return lambda: {f"{rows} rows": figures(rows) for rows in stacks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", choices=MODELS)
    parser.add_argument("--formats", nargs="*", choices=FORMATS, help="instead of each model's own")
    parser.add_argument("--rows", nargs="*", type=int, help="likewise")
    parser.add_argument("--output", type=Path, help="write the figures here as JSON")
    args = parser.parse_args()
    work = {
        f"{name} {scheme}": partial(prepare, MODELS[name], scheme, args.rows)
        for name in args.models or MODELS
        for scheme in args.formats or MODELS[name].formats
    }
    finish(work, take_turns(work), args.output)


if __name__ == "__main__":
    main()

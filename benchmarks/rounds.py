"""Whole rounds and prefill at real shapes, with RANDOM WEIGHTS and FORCED ACCEPTANCE, on an H100.

    python -m benchmarks.rounds [SHAPE ...] [--output FILE]

A round's split comes from differences: `verify` is a round whose drafts cost nothing. Programs
compile from shapes, and weights are drawn only when their turn comes, or they would not all fit.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

import specdec
from benchmarks import floors
from benchmarks.shapes import MODELS, Forced, normal, random_drafter, random_target
from benchmarks.turns import Measure, Work, finish, take_turns
from pallas_kernels import record_choices
from pallas_kernels.rounding import Scheme
from specdec.engine.programs import Weights
from specdec.families.decoder import DecoderConfig, Transformer
from specdec.memory.kind import Retention
from specdec.memory.kv_cache import KVCache
from specdec.policy.settings import Settings
from specdec.round.compiling import GPU_OPTIONS
from specdec.round.prefill import Chunk, prefill
from specdec.round.state import Requests, State, Status

METHODS = {
    "qwen3-8b": ["eagle3", "dflash"],
    "deepseek-v2-lite": ["mtp"],
    "qwen3-30b-a3b": ["eagle3"],
    "qwen3.5-27b": ["mtp"],
}
BATCHES = {"qwen3-8b": [1, 16], "deepseek-v2-lite": [1, 16]}
ROUNDS, RIGHT, PAGE_SIZE, CHUNK = 8, 2, 64, 4096
MIXERS = "gqa", "mla", "expanded_mla", "sparse_mla", "gated_delta"
GREEDY = specdec.SamplingParams(max_new_tokens=4096)
SAMPLED = specdec.SamplingParams(max_new_tokens=4096, temperature=1, top_k=50, top_p=0.9)

type Models = tuple[Transformer, specdec.Drafter]


def seconds(call: Callable[[], Any]) -> float:
    """The median of three runs of calls made back to back, as the engine makes them."""
    jax.block_until_ready(call())
    times = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready([call() for _ in range(5)])
        times.append((time.perf_counter() - start) / 5)
    return statistics.median(times)


def page_table(
    retention: Retention, batch: int, pages: int, context: int, rng: np.random.Generator
) -> np.ndarray:
    """Shuffled pages where the engine gives them: a state has only those that end a chunk."""
    places, table = np.arange(pages), np.full((batch, pages), -1, np.int32)
    if writes := retention.writes:
        ends_a_chunk = (places + writes) % (CHUNK // PAGE_SIZE) < writes
        places = places[ends_a_chunk | (places + writes >= context // PAGE_SIZE)]
    table[:, places] = rng.permutation(batch * len(places)).reshape(batch, -1)
    return table


class Program:
    """`run(target, drafter, state)`, on requests that have `context` tokens, and noise as cache."""

    def __init__(
        self, run: Callable[..., Any], models: Models, drafts: int, batch: int, context: int
    ):
        pages = (context + ROUNDS * (drafts + 1) + models[1].reach(drafts)) // PAGE_SIZE + 1
        rng = np.random.default_rng(0)
        retentions = {memory.retention for model in models for memory in model.memories}
        self.tables = {one: page_table(one, batch, pages, context, rng) for one in retentions}
        vocab = models[0].config.vocab_size
        self.tokens = rng.integers(vocab, size=(batch, PAGE_SIZE * pages), dtype="i4")
        self.context = context

        def call(weights: Weights, caches: list[KVCache], requests: Requests) -> tuple[Any, Any]:
            cache, draft_cache = (c.replace(page_tables=self.tables) for c in caches)
            state = State(requests, cache, draft_cache, specdec.Policy(), drafts)
            state, info = run(*weights.models, state)
            return [c.replace(page_tables={}) for c in (state.cache, state.draft_cache)], info

        inputs = jax.eval_shape(partial(self._inputs, params=GREEDY), models)
        with record_choices() as choices:
            self._lowered = jax.jit(call, donate_argnums=1).lower(Weights.of(*models), *inputs)
        ran = {(operation, choice.name) for operation, choice in choices if operation in MIXERS}
        assert {name for _, name in ran} == {"mosaic_gpu"}, f"a layer fell back: {ran}"

    def compile(self) -> Self:
        self._compiled = self._lowered.compile(GPU_OPTIONS)
        return self

    def time(self, models: Models, params: specdec.SamplingParams) -> tuple[float, specdec.Info]:
        """The seconds that a call takes, and its result. Each starts from the same requests."""
        weights, (caches, requests) = Weights.of(*models), self._inputs(models, params)

        def call() -> specdec.Info:
            caches[:], info = self._compiled(weights, caches, requests)
            return info

        return seconds(call), jax.device_get(call())

    def _inputs(self, models: Models, params: specdec.SamplingParams) -> tuple[Any, Requests]:
        target, layout, full = models[0], specdec.Layout(), np.ones(len(self.tokens), np.int32)
        pages = {retention: int(table.max()) + 1 for retention, table in self.tables.items()}
        allocate = partial(KVCache.allocate, pages=pages.__getitem__, layout=layout)
        shapes = jax.eval_shape(lambda: [allocate(m.memories, dtype=target.dtype) for m in models])
        row = Settings.of([0] * self.context, params, target.config, target.config.max_length)
        requests = Requests.fresh(*models, self.tokens, Settings.stack([row] * len(full)))
        requests = requests.replace(lengths=full * self.context, status=full * Status.RUNNING)
        return jax.tree.map(lambda x: normal(0, x.shape, x.dtype), shapes), jax.device_put(requests)


def time_rounds(config: DecoderConfig, method: str, batch: int, context: int) -> Measure:
    def build() -> dict[str, Any]:
        target, plain = random_target(config), specdec.Plain()
        whole, free = Forced(random_drafter(method, target), RIGHT), Forced(plain, RIGHT)
        return {"round": (target, whole), "verify": (target, free), "plain": (target, plain)}

    shapes, decode = jax.eval_shape(build), partial(specdec.decode, rounds=ROUNDS)
    drafts = dict.fromkeys(shapes, shapes["round"][1].default_draft_tokens or 5) | {"plain": 0}
    with ThreadPoolExecutor() as threads:  # Each compiles while the next is traced.
        lowered = (Program(decode, shapes[kind], drafts[kind], batch, context) for kind in shapes)
        programs = dict(zip(shapes, threads.map(Program.compile, lowered), strict=True))

    def measure() -> dict[str, float]:
        models = build()

        def one_round(kind: str, params: specdec.SamplingParams = GREEDY) -> float:
            elapsed, log = programs[kind].time(models[kind], params)
            assert (log.added == 1 + min(RIGHT, drafts[kind])).all(), "acceptance was not as forced"
            return elapsed / ROUNDS

        (target, forced), times = models["round"], {kind: one_round(kind) for kind in models}
        whole, sampled = times["round"], one_round("round", SAMPLED)
        floor = floors.round_seconds(target, forced.inner, drafts["round"], batch, context)
        times |= {"draft": whole - times["verify"], "sampling": sampled - whole, "floor": floor}
        figures = {f"{name}_ms": 1e3 * value for name, value in times.items()}
        figures |= {"over_floor": whole / floor, "sampling_adds": sampled / whole - 1}
        figures["breaks_even_at"] = whole / times["plain"]
        return {name: round(value, 3) for name, value in figures.items()}

    return measure


def time_prefill(config: DecoderConfig, length: int, scheme: Scheme | None = None) -> Measure:
    """One prompt, in chunks as large as the engine's, up to its first token."""

    def run(target: Transformer, drafter: specdec.Drafter, state: State) -> tuple[State, Any]:
        starts = np.arange(0, length, PAGE_SIZE).reshape(-1, min(length, CHUNK) // PAGE_SIZE)
        last = starts == starts.max()
        chunks = Chunk(0 * starts, starts, 0 * starts + PAGE_SIZE, last, last)
        return jax.lax.scan(partial(prefill, target, drafter, width=PAGE_SIZE), state, chunks)

    def build() -> Models:
        target = random_target(config)
        return specdec.quantized(target, scheme) if scheme else target, specdec.Plain()

    program = Program(run, jax.eval_shape(build), 0, 1, length).compile()

    def measure() -> dict[str, float]:
        elapsed, info = program.time(build(), GREEDY)
        assert info.tokens[-1, -1, 0] == (program.tokens[0, length - 1] + 1) % config.vocab_size
        if getattr(config.layers[0].attention, "indexer", None):  # The floor is dense attention's.
            return {"ms": round(1e3 * elapsed, 1)}
        unquantised = jax.eval_shape(partial(random_target, config))
        share = floors.prefill_seconds(unquantised, length) / elapsed
        return {"ms": round(1e3 * elapsed, 1), "of_matmul_rate": round(share, 3)}

    return measure


def jobs(models: Iterable[str], batches: Iterable[int], context: int, prompt: int) -> Work:
    work = {}
    for name in models:
        for batch, method in itertools.product(batches or BATCHES.get(name, [1]), METHODS[name]):
            job = partial(time_rounds, MODELS[name], method, batch, context)
            work[f"{name}-{method}-b{batch}"] = job
        work[f"{name}-prefill"] = partial(time_prefill, MODELS[name], prompt)
    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", choices=METHODS)
    parser.add_argument(
        "--batch", type=int, nargs="*", default=[], help="by default, each shape's own"
    )
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--prefill", type=int, default=8192, metavar="TOKENS")
    parser.add_argument("--output", type=Path, help="write the figures here as JSON")
    args = parser.parse_args()
    work = jobs(args.models or METHODS, args.batch, args.context, args.prefill)
    finish(work, take_turns(work), args.output)


if __name__ == "__main__":
    main()

"""Whole steps on an H100, with RANDOM WEIGHTS and FORCED ACCEPTANCE, beside a graph baseline.

    python -m benchmarks.steps [WORK ...] [--output FILE]  # needs torch, nvcc, flashinfer-python

Every target must predict the id after its input, and every round must keep the drafts that it was
made to. A floor is the bytes of each pass's weights and cache, at the card's bandwidth.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

import specdec
from benchmarks import rounds
from benchmarks.attention_shapes import BYTES_PER_SECOND
from benchmarks.rounds import GREEDY, RIGHT, ROUNDS, SAMPLED, Program
from benchmarks.shapes import MODELS, Forced, random_drafter, random_target
from benchmarks.turns import Measure, Work, finish, take_turns
from pallas_kernels.rounding import Scheme
from specdec.drafters.rounded import rounded_drafter
from specdec.families.decoder import DecoderConfig, Transformer
from specdec.layers.config import GQAConfig, LayerConfig, MLPConfig

CONTEXT, DRAFTS, PROMPT = 1024, 5, 8192


def dense(family: str, vocab: int, depth: int, hidden: int, mlp: int, **heads: Any) -> Any:
    layer = LayerConfig(hidden=hidden, attention=GQAConfig(**heads), mlp=MLPConfig(width=mlp))
    return DecoderConfig(
        family=family, vocab_size=vocab, layers=depth * (layer,), max_length=32_768
    )


SMALL = dense("qwen3", 151_936, 28, 1024, 3072, heads=16, kv_heads=8, head_dim=128, qk_norm=True)
MEDIUM = dense("llama", 128_256, 16, 2048, 8192, heads=32, kv_heads=8, head_dim=64)
LARGE = MODELS["qwen3-8b"]


def nbytes(tree: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def pass_bytes(layers: Any, head: Any, tokens: int) -> int:
    cached = sum(heads * width for x in layers for heads, width in x.mixer.cache_spec.values())
    return nbytes((layers, head)) + 2 * cached * tokens


def floor_seconds(target: Transformer, drafter: Any, batch: int) -> float:
    read = pass_bytes(target.layers, target.head, batch * CONTEXT)
    if isinstance(drafter, Forced):
        eagle = drafter.inner
        read += DRAFTS * pass_bytes(eagle.layers, eagle.lm_head, batch * CONTEXT) + nbytes(eagle.fc)
    return read / BYTES_PER_SECOND


def baseline_seconds(target: Transformer, batch: int) -> float:
    from benchmarks import steps_peer  # Only these measurements need torch.

    name = partial(jax.tree_util.keystr, simple=True, separator=".")
    named = {name(p).removesuffix(".value"): x for p, x in jax.tree.leaves_with_path(target)}
    layer = target.config.layers[0]
    step = steps_peer.Step(named, layer.attention, layer.norm_eps, batch, CONTEXT)
    return rounds.seconds(steps_peer.graph(step, 10 * ROUNDS)) / (10 * ROUNDS)


def time_steps(
    config: DecoderConfig, batch: int = 1, scheme: Scheme | None = None, baseline: bool = False
) -> Measure:
    """A plain step, and a round of EAGLE-3: greedy, sampled, and with the drafter in FP8."""

    def build() -> dict[str, Any]:
        target = random_target(config)
        target = specdec.quantized(target, scheme) if scheme else target
        eagle = random_drafter("eagle3", target)
        return {
            "plain": (target, specdec.Plain()),
            "round": (target, Forced(eagle, RIGHT)),
            "fp8_drafter_round": (target, Forced(rounded_drafter(eagle, target, "fp8"), RIGHT)),
        }

    shapes, decode = jax.eval_shape(build), partial(specdec.decode, rounds=ROUNDS)
    drafts = dict.fromkeys(shapes, DRAFTS) | {"plain": 0}
    with ThreadPoolExecutor() as threads:  # Each compiles while the next is traced.
        lowered = (Program(decode, shapes[kind], drafts[kind], batch, CONTEXT) for kind in shapes)
        programs = dict(zip(shapes, threads.map(Program.compile, lowered), strict=True))

    def measure() -> dict[str, float]:
        models, figures = build(), {}

        def one_round(kind: str, params: specdec.SamplingParams = GREEDY) -> float:
            elapsed, log = programs[kind].time(models[kind], params)
            added = 1 + min(RIGHT, drafts[kind])
            assert (log.added == added).all(), "acceptance was not as forced"
            tokens = log.tokens[..., :added].swapaxes(0, 1).reshape(batch, -1)
            assert (np.diff(tokens) % config.vocab_size == 1).all(), "the tokens are wrong"
            return 1e3 * elapsed / ROUNDS

        for kind, pair in models.items():
            taken, floor = one_round(kind), 1e3 * floor_seconds(*pair, batch)
            figures |= {f"{kind}_ms": taken, f"{kind}_over_floor": taken / floor}
        figures["sampled_over_greedy"] = one_round("round", SAMPLED) / figures["round_ms"]
        if baseline:
            figures["baseline_ms"] = 1e3 * baseline_seconds(models["plain"][0], batch)
            figures["plain_over_baseline"] = figures["plain_ms"] / figures["baseline_ms"]
        return {name: round(value, 3) for name, value in figures.items()}

    return measure


def time_first_answer(config: DecoderConfig, cache: str) -> Measure:
    """From loaded weights to an engine's first answer, with a folder as the compilation cache.

    Each use needs its own process: a kernel that is traced a second time gets another cache key.
    """

    def measure() -> dict[str, float]:
        target = random_target(config)
        drafter = jax.block_until_ready(random_drafter("eagle3", target))
        compilation_cache.reset_cache()  # which has found that there is none
        compilation_cache.set_cache_dir(cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        start = time.perf_counter()
        engine = specdec.Engine(target, drafter, batch_size=1, max_length=2 * CONTEXT)
        (result,) = engine.generate([[1, 2, 3]], max_new_tokens=8, temperature=0)
        assert result.token_ids == list(range(4, 12)), "the tokens are wrong"
        return {"seconds": round(time.perf_counter() - start, 1)}

    return measure


def jobs(cache: str) -> Work:
    work = {
        "qwen3-0.6b": partial(time_steps, SMALL, baseline=True),
        "llama-3.2-1b": partial(time_steps, MEDIUM, baseline=True),
        "llama-3.2-1b-b16": partial(time_steps, MEDIUM, 16, baseline=True),
        "qwen3-8b": partial(time_steps, LARGE, baseline=True),
        "qwen3-8b-first-answer": partial(time_first_answer, LARGE, cache),
        "qwen3-8b-first-answer-again": partial(time_first_answer, LARGE, cache),
        "qwen3-8b-prefill": partial(rounds.time_prefill, LARGE, PROMPT),
    }
    schemes: list[Scheme] = ["fp8_block", "int4", "nvfp4"]
    for scheme in schemes:
        work[f"qwen3-8b-{scheme}"] = partial(time_steps, LARGE, scheme=scheme)
        work[f"qwen3-8b-{scheme}-prefill"] = partial(rounds.time_prefill, LARGE, PROMPT, scheme)
    return work


def main() -> None:
    cache = tempfile.TemporaryDirectory()
    parser, work = argparse.ArgumentParser(description=__doc__.splitlines()[0]), jobs(cache.name)
    parser.add_argument("work", nargs="*", choices=work)
    parser.add_argument("--output", type=Path, help="write the figures here as JSON")
    args = parser.parse_args()
    chosen = {name: work[name] for name in args.work or work}
    with cache:
        finish(chosen, take_turns(chosen), args.output)


if __name__ == "__main__":
    main()

"""Whole rounds and prefill at real shapes, with RANDOM WEIGHTS and FORCED ACCEPTANCE, on an H100.

    python -m benchmarks.rounds qwen3-8b eagle3 --batch 1 16
    python -m benchmarks.rounds deepseek-v2-lite mtp --batch 1 16 --prefill 8192

A round's floor is the time to read, at the card's copy rate, what it must: the weights of each of
its passes (of routed experts, the number that uniform routing would pick) and the cache. Its split
comes from differences: `verify` is a round whose drafts cost nothing.
"""

import argparse
import dataclasses
import json
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specdec
from benchmarks.shapes import MODELS, Forced, random_drafter, random_target
from specdec.cache import Cache
from specdec.drafters.dflash import DFlash
from specdec.drafters.head import NeuralDrafter
from specdec.engine.runner import GPU_OPTIONS
from specdec.models.config import GQAConfig, MoEConfig
from specdec.models.transformer import DecoderLayer, Transformer
from specdec.settings import Settings
from specdec.state import Requests, Status

BYTES_A_SECOND, FLOPS = 3.0e12, 798e12
ROUNDS, CALLS, RIGHT = 8, 5, 2
SAMPLED = specdec.SamplingParams(max_new_tokens=4096, temperature=1, top_k=50, top_p=0.9)


def seconds(call: Callable[[], Any]) -> float:
    """The median of three runs of calls made back to back, as the engine makes them."""
    jax.block_until_ready(call())
    times = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready([call() for _ in range(CALLS)])
        times.append((time.perf_counter() - start) / CALLS)
    return statistics.median(times)


def round_seconds(
    target: Transformer, drafter: specdec.Drafter, drafts: int, batch: int, context: int
) -> tuple[float, float]:
    """A greedy round and a sampled one. Every call starts again from `context` tokens."""
    pages = (context + ROUNDS * (drafts + 1) + drafter.reach(drafts)) // 64 + 1
    table = np.random.default_rng(0).permutation(batch * pages).reshape(batch, pages).astype("i4")
    noise = jax.jit(lambda x: jax.random.normal(jax.random.key(0, impl="rbg"), x.shape, x.dtype))
    pools = [
        jax.tree.map(
            noise, Cache.allocate(m.cache_spec, batch * pages, None, specdec.Layout(), target.dtype)
        )
        for m in (target, drafter)
    ]
    leaves, structure = jax.tree.flatten((target, drafter))

    def run(leaves: list[jax.Array], caches: list[Cache], requests: Requests) -> tuple[Any, Any]:
        cache, draft_cache = (cache.replace(page_table=table) for cache in caches)
        state = specdec.State(requests, cache, draft_cache, drafts)
        state, log = specdec.decode(*jax.tree.unflatten(structure, leaves), state, ROUNDS)
        return [c.replace(page_table=None) for c in (state.cache, state.draft_cache)], log.added

    program = jax.jit(run, donate_argnums=1, compiler_options=GPU_OPTIONS)

    def measure(params: specdec.SamplingParams) -> float:
        tokens = np.random.default_rng(0).integers(
            target.config.vocab_size, size=(batch, 64 * pages)
        )
        row = Settings.of([0] * context, params, target.config, target.config.max_length)
        requests = Requests.fresh(
            target, drafter, tokens.astype("i4"), Settings.stack([row] * batch)
        )
        full = jnp.ones(batch, jnp.int32)
        requests = jax.device_put(
            requests.replace(lengths=full * context, status=full * Status.RUNNING)
        )

        def call() -> jax.Array:
            pools[:], added = program(leaves, pools, requests)
            return added

        assert (np.asarray(call()) == 1 + min(RIGHT, drafts)).all(), "acceptance was not as forced"
        return seconds(call) / ROUNDS

    return measure(dataclasses.replace(SAMPLED, temperature=0)), measure(SAMPLED)


def size(tree: Any) -> int:
    return sum(math.prod(x.shape) for x in jax.tree.leaves(tree))


def values_read(layer: DecoderLayer, rows: int, tokens: int) -> float:
    """Of one layer's weights and cache, in a pass of `rows` rows over `tokens` cached tokens."""
    cached = tokens * sum(heads * width for heads, width in layer.self_attn.cache_spec.values())
    if not hasattr(layer.mlp, "experts"):
        return size(layer) + cached
    config = layer.mlp.gate.config
    idle = (1 - config.experts_per_token / config.experts) ** rows
    return size(layer) - idle * size(layer.mlp.experts) + cached


def floor(
    target: Transformer, drafter: NeuralDrafter, drafts: int, batch: int, context: int
) -> float:
    rows, tokens = batch * (drafts + 1), batch * context
    values = sum(values_read(layer, rows, tokens) for layer in target.layers) + target.head.size
    layers = drafter.layers if hasattr(drafter, "layers") else [drafter.layer]
    head, passes = (
        drafter.head(target).size,
        [rows] if isinstance(drafter, DFlash) else [rows] + [batch] * (drafts - 1),
    )
    values += sum(head + sum(values_read(x, n, tokens) for x in layers) for n in passes)
    values += size(drafter) - size(layers) - size(drafter.lm_head)
    return 2 * values / BYTES_A_SECOND


def prefill_share(target: Transformer, length: int) -> float:
    """Of the card's matmul rate. Counts routed experts only, and attention with expanded heads."""
    engine = specdec.Engine(target, batch_size=1, max_length=length + 1, prefix_cache=False)
    prompt = np.random.default_rng(0).integers(target.config.vocab_size, size=length).tolist()
    elapsed, flops = seconds(lambda: engine.generate([prompt], max_new_tokens=1)[0].token_ids), 0.0
    for layer, config in zip(target.layers, target.config.layers, strict=True):
        weights, mlp, attention = float(size(layer)), config.mlp, config.attention
        if isinstance(mlp, MoEConfig):
            weights -= (1 - mlp.experts_per_token / mlp.experts) * size(layer.mlp.experts)
        if isinstance(attention, GQAConfig):
            width = 2 * attention.head_dim
        else:
            width = attention.nope_dim + attention.rope_dim + attention.value_dim
        flops += 2 * weights * length + attention.heads * width * length**2
    return flops / elapsed / FLOPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("method", choices=["eagle3", "dflash", "mtp"])
    parser.add_argument("--batch", type=int, nargs="*", default=[1, 16])
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--layers", type=int, help="keep only this many")
    parser.add_argument("--prefill", type=int, metavar="TOKENS")
    args = parser.parse_args()

    config = MODELS[args.model]
    target = random_target(dataclasses.replace(config, layers=config.layers[: args.layers]))
    drafter = random_drafter(args.method, target)
    drafts = drafter.default_draft_tokens or 5
    for batch in args.batch:
        shape = batch, args.context
        plain, _ = round_seconds(target, specdec.Plain(), 0, *shape)
        verify, _ = round_seconds(target, Forced(specdec.Plain(), RIGHT), drafts, *shape)
        whole, sampled = round_seconds(target, Forced(drafter, RIGHT), drafts, *shape)
        times = {"plain": plain, "verify": verify, "draft": whole - verify, "round": whole}
        figures = {f"{name}_ms": 1e3 * value for name, value in times.items()}
        figures["round_over_floor"] = whole / floor(target, drafter, drafts, *shape)
        figures |= {"sampling_adds": sampled / whole - 1, "breaks_even_at": whole / plain}
        print(
            json.dumps({"batch": batch} | {k: round(v, 3) for k, v in figures.items()}), flush=True
        )
    if args.prefill:
        print(json.dumps({"prefill_share": round(prefill_share(target, args.prefill), 3)}))


if __name__ == "__main__":
    main()

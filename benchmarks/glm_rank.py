"""One of eight ranks' share of a GLM-5.2 round at 81,920 tokens, on one card.

RANDOM WEIGHTS, FORCED ACCEPTANCE, COLLECTIVES LEFT OUT. The rank has its own slices of the weights
and its own pages, and runs the library's context-parallel code, in which each collective gives
what it would if the other ranks had sent the same as this one.

    python -m benchmarks.glm_rank [--layers 78] [--cache-dtype fp8] [--output FILE]
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import specdec
from benchmarks import glm
from benchmarks.attention_shapes import BYTES_PER_SECOND
from benchmarks.rounds import seconds
from benchmarks.shapes import Forced, normal
from benchmarks.turns import Measure
from pallas_kernels import quantize
from specdec.drafters.mtp import MTP
from specdec.engine.programs import Weights
from specdec.families.decoder import Transformer
from specdec.memory.kv_cache import KVCache
from specdec.parallel.layout import Axes
from specdec.parallel.matrices import is_quantized
from specdec.policy.settings import Settings
from specdec.round.compiling import GPU_OPTIONS
from specdec.round.state import Requests, State, Status

ROUNDS, RIGHT = 8, 3


def _gathered(tree: Any, axis_name: str, *, axis: int, tiled: bool) -> Any:
    """Integers are positions. The other ranks offer their own that are next to this one's."""

    def part(x: Array, rank: int) -> Array:
        return abs(x - rank) if x.dtype == jnp.int32 else x

    ranks = range(glm.RANKS)
    return jax.tree.map(lambda x: jnp.concatenate([part(x, r) for r in ranks], axis), tree)


_ALONE = {
    "axis_index": lambda name, of_kernel=jax.lax.axis_index: 0 if name == "cp" else of_kernel(name),
    "all_gather": _gathered,
    "all_to_all": lambda x, axis_name, split, joined: jnp.moveaxis(x, split, joined),
}


class FirstRank(specdec.Layout):
    """The layout that the first context-parallel rank sees, when no other is there."""

    def size(self, axes: Axes) -> int:
        return glm.RANKS if axes == "cp" else 1

    def split(self, count: int) -> Axes:
        return None  # The matrices are slices already.

    def with_cp(self, tp: str | None, count: int) -> Axes:
        return "cp"

    def shard_map(self, local: Callable, in_specs: Any, out_specs: Any) -> Callable:
        return mock.patch.multiple(jax.lax, **_ALONE)(lambda *args: local(*args))


def random_models(keys: dict[str, Any]) -> tuple[Transformer, MTP]:
    """As in `benchmarks.shapes`, the target predicts the id after its input."""

    def drawn(seed: int, like: Any) -> Any:
        if len(like.shape) == 1:
            return jnp.ones(like.shape, like.dtype)
        weight = normal(seed, like.shape, like.dtype, 0.02)
        return jax.block_until_ready(quantize(weight, "nvfp4") if is_quantized(like) else weight)

    leaves, structure = jax.tree.flatten(glm.abstract_models(keys), is_leaf=is_quantized)
    target, drafter = structure.unflatten(map(drawn, range(len(leaves)), leaves))
    target.embed_tokens.weight[...] = 512 * jnp.roll(target.head, -1, axis=0)
    return target, drafter


def random_state(target: Transformer, drafter: MTP, context: int, layout: FirstRank) -> State:
    """One request with `context` tokens, whose cache is noise."""
    config, alone = target.config, specdec.Layout(**vars(layout))
    pages = (context + (ROUNDS + 1) * (glm.DRAFTS + 1)) // layout.page_tokens + 1

    def cache(model: Any) -> KVCache:
        empty = KVCache.allocate(model.memories, lambda _: pages, alone, target.dtype)
        noise = jax.tree.map(lambda x: normal(0, x.shape, target.dtype).astype(x.dtype), empty)
        return noise.replace(layout=layout)

    params = specdec.SamplingParams(max_new_tokens=4096)
    settings = Settings.stack([Settings.of([0] * context, params, config, config.max_length)])
    tokens = jnp.zeros((1, pages * layout.page_tokens), jnp.int32)
    requests = Requests.fresh(target, drafter, tokens, settings)
    seed = jnp.arange(drafter.config.seed_size)[None]
    requests = requests.replace(
        lengths=jnp.int32([context]),
        status=jnp.int32([Status.RUNNING]),
        carry=requests.carry._replace(seed=seed),
    )
    return State(requests, cache(target), cache(drafter), specdec.Policy(), glm.DRAFTS)


def bytes_read(target: Transformer, drafter: MTP, context: int, entry_bytes: int) -> float:
    """The least that a round reads on this rank; of experts, those that uniform routing picks."""

    def size(tree: Any) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    def layer(one: Any, rows: int, selects: bool) -> float:
        widths = {name: entry.width for name, entry in one.self_attn.cache_spec.items()}
        numbers = min(rows * drafter.config.seed_size, context) * widths["latents"]
        numbers += selects * context * widths.get("index_keys", 0)
        idle = 0 if selects else size(one.self_attn.indexer)
        if hasattr(one.mlp, "experts"):
            config = one.mlp.gate.config
            idle += (1 - config.experts_per_token / config.experts) ** rows * size(one.mlp.experts)
        return size(one) - idle + entry_bytes * numbers / glm.RANKS

    rows, ends = glm.DRAFTS + 1, size((drafter.eh_proj, target.lm_head))
    verify = sum(layer(one, rows, True) for one in target.layers) + size(target.lm_head)
    steps = (glm.DRAFTS - 1) * (layer(drafter.layer, 1, False) + ends)
    return verify + steps + layer(drafter.layer, rows, True) + ends


def prepare(keys: dict[str, Any], context: int, cache_dtype: Any = None) -> Measure:
    keys, layout = glm.one_ranks(keys, glm.RANKS), FirstRank(cache_dtype=cache_dtype)

    def inputs(target: Transformer, drafter: MTP) -> tuple[Weights, State, Requests]:
        state = random_state(target, drafter, context, layout)
        weights = Weights.of(target, Forced(drafter, RIGHT))
        return weights, state.replace(requests=None), jax.device_put(state.requests)

    def rounds(weights: Weights, state: State, requests: Requests) -> tuple[State, specdec.Info]:
        state, info = specdec.decode(*weights.models, state.replace(requests=requests), ROUNDS)
        return state.replace(requests=None), info

    shapes = jax.eval_shape(inputs, *glm.abstract_models(keys))
    lowered = jax.jit(rounds, donate_argnums=1).lower(*shapes)
    program = lowered.compile(GPU_OPTIONS if jax.default_backend() == "gpu" else None)

    def measure() -> dict[str, float]:
        weights, state, requests = inputs(*(models := random_models(keys)))

        def call() -> specdec.Info:
            nonlocal state
            state, info = program(weights, state, requests)
            return info

        elapsed, info = seconds(call) / ROUNDS, call()
        assert (np.asarray(info.added) == 1 + RIGHT).all(), "acceptance was not as forced"
        assert not info.fell_back.any(), "a draft step ran the indexer"
        read = bytes_read(*models, context, 1 if cache_dtype else 2)
        floor = read / BYTES_PER_SECOND
        return {"bytes": round(read), "floor_ms": 1e3 * floor, "round_ms": 1e3 * elapsed}

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=glm.CONFIG["num_hidden_layers"])
    parser.add_argument("--cache-dtype", choices=["fp8"])
    parser.add_argument("--output", type=Path, help="write the figures here as JSON")
    args = parser.parse_args()
    keys = glm.CONFIG | {"num_hidden_layers": args.layers}
    figures = prepare(keys, glm.CONTEXT, args.cache_dtype)()
    setting = {"layers": args.layers, "cache_dtype": args.cache_dtype}
    print(text := json.dumps({"device": jax.devices()[0].device_kind, **setting, **figures}))
    if args.output:
        args.output.write_text(text + "\n")


if __name__ == "__main__":
    main()

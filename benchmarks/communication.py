"""Reads from a compiled context-parallel round how many bytes each device holds and sends.

Nothing runs or is allocated: the weights are abstract, so GLM-5.2's shapes fit any machine.

    python -m benchmarks.communication [--layers 78] [--cp 8] [--tp 1] [--context 81920]
"""

import argparse
import collections
import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import specdec
from benchmarks import glm
from specdec.memory.kv_cache import KVCache
from specdec.parallel.matrices import divided
from specdec.parallel.weights import shard_weights
from specdec.policy.settings import Settings
from specdec.round.state import Requests

_COLLECTIVE = r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\S*\("

type Round = tuple[specdec.Target, specdec.Drafter, specdec.State]


class Sent(NamedTuple):
    """One result of a collective, on one device."""

    kind: str
    shape: tuple[int, ...]
    bytes: int


class Traffic(NamedTuple):
    """On one device. A collective in a loop or a branch is listed once."""

    weights: int
    cache: int
    collectives: list[list[Sent]]

    @property
    def sent(self) -> int:
        return sum(one.bytes for results in self.collectives for one in results)


def collectives_in(program: str) -> list[list[Sent]]:
    """The results of each collective in a compiled program's text."""

    def sent(kind: str, bits: str, dims: str) -> Sent:
        shape = tuple(int(n) for n in dims.split(",") if n)
        return Sent(kind, shape, math.prod(shape) * int(bits or 8) // 8)

    return [
        [sent(kind, *array) for array in re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", results)]
        for results, kind in re.findall(_COLLECTIVE, program)
    ]


def abstract_round(
    target: specdec.Target,
    drafter: specdec.Drafter,
    layout: specdec.Layout,
    context: int,
    draft_tokens: int,
) -> Round:
    """The arguments of `step` for one request with room for `context` tokens, in their places."""
    pages = -(-context // layout.page_tokens)
    settings = Settings.stack([Settings.of([0], specdec.SamplingParams(), target.config, 2)])

    def build(target: specdec.Target, drafter: specdec.Drafter) -> specdec.State:
        tokens = jnp.zeros((1, pages * layout.page_tokens), jnp.int32)
        cache, draft_cache = (
            KVCache.allocate(model.memories, lambda _: pages, layout, target.dtype)
            for model in (target, drafter)
        )
        requests = Requests.fresh(target, drafter, tokens, settings)
        state = specdec.State(requests, cache, draft_cache, specdec.Policy(), draft_tokens)
        return state.placed()

    def put(weight: Any, sharding: jax.NamedSharding) -> Any:
        def placed(x: Any, spec: jax.P) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.sharding(spec))

        return jax.tree.map(placed, *divided(weight, layout.mesh, sharding.spec))

    models = shard_weights((target, drafter), layout, put)
    return *models, jax.jit(build).lower(*models).compile().out_info


def held(tree: Any) -> int:
    """Its bytes on one device."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def measure(target: specdec.Target, drafter: specdec.Drafter, state: specdec.State) -> Traffic:
    """Compiles one round."""
    program = jax.jit(specdec.step, donate_argnums=2).lower(target, drafter, state).compile()
    return Traffic(
        weights=held((target, drafter)),
        cache=held((state.cache, state.draft_cache)),
        collectives=collectives_in(program.as_text()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"layers": glm.CONFIG["num_hidden_layers"], "cp": glm.RANKS, "tp": 1}
    for name, default in (defaults | {"context": glm.CONTEXT}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.cp * args.tp)
    jax.config.update("jax_disable_most_optimizations", True)

    models = glm.abstract_models(glm.CONFIG | {"num_hidden_layers": args.layers})
    layout = specdec.Layout(mesh=specdec.make_mesh(cp=args.cp, tp=args.tp))
    traffic = measure(*abstract_round(*models, layout, args.context, glm.DRAFTS))
    print(f"on each device: {traffic.weights:,} bytes of weights, {traffic.cache:,} of cache")
    counts = collections.Counter(map(tuple, traffic.collectives))
    print("count  bytes each  collective")
    for results, count in counts.most_common():
        shapes = " ".join(dict.fromkeys(str(list(one.shape)) for one in results))
        print(f"{count:5} {sum(one.bytes for one in results):11,}  {results[0].kind} {shapes}")
    print(f"{counts.total():5} {traffic.sent:11,}  in all")


if __name__ == "__main__":
    main()

"""Reads from a compiled context-parallel round how many bytes each device holds and sends.

Nothing runs: the weights are abstract, so DeepSeek-V3's attention shapes fit any machine.

    python -m benchmarks.communication
"""

import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P

import specdec
from specdec.drafters.head import VocabConfig
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.families.decoder import DecoderConfig, Transformer
from specdec.layers.config import LayerConfig, MLAConfig, MLPConfig
from specdec.memory.kv_cache import KVCache
from specdec.policy.settings import Settings
from specdec.round.state import Requests

_COLLECTIVE = r"= (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\S*\("


class Traffic(NamedTuple):
    """Bytes on one device. A collective counts as its result, and only once if in a loop."""

    cache: int
    collectives: list[int]


def collective_bytes(program: str) -> list[int]:
    """The size of each collective's result in a compiled program's text."""
    return [
        sum(
            math.prod(int(n) for n in dims.split(",") if n) * int(bits or 8) // 8
            for bits, dims in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
        )
        for result in re.findall(_COLLECTIVE, program)
    ]


def measure(
    target: Transformer, drafter: specdec.Drafter, ranks: int, context: int, draft_tokens: int = 5
) -> Traffic:
    """Compiles one round of one request that has room for `context` tokens."""
    layout = specdec.Layout(mesh=specdec.make_mesh(cp=ranks))
    pages = context // layout.page_tokens

    def build(target: Transformer, drafter: specdec.Drafter) -> specdec.State:
        settings = Settings.stack([Settings.of([0], specdec.SamplingParams(), target.config, 2)])
        requests = Requests.fresh(target, drafter, jnp.zeros((1, context), jnp.int32), settings)
        cache, draft_cache = (
            KVCache.allocate(model.memories, lambda _: pages, layout, target.dtype)
            for model in (target, drafter)
        )
        return specdec.State(requests, cache, draft_cache, specdec.Policy(), draft_tokens)

    def placed(path: jax.tree_util.KeyPath, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = P("dp", "cp") if "stored" in jax.tree_util.keystr(path) else P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.sharding(spec))

    arguments = target, drafter, jax.eval_shape(build, target, drafter)
    program = jax.jit(specdec.step).lower(*jax.tree.map_with_path(placed, arguments)).compile()
    # The pools are the program's only three-dimensional results with the page count in front.
    results = re.search(r"entry_computation_layout=\{.*?->(.*)", program.as_text())
    assert results is not None
    pools = re.findall(rf"[a-z]+(\d+)\[{pages},(\d+),(\d+)\]", results[1])
    cache = sum(pages * int(bits) // 8 * int(rows) * int(width) for bits, rows, width in pools)
    return Traffic(cache, collective_bytes(program.as_text()))


def deepseek_v3(layers: int) -> tuple[Transformer, MTP]:
    """Its attention and width in bfloat16. The MLPs, which need no communication, are small."""
    attention = MLAConfig(
        heads=128, q_rank=1536, kv_rank=512, nope_dim=128, rope_dim=64, value_dim=128
    )
    layer = LayerConfig(hidden=7168, attention=attention, mlp=MLPConfig(width=128))
    config = DecoderConfig(
        family="deepseek_v3", vocab_size=1024, layers=(layer,) * layers, max_length=2**21
    )
    head = MTPConfig(layer=layer, vocab=VocabConfig(size=1024))
    return jax.eval_shape(
        lambda: (
            Transformer(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16),
            MTP(head, rngs=nnx.Rngs(0), dtype=jnp.bfloat16),
        )
    )


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    print("layers  ranks   context  cache a device  collectives    their bytes")
    for layers, ranks, context in [
        (1, 2, 2**16), (1, 4, 2**16), (1, 8, 2**16), (1, 8, 2**20), (2, 8, 2**20)
    ]:  # fmt: skip
        cache, sizes = measure(*deepseek_v3(layers), ranks, context)
        print(f"{layers:6} {ranks:6} {context:9} {cache:15} {len(sizes):12} {sum(sizes):14}")


if __name__ == "__main__":
    main()

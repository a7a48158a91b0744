"""The least time in which an H100 could run a round or a prefill."""

import math
from functools import partial
from typing import Any

import jax

from benchmarks.attention_shapes import BYTES_PER_SECOND, FLOPS
from specdec.drafters.dflash import DFlash
from specdec.drafters.head import NeuralDrafter
from specdec.families.decoder import Transformer
from specdec.layers.config import DeltaNetConfig, GQAConfig, MoEConfig
from specdec.layers.decoder import DecoderLayer
from specdec.memory.gated_delta import GatedDelta


def size(tree: Any) -> int:
    return sum(math.prod(x.shape) for x in jax.tree.leaves(tree))


def values_read(layer: DecoderLayer, rows: int, batch: int, context: int) -> float:
    """The 16-bit values of one layer's weights and memory, in a pass of `rows` rows."""
    if isinstance(spec := layer.mixer.cache_spec, GatedDelta):  # once, and in float32
        cached = 2 * batch * spec.value_heads * spec.key_width * spec.value_width
    else:
        cached = batch * context * sum(heads * width for heads, width in spec.values())
    if not hasattr(layer.mlp, "experts"):
        return size(layer) + cached
    config = layer.mlp.gate.config
    idle = (1 - config.experts_per_token / config.experts) ** rows
    return size(layer) - idle * size(layer.mlp.experts) + cached


def round_seconds(
    target: Transformer, drafter: NeuralDrafter, drafts: int, batch: int, context: int
) -> float:
    """To read the cache and each pass's weights; of experts, those that uniform routing picks."""
    rows, read = batch * (drafts + 1), partial(values_read, batch=batch, context=context)
    values = sum(read(layer, rows) for layer in target.layers) + target.head.size
    layers = drafter.layers if hasattr(drafter, "layers") else [drafter.layer]
    head, passes = (
        drafter.head(target).size,
        [rows] if isinstance(drafter, DFlash) else [rows] + [batch] * (drafts - 1),
    )
    values += sum(head + sum(read(x, n) for x in layers) for n in passes)
    values += size(drafter) - size(layers) - size(drafter.lm_head)
    return 2 * values / BYTES_PER_SECOND


def prefill_seconds(target: Transformer, length: int) -> float:
    """At the matmul rate. Counts routed experts only, heads expanded, and no delta rule."""
    flops = 0.0
    for layer, config in zip(target.layers, target.config.layers, strict=True):
        weights, mlp, attention = float(size(layer)), config.mlp, config.attention
        if isinstance(mlp, MoEConfig):
            weights -= (1 - mlp.experts_per_token / mlp.experts) * size(layer.mlp.experts)
        flops += 2 * weights * length
        if isinstance(attention, DeltaNetConfig):
            continue
        if isinstance(attention, GQAConfig):
            width = 2 * attention.head_dim
        else:
            width = attention.nope_dim + attention.rope_dim + attention.value_dim
        flops += attention.heads * width * length**2
    return flops / FLOPS

"""Which weights are split over the ranks, and along which of their own axes."""

from collections.abc import Callable

import jax
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.quantized import Matrix
from specdec.parallel.experts import ExpertSplit
from specdec.parallel.layout import Layout
from specdec.parallel.matrices import is_quantized, put_matrix

_SPLIT_OUTPUTS = {
    *("q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj"),
    *("in_proj_qkv", "in_proj_z", "in_proj_qkvz"),
    *("gate_proj", "up_proj", "gate_up_proj", "embed_tokens", "lm_head"),
}
_SPLIT_INPUTS = {"o_proj", "out_proj", "down_proj"}


def weight_sharding(
    layout: Layout, path: str, shape: tuple[int, ...], heads: int | None = None
) -> NamedSharding | None:
    """Where the weight at a dotted `path` goes. Ranks that cannot share it evenly each have it.

    Args:
        heads: How many runs of its outputs there are, if a run must stay on one rank.
    """
    names = set(path.split("."))
    outputs = bool(names & _SPLIT_OUTPUTS)
    if len(shape) < 2 or not (outputs or names & _SPLIT_INPUTS):
        return layout.sharding(P())
    size = shape[-2] if outputs else shape[-1]
    if "experts" in names and len(shape) == 3:
        split = ExpertSplit.of(layout, shape[0], size // (1 + ("gate_up_proj" in names)))
        return layout.sharding(split.wide if outputs else split.narrow)
    axes, stack = layout.split(heads or size), [None] * (len(shape) - 2)
    return layout.sharding(P(*stack, axes, None) if outputs else P(*stack, None, axes))


def shard_weights[M](model: M, layout: Layout, put: Callable[..., Matrix] = put_matrix) -> M:
    """Spreads a model over the mesh, by `put(weight, sharding)`. What is in place does not move."""
    if layout.mesh is None:
        return model
    by_heads = {
        id(weight): heads
        for _, module in nnx.iter_graph(model)
        for matrix, heads in getattr(module, "read_by_heads", ())
        for weight in jax.tree.leaves(matrix, is_leaf=is_quantized)
    }

    def place(path: jax.tree_util.KeyPath, weight: Matrix) -> Matrix:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        heads = by_heads.get(id(weight))
        return put(weight, weight_sharding(layout, name, weight.shape, heads))

    return jax.tree.map_with_path(place, model, is_leaf=is_quantized)

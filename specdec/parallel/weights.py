"""Tensor parallelism: which weights are split over the "tp" axis, and along which of their own."""

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from specdec.parallel.layout import Layout

_SPLIT_OUTPUTS = {
    *("q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj"),
    *("gate_proj", "up_proj", "embed_tokens", "lm_head"),
}
_SPLIT_INPUTS = {"o_proj", "down_proj"}


def weight_sharding(layout: Layout, path: str, shape: tuple[int, ...]) -> NamedSharding | None:
    """Where the weight at a dotted `path` goes. One that does not divide evenly is replicated."""
    names = set(path.split("."))
    spec: list[str | None] = [None] * len(shape)
    if len(shape) > 1 and names & (_SPLIT_OUTPUTS | _SPLIT_INPUTS):
        axis = -2 if names & _SPLIT_OUTPUTS else -1
        spec[axis] = layout.axis("tp", dividing=shape[axis])
    return layout.sharding(P(*spec))


def shard_weights[M](model: M, layout: Layout) -> M:
    """Spreads a model over the mesh. Weights that are already in place do not move."""

    def place(path: jax.tree_util.KeyPath, weight: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return jax.device_put(weight, weight_sharding(layout, name, weight.shape))

    return model if layout.mesh is None else jax.tree.map_with_path(place, model)

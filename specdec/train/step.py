"""One training step, for any loss and any optax optimiser."""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx, struct
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from specdec.drafters.head import NeuralDrafter
from specdec.families.target import Target
from specdec.train.batches import Batch
from specdec.train.losses import Loss, Metrics

# An embedding stays the target's, as engines that load a drafter often share the two. An
# indexer gets no gradient, so an optimiser could only decay it.
_FROZEN = nnx.Any(nnx.PathContains("embed_tokens"), nnx.PathContains("indexer"))
_TRAINED = nnx.All(nnx.Param, nnx.Not(_FROZEN))


class TrainState(struct.PyTreeNode):
    """The drafter, with float32 weights, and how far its training has come."""

    drafter: NeuralDrafter
    optimizer_state: optax.OptState
    step: Int[Array, ""]

    @classmethod
    def create(cls, drafter: NeuralDrafter, optimizer: optax.GradientTransformation) -> Self:
        @jax.jit
        def build(drafter: NeuralDrafter) -> Any:
            drafter = cast(drafter, jnp.float32)
            weights = nnx.to_pure_dict(nnx.state(drafter, _TRAINED))
            return cls(drafter, optimizer.init(weights), jnp.int32(0))

        return build(drafter)


@partial(jax.jit, static_argnames=("loss", "optimizer"))
def train_step(
    state: TrainState,
    target: Target,
    batch: Batch,
    *,
    loss: Loss,
    optimizer: optax.GradientTransformation,
) -> tuple[TrainState, Metrics]:
    """Takes one step, computing in the target's type. It is data-parallel if `batch` is sharded.

    It compiles once for each `loss` and `optimizer`, so build those outside the loop.
    """
    graph, trained, *frozen = nnx.split(state.drafter, _TRAINED, ...)

    def drafter_with(weights: Any) -> NeuralDrafter:
        return nnx.merge(graph, weights, *frozen, copy=True)

    def objective(weights: Any) -> tuple[Array, Metrics]:
        return loss(cast(drafter_with(weights), target.dtype), target, batch)

    weights = nnx.to_pure_dict(trained)
    gradients, metrics = jax.grad(objective, has_aux=True)(weights)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, weights)
    drafter = drafter_with(optax.apply_updates(weights, updates))
    return TrainState(drafter, optimizer_state, state.step + 1), metrics


@partial(jax.jit, static_argnames="dtype")
def cast[D: NeuralDrafter](drafter: D, dtype: DTypeLike) -> D:
    """The drafter with its weights in `dtype`. A router's correction bias stays float32."""

    def convert(path: jax.tree_util.KeyPath, x: Array) -> Array:
        kept = "correction_bias" in jax.tree_util.keystr(path) or x.dtype == jnp.int32
        return x if kept else x.astype(dtype)

    return jax.tree.map_with_path(convert, drafter)


def default_optimizer(learning_rate: float, steps: int) -> optax.GradientTransformation:
    """Muon for matrices and Adam for the rest, warmed up for 3% of `steps`, then down to 0."""

    def build(peak: Array, steps: Array) -> optax.GradientTransformation:
        def rate(step: Any) -> Array:
            rising, falling = (step + 1) / (0.03 * steps), (steps - step) / (0.97 * steps)
            return peak * jnp.clip(jnp.minimum(rising, falling), 0, 1)

        muon = optax.contrib.muon(rate, weight_decay=0.1, consistent_rms=0.2)
        return optax.chain(optax.clip_by_global_norm(1.0), muon)

    # As state, not constants, they leave a sweep's runs one entry in JAX's compilation cache.
    return optax.inject_hyperparams(build)(float(learning_rate), float(steps))

"""One training step, for any loss and any optax optimiser."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx, struct
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from specdec.drafters.base import Drafter
from specdec.drafters.head import NeuralDrafter
from specdec.errors import SpecdecError
from specdec.families.target import Target
from specdec.layers.indexer import Indexer
from specdec.layers.moe import Router
from specdec.layers.quantization import dequantized
from specdec.round.compiling import training_options
from specdec.train.batches import Batch
from specdec.train.losses import Loss, Metrics


class TrainState(struct.PyTreeNode):
    """The drafter, with float32 weights, and how far its training has come.

    >>> from specdec.testing import tiny_drafter, tiny_target
    >>> drafter = tiny_drafter("eagle", tiny_target())
    >>> int(TrainState.create(drafter, optax.sgd(0.1)).step)
    0
    """

    drafter: Any
    optimizer_state: optax.OptState
    step: Int[Array, ""]

    @classmethod
    @partial(jax.jit, static_argnames=("cls", "optimizer"))
    def create(cls, drafter: Drafter, optimizer: optax.GradientTransformation) -> Self:
        drafter = cast(dequantized(drafter), jnp.float32)
        if not (weights := nnx.to_pure_dict(nnx.state(drafter, _trained(drafter)))):
            raise SpecdecError(f"{type(drafter).__name__} has no nnx.Param to train")
        return cls(drafter, optimizer.init(weights), jnp.int32(0))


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

    >>> from specdec import testing, train
    >>> class Shrinking(Drafter):
    ...     def __init__(self):
    ...         self.weight = nnx.Param(jnp.float32(3))
    >>> def loss(drafter, target, batch):
    ...     return drafter.weight[...] ** 2
    >>> examples = [train.Example.of([1], [2, 3])]
    >>> batch = next(train.batches(examples, batch_size=1, length=4, anchors=1))
    >>> state = TrainState.create(Shrinking(), sgd := optax.sgd(0.25))
    >>> state, metrics = train_step(state, testing.tiny_target(), batch, loss=loss, optimizer=sgd)
    >>> float(metrics.loss), float(state.drafter.weight[...])
    (9.0, 1.5)
    """
    graph, trained, *frozen = nnx.split(state.drafter, _trained(state.drafter), ...)

    def drafter_with(weights: Any) -> Drafter:
        return nnx.merge(graph, weights, *frozen, copy=True)

    def objective(weights: Any) -> tuple[Array, Metrics]:
        found = loss(cast(drafter_with(weights), target.dtype), target, batch)
        return found if isinstance(found, tuple) else (found, Metrics(found, jnp.zeros(0)))

    weights = nnx.to_pure_dict(trained)
    (value, metrics), gradients = jax.value_and_grad(objective, has_aux=True)(weights)
    # Line searches, and schedules that watch the loss, ask for more than the gradients.
    more = {"value": value, "grad": gradients, "value_fn": lambda weights: objective(weights)[0]}
    update = optax.with_extra_args_support(optimizer).update
    updates, optimizer_state = update(gradients, state.optimizer_state, weights, **more)
    drafter = drafter_with(optax.apply_updates(weights, updates))
    return TrainState(drafter, optimizer_state, state.step + 1), metrics


@cache
def compiled_step(platform: str) -> Callable[..., tuple[TrainState, Metrics]]:
    """`train_step`, with the compiler's options for a platform."""
    options = training_options(platform)
    return jax.jit(train_step, static_argnames=("loss", "optimizer"), compiler_options=options)


@partial(jax.jit, static_argnames="dtype")
def cast[D: Drafter](drafter: D, dtype: DTypeLike) -> D:
    """The drafter with its parameters in `dtype`. A router's stay float32, as in every model."""
    routers = [module for _, module in nnx.iter_graph(drafter) if isinstance(module, Router)]
    graph, weights, *kept = nnx.split(drafter, _parameters(drafter, but=routers), ...)
    return nnx.merge(graph, jax.tree.map(lambda x: x.astype(dtype), weights), *kept, copy=True)


def _trained(drafter: Drafter) -> nnx.filterlib.Filter:
    frozen: list[Any] = []
    for _, module in nnx.iter_graph(drafter):
        if isinstance(module, Indexer):  # it gets no gradient, so an optimiser could only decay it
            frozen.append(module)
        elif isinstance(module, NeuralDrafter) and module.embed_tokens is not None:
            frozen.append(module.embed_tokens)  # engines that load it often use the target's
    return _parameters(drafter, but=frozen)


def _parameters(drafter: Drafter, but: list[Any]) -> nnx.filterlib.Filter:
    """Selects the parameters outside some of the drafter's modules."""
    paths = [path for path, x in nnx.iter_graph(drafter) if any(x is one for one in but)]
    return nnx.All(nnx.Param, lambda path, _: all(path[: len(one)] != one for one in paths))


@lru_cache(maxsize=16)  # the same object, so that a second run traces nothing again
def default_optimizer(learning_rate: float, steps: int) -> optax.GradientTransformation:
    """Muon for matrices and Adam for the rest, warmed up for 3% of `steps`, then down to 0."""

    def build(peak: Array, steps: Array) -> optax.GradientTransformation:
        def rate(step: Any) -> Array:
            rising, falling = (step + 1) / (0.03 * steps), (steps - step) / (0.97 * steps)
            return peak * jnp.clip(jnp.minimum(rising, falling), 0, 1)

        muon = optax.contrib.muon(
            rate, weight_decay=0.1, consistent_rms=0.2, muon_weight_dimension_numbers=_matrices
        )
        return optax.chain(optax.clip_by_global_norm(1.0), muon)

    # As state, not constants, they leave a sweep's runs one entry in JAX's compilation cache.
    return optax.inject_hyperparams(build)(float(learning_rate), float(steps))


def _matrices(weights: Any) -> Any:
    """Muon's weights. A codebook has a row for every token, and a step reads few of them."""

    def axes(path: jax.tree_util.KeyPath, weight: Array) -> Any:
        is_matrix = weight.ndim == 2 and "_codebook" not in jax.tree_util.keystr(path)
        return optax.contrib.MuonDimensionNumbers() if is_matrix else None

    return jax.tree.map_with_path(axes, weights)

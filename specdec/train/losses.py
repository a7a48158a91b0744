"""The losses: plain functions of `(drafter, target, batch)`. Labels are the target's own odds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from specdec.drafters.dflash import DFlash
from specdec.drafters.dspark import DSpark
from specdec.drafters.head import NeuralDrafter
from specdec.drafters.recurrent import RecurrentDrafter
from specdec.families.target import Target
from specdec.layers.linear import project
from specdec.train.batches import Batch
from specdec.train.forward import States, at, block_states, run_target, unrolled_states

LOGITS_AT_ONCE = 2**28
"""A loss works through the anchors in chunks of at most this many logits."""


class Metrics(NamedTuple):
    """`accuracy` is how often each draft's likeliest token is the target's likeliest.

    >>> Metrics(loss=jnp.float32(2), accuracy=jnp.array([0.5, 0.25])).accuracy.tolist()
    [0.5, 0.25]
    """

    loss: Float[Array, ""]
    accuracy: Float[Array, "drafts"]


type Loss = Callable[[Any, Target, Batch], Array | tuple[Array, Metrics]]


def recurrent_loss(
    drafter: RecurrentDrafter,
    target: Target,
    batch: Batch,
    *,
    steps: int = 5,
    temperature: float = 1.0,
) -> tuple[Array, Metrics]:
    """EAGLE-3's training-time test and MTP's recursive steps, which are one computation.

    Args:
        drafter: In the target's type.
        target: Frozen.
        batch: From `batches`.
        steps: Drafts from each anchor. Gradients flow from each to those before it.
        temperature: Of the labels. Below 1 it favours greedy decoding over sampling.

    >>> from specdec import testing, train
    >>> drafter = testing.tiny_drafter("eagle3", target := testing.tiny_target())
    >>> examples = [train.Example.of([1], [2, 3])]
    >>> batch = next(train.batches(examples, batch_size=1, length=4, anchors=1))
    >>> jax.eval_shape(recurrent_loss, drafter, target, batch)[1].accuracy.shape
    (5,)
    """
    out = run_target(target, batch, drafter.taps)
    states = unrolled_states(drafter, target, batch, out.features, steps)
    return _distil(drafter, target, batch, states, out.hidden, temperature)


def dflash_loss(
    drafter: DFlash, target: Target, batch: Batch, *, temperature: float = 1.0
) -> tuple[Array, Metrics]:
    """DFlash's anchored blocks. The arguments are as in `recurrent_loss`.

    >>> from specdec import testing, train
    >>> drafter = testing.tiny_drafter("dflash", target := testing.tiny_target(), block_size=4)
    >>> examples = [train.Example.of([1], [2, 3])]
    >>> batch = next(train.batches(examples, batch_size=1, length=4, anchors=1))
    >>> jax.eval_shape(dflash_loss, drafter, target, batch)[1].accuracy.shape
    (3,)
    """
    out = run_target(target, batch, drafter.taps)
    states = block_states(drafter, target, batch, out.features)
    return _distil(drafter, target, batch, states, out.hidden, temperature)


def dspark_loss(
    drafter: DSpark, target: Target, batch: Batch, *, temperature: float = 1.0
) -> tuple[Array, Metrics]:
    """0.1 × cross-entropy + 0.9 × L1 distance + the confidence head's error, by exp(-draft / 4).

    >>> from specdec import testing, train
    >>> drafter = testing.tiny_drafter("dspark", target := testing.tiny_target(), block_size=4)
    >>> examples = [train.Example.of([1], [2, 3])]
    >>> batch = next(train.batches(examples, batch_size=1, length=4, anchors=1))
    >>> jax.eval_shape(dspark_loss, drafter, target, batch)[1].accuracy.shape
    (4,)
    """
    out = run_target(target, batch, drafter.taps)
    states = block_states(drafter, target, batch, out.features)
    previous = at(batch.tokens, _columns(batch, states))

    def compare(states: Array, hidden: Array, previous: Array) -> _Comparison:
        logits = drafter.logits(target, states) + drafter.markov_head(previous)
        return _compare(logits, _labels(drafter, target, hidden, temperature))

    hidden = at(out.hidden, _columns(batch, states))
    scores = _in_chunks(compare, _width(drafter, target), states, hidden, previous)
    losses = 0.1 * scores.cross_entropy + 0.9 * 2 * (1 - scores.overlap)
    if drafter.config.confidence_head:
        confidence, truth = drafter.confidence(states, previous), scores.overlap
        losses += optax.sigmoid_binary_cross_entropy(confidence, jax.lax.stop_gradient(truth))
    valid = counted(batch, states.shape[2])
    return _summed(losses, valid * jnp.exp(-jnp.arange(valid.shape[-1]) / 4), scores.hit, valid)


def counted(batch: Batch, drafts: int) -> Bool[Array, "batch anchors drafts"]:
    """Which drafts are trained: those whose anchor, label and all between are supervised.

    >>> from specdec import train
    >>> examples = [train.Example.of([1], [2, 3, 4])]
    >>> batch = next(train.batches(examples, batch_size=1, length=4, anchors=2))
    >>> batch.anchors.tolist(), counted(batch, 2).tolist()
    ([[1, 2]], [[[True, True], [True, False]]])
    """
    supervised = jnp.pad(batch.supervised, ((0, 0), (0, 1)))
    run = at(supervised, batch.anchors[..., None] + jnp.arange(drafts + 1))
    return jnp.cumprod(run, axis=-1)[..., 1:] > 0


class _Comparison(NamedTuple):
    cross_entropy: Array
    overlap: Array
    """The chance that a sampled draft is accepted."""
    hit: Array


def _distil(
    drafter: NeuralDrafter,
    target: Target,
    batch: Batch,
    states: States,
    hidden: Array,
    temperature: float,
) -> tuple[Array, Metrics]:
    def compare(states: Array, hidden: Array) -> _Comparison:
        labels = _labels(drafter, target, hidden, temperature)
        return _compare(drafter.logits(target, states), labels)

    hidden = at(hidden, _columns(batch, states))
    scores = _in_chunks(compare, _width(drafter, target), states, hidden)
    valid = counted(batch, states.shape[2])
    # D-PACE: a draft weighs as much as the acceptance length that hangs on it. The half that each
    # is granted keeps the later ones learning while the earlier ones still fail.
    survival = valid * jnp.cumprod(0.5 + 0.5 * jax.lax.stop_gradient(scores.overlap), axis=-1)
    weights = jax.lax.cumsum(survival, axis=2, reverse=True)
    return _summed(scores.cross_entropy, weights, scores.hit, valid)


def _columns(batch: Batch, states: States) -> Array:
    """The token just before each draft's, where the target predicts the same thing."""
    return batch.anchors[..., None] + jnp.arange(states.shape[2])


def _labels(drafter: NeuralDrafter, target: Target, hidden: Array, temperature: float) -> Array:
    if (vocab := drafter.vocab) is None:
        return target.logits(hidden) / temperature
    if _is_linear(target):
        return project(hidden, target.head[vocab], jnp.float32) / temperature
    return target.logits(hidden)[..., vocab] / temperature


def _is_linear(target: Target) -> bool:
    """Whether its logits are its head's product, of which some columns can be had alone."""
    return type(target).logits is Target.logits


def _width(drafter: NeuralDrafter, target: Target) -> int:
    """How many logits one draft takes."""
    vocab = drafter.vocab if _is_linear(target) else None
    return target.config.vocab_size if vocab is None else len(vocab)


def _compare(logits: Array, labels: Array) -> _Comparison:
    p, log_q = jax.nn.softmax(labels), jax.nn.log_softmax(logits)
    overlap = jnp.minimum(p, jnp.exp(log_q)).sum(axis=-1)
    return _Comparison(-(p * log_q).sum(axis=-1), overlap, logits.argmax(-1) == labels.argmax(-1))


def _in_chunks(compare: Callable[..., _Comparison], columns: int, *arrays: Array) -> _Comparison:
    """Maps over the anchors. The gradient computes each chunk's logits again, and keeps none."""
    rows, anchors, drafts = arrays[0].shape[:3]
    most = max(LOGITS_AT_ONCE // (rows * drafts * columns), 1)
    size = max(size for size in range(1, min(most, anchors) + 1) if anchors % size == 0)
    chunks = [x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1) for x in arrays]
    scores = jax.lax.map(jax.checkpoint(lambda xs: compare(*xs), prevent_cse=False), chunks)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, anchors, drafts), scores)


def _summed(losses: Array, weights: Array, hit: Array, valid: Array) -> tuple[Array, Metrics]:
    loss = (losses * weights).sum() / jnp.maximum(weights.sum(), 1e-6)
    return loss, Metrics(loss, (hit & valid).sum((0, 1)) / jnp.maximum(valid.sum((0, 1)), 1))

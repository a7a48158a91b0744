"""The losses: plain functions of `(drafter, target, batch)`. Labels are the target's own odds."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from pallas_kernels.products import einsum
from specdec.drafters.base import Drafter
from specdec.drafters.candidates import Candidates
from specdec.drafters.dflash import DFlash
from specdec.drafters.dflash2 import DFlash2
from specdec.drafters.dspark import DSpark
from specdec.drafters.eagle3 import Eagle3
from specdec.drafters.peagle import PEagle
from specdec.drafters.recurrent import RecurrentDrafter
from specdec.errors import SpecdecError
from specdec.families.target import Target
from specdec.train import forward
from specdec.train.batches import Batch
from specdec.train.forward import States, at, before_drafts, run_target
from specdec.train.objectives import Comparison, Label, Teacher, in_chunks
from specdec.train.recipe import Recipe


class Metrics(NamedTuple):
    """`accuracy` is how often each draft's likeliest token is the target's likeliest.

    >>> Metrics(loss=jnp.float32(2), accuracy=jnp.array([0.5, 0.25])).accuracy.tolist()
    [0.5, 0.25]
    """

    loss: Float[Array, ""]
    accuracy: Float[Array, "drafts"]


type Loss = Callable[[Any, Target, Batch], Array | tuple[Array, Metrics]]


def default_loss(drafter: Drafter, recipe: Recipe) -> Loss:
    """The loss of the drafter's method, with the recipe's settings."""
    return _loss(type(drafter), recipe.drafts, recipe.label_temperature, recipe.objective)


@lru_cache(maxsize=16)  # the same object, so that a second run traces nothing again
def _loss(kind: type, drafts: int, temperature: float, objective: str) -> Loss:
    losses: dict[type, Callable[..., Any]] = {
        PEagle: partial(peagle_loss, drafts=drafts),
        RecurrentDrafter: partial(recurrent_loss, steps=drafts),
        DSpark: dspark_loss,
        DFlash2: dflash2_loss,
        DFlash: dflash_loss,
    }
    for base, loss in losses.items():
        if issubclass(kind, base):
            return partial(loss, temperature=temperature, objective=objective)
    raise SpecdecError(f"{kind.__name__} has no training loss; give `fit` one as loss=")


def recurrent_loss(
    drafter: RecurrentDrafter,
    target: Target,
    batch: Batch,
    *,
    steps: int = 5,
    temperature: float = 1.0,
    objective: str = "ce",
) -> tuple[Array, Metrics]:
    """EAGLE-3's training-time test and MTP's recursive steps, which are one computation.

    Args:
        drafter: In the target's type.
        target: Frozen.
        batch: From `batches`.
        steps: Drafts from each anchor. Gradients flow from each to those before it.
        temperature: Of the labels. Below 1 it favours greedy decoding over sampling.
        objective: "ce" for cross-entropy, or "lk-log" or "lk-hybrid" for acceptance itself.

    >>> from specdec import testing, train
    >>> drafter = testing.tiny_drafter("eagle3", target := testing.tiny_target())
    >>> examples = [train.Example.of([1], [2, 3])]
    >>> batch = next(train.batches(examples, batch_size=1, length=4, anchors=1))
    >>> jax.eval_shape(recurrent_loss, drafter, target, batch)[1].accuracy.shape
    (5,)
    """
    out = run_target(target, batch, drafter.taps)
    states = forward.unrolled_states(drafter, target, batch, out.features, steps)
    teacher = Teacher(target, drafter, temperature, objective)
    if not isinstance(drafter, Eagle3) or drafter.lookup is None:
        return _distil(teacher, batch, states, out.hidden)
    matches = forward.matches(batch, steps, drafter.recall)
    pointed = partial(drafter.pointed, target)
    scores = _compared(teacher, batch, out.hidden, pointed, states, matches)
    return _paced(scores.loss(objective), scores, batch)


def peagle_loss(
    drafter: PEagle,
    target: Target,
    batch: Batch,
    *,
    drafts: int = 7,
    temperature: float = 1.0,
    objective: str = "ce",
) -> tuple[Array, Metrics]:
    """P-EAGLE's masks, `drafts - 1` at each anchor. The rest is as in `recurrent_loss`.

    >>> from specdec import testing, train
    >>> examples, target = [train.Example.of([1], [2, 3])], testing.tiny_target()
    >>> drafter = train.new_drafter(target, examples, train.Recipe(method="peagle", layers=1))
    >>> batch = next(train.batches(examples, batch_size=1, length=4, anchors=1))
    >>> jax.eval_shape(peagle_loss, drafter, target, batch)[1].accuracy.shape
    (7,)
    """
    out = run_target(target, batch, drafter.taps)
    states = forward.parallel_states(drafter, target, batch, out.features, drafts)
    return _distil(Teacher(target, drafter, temperature, objective), batch, states, out.hidden)


def dflash_loss(
    drafter: DFlash,
    target: Target,
    batch: Batch,
    *,
    temperature: float = 1.0,
    objective: str = "ce",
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
    states = forward.block_states(drafter, target, batch, out.features)
    return _distil(Teacher(target, drafter, temperature, objective), batch, states, out.hidden)


def dflash2_loss(
    drafter: DFlash2,
    target: Target,
    batch: Batch,
    *,
    temperature: float = 1.0,
    objective: str = "ce",
) -> tuple[Array, Metrics]:
    """The selector's `objective`, plus the cross-entropy of the logits that nominate for it.

    >>> from specdec import testing, train
    >>> examples, target = [train.Example.of([1], [2, 3])], testing.tiny_target()
    >>> drafter = train.new_drafter(target, examples, train.Recipe(method="dflash2", layers=1))
    >>> batch = next(train.batches(examples, batch_size=1, length=4, anchors=1))
    >>> jax.eval_shape(dflash2_loss, drafter, target, batch)[1].accuracy.shape
    (7,)
    """
    out = run_target(target, batch, drafter.taps)
    states = forward.block_states(drafter, target, batch, out.features)
    teacher = Teacher(target, drafter, temperature, objective)
    columns = before_drafts(batch, states.shape[2])

    def nominate(states: Array, hidden: Array) -> tuple[Array, Array, Array, Array]:
        logits = drafter.logits(target, states)
        log_p = teacher.log_odds(Label(hidden, None), Candidates(logits))
        ids: Any = drafter.nominated(jax.lax.stop_gradient(logits)).ids
        kept = jnp.take_along_axis(log_p, ids, axis=-1, mode="clip")
        return Comparison.of(logits, log_p).cross_entropy, ids, kept, log_p.max(axis=-1)

    nominating, ids, kept, peak = in_chunks(
        nominate, teacher.width, states, at(out.hidden, columns)
    )
    # Scoring the few again spares the gradient a second search, and a scatter over the vocabulary.
    products = einsum("...h,...kh->...k", states, drafter.head(target)[ids], jnp.float32)
    best = Candidates(drafter.scaled(products), ids)
    scores = drafter.candidate_selector(states, at(batch.tokens, columns), best)
    selected = Comparison.of(scores.logits, kept)
    selected = selected._replace(hit=selected.hit & (kept.max(axis=-1) >= peak))
    return _paced(nominating + selected.loss(objective), selected, batch)


def dspark_loss(
    drafter: DSpark,
    target: Target,
    batch: Batch,
    *,
    temperature: float = 1.0,
    objective: str = "ce",
) -> tuple[Array, Metrics]:
    """0.1 × cross-entropy + 0.9 × L1 distance + the confidence head's error, by exp(-draft / 4).

    An LK `objective` takes the place of the first two.

    >>> from specdec import testing, train
    >>> drafter = testing.tiny_drafter("dspark", target := testing.tiny_target(), block_size=4)
    >>> examples = [train.Example.of([1], [2, 3])]
    >>> batch = next(train.batches(examples, batch_size=1, length=4, anchors=1))
    >>> jax.eval_shape(dspark_loss, drafter, target, batch)[1].accuracy.shape
    (4,)
    """
    out = run_target(target, batch, drafter.taps)
    states = forward.block_states(drafter, target, batch, out.features)
    previous = at(batch.tokens, before_drafts(batch, states.shape[2]))

    def corrected(states: Array, previous: Array) -> Candidates:
        logits = drafter.logits(target, states) + drafter.markov_head(previous)
        return Candidates(logits, drafter.vocab)

    teacher = Teacher(target, drafter, temperature, objective)
    scores = _compared(teacher, batch, out.hidden, corrected, states, previous)
    own = 0.1 * scores.cross_entropy + 0.9 * 2 * (1 - scores.overlap)
    losses = own if objective == "ce" else scores.loss(objective)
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


def _distil(teacher: Teacher, batch: Batch, states: States, hidden: Array) -> tuple[Array, Metrics]:
    def plain(states: Array) -> Candidates:
        return Candidates(teacher.drafter.logits(teacher.target, states), teacher.drafter.vocab)

    scores = _compared(teacher, batch, hidden, plain, states)
    return _paced(scores.loss(teacher.objective), scores, batch)


def _compared(
    teacher: Teacher,
    batch: Batch,
    hidden: Array,
    score: Callable[..., Candidates],
    states: States,
    *others: Any,
) -> Comparison:
    """Each draft's `score(states, *others)` against the target's odds."""

    def compare(label: Label, *given: Any) -> Comparison:
        scores = score(*given)
        return Comparison.of(scores.logits, teacher.log_odds(label, scores))

    columns = before_drafts(batch, states.shape[2])
    labels = jax.tree.map(lambda x: at(x, columns), teacher.labels(hidden))
    return in_chunks(compare, teacher.width, labels, states, *others)


def _paced(losses: Array, scores: Comparison, batch: Batch) -> tuple[Array, Metrics]:
    valid = counted(batch, losses.shape[2])
    # D-PACE: a draft weighs as much as the acceptance length that hangs on it. The half that each
    # is granted keeps the later ones learning while the earlier ones still fail.
    survival = valid * jnp.cumprod(0.5 + 0.5 * jax.lax.stop_gradient(scores.overlap), axis=-1)
    return _summed(losses, jax.lax.cumsum(survival, axis=2, reverse=True), scores.hit, valid)


def _summed(losses: Array, weights: Array, hit: Array, valid: Array) -> tuple[Array, Metrics]:
    loss = (losses * weights).sum() / jnp.maximum(weights.sum(), 1e-6)
    return loss, Metrics(loss, (hit & valid).sum((0, 1)) / jnp.maximum(valid.sum((0, 1)), 1))

"""A drafter's passes over a batch: from every anchor, the round that inference would run there.

Draft j of the anchor at column a guesses token a + j + 1. Where inference feeds the drafter its
own guesses, training feeds it the data's tokens, as if every guess had been accepted.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.drafters.dflash import DFlash
from specdec.drafters.lookup import Match
from specdec.drafters.ngram import latest
from specdec.drafters.peagle import PEagle
from specdec.drafters.recurrent import RecurrentDrafter
from specdec.families.target import Output, Target
from specdec.memory.kind import Caches
from specdec.train.batches import Batch
from specdec.train.views import BranchView, PackedView

type States = Float[Array, "batch anchors drafts hidden"]


def run_target(target: Target, batch: Batch, taps: tuple[int, ...] = ()) -> Output:
    """The frozen target's states over a batch: `hidden` for its head, and `features` at `taps`.

    >>> from specdec import testing, train
    >>> examples = [train.Example.of([1], [2, 3])]
    >>> batch = next(train.batches(examples, batch_size=2, length=4, anchors=1))
    >>> jax.eval_shape(run_target, testing.tiny_target(), batch).hidden.shape
    (2, 4, 32)
    """
    view, caches = PackedView.of(batch), target.empty_caches()
    return jax.lax.stop_gradient(target(jnp.asarray(batch.tokens), view, caches, taps)[0])


def unrolled_states(
    drafter: RecurrentDrafter,
    target: Target,
    batch: Batch,
    features: tuple[Array, ...],
    steps: int,
) -> States:
    """One pass over the target's states, then `steps - 1` over the drafter's own."""
    state, caches = _first_states(drafter, target, batch, features)
    states = [state]
    for step in range(1, steps):
        tokens, view = at(batch.tokens, batch.anchors + step), BranchView.of(batch, passes=step)
        state, caches = drafter.advance(target, states[-1], tokens, view, caches)
        states.append(state)
    return jnp.stack(states, axis=2)


def parallel_states(
    drafter: PEagle, target: Target, batch: Batch, features: tuple[Array, ...], drafts: int
) -> States:
    """One pass over the target's states, then one over `drafts - 1` masks at each anchor."""
    first, caches = _first_states(drafter, target, batch, features)
    if not (masks := drafts - 1):
        return first[:, :, None]
    (rows, anchors), view = batch.anchors.shape, BranchView.of(batch, rows=masks)
    later, _ = drafter.masked(target, (rows, anchors * masks), view, caches)
    return jnp.concatenate([first[:, :, None], later.reshape(rows, anchors, masks, -1)], axis=2)


def _first_states(
    drafter: RecurrentDrafter, target: Target, batch: Batch, features: tuple[Array, ...]
) -> tuple[Float[Array, "batch anchors hidden"], Caches]:
    tokens, view = jnp.roll(batch.tokens, -1, axis=1), PackedView.of(batch)
    state, caches = drafter.fuse(features), drafter.empty_caches()
    state, caches = drafter.advance(target, state, tokens, view, caches)
    return at(state, batch.anchors - 1), caches


def block_states(
    drafter: DFlash, target: Target, batch: Batch, features: tuple[Array, ...]
) -> States:
    """One pass over a block of masks at each anchor."""

    def view(causal: bool) -> BranchView:
        return BranchView.of(batch, rows=drafter.config.block_size, causal=causal)

    caches = drafter.remember(features, PackedView.of(batch), drafter.empty_caches())
    return drafter.denoise(target, at(batch.tokens, batch.anchors), view, caches)[0]


def before_drafts(batch: Batch, drafts: int) -> Int[Array, "batch anchors drafts"]:
    """The column just before each draft's, where the target predicts the same thing."""
    return batch.anchors[..., None] + jnp.arange(drafts)


def matches(batch: Batch, drafts: int, longest: int) -> Match:
    """What a lookup head finds for each draft, in its document up to the anchor."""
    tokens, anchors = jnp.asarray(batch.tokens), jnp.asarray(batch.anchors)[..., None]
    recent = latest(tokens, before_drafts(batch, drafts), longest)
    return Match.of(tokens, recent, anchors - at(batch.positions, anchors), anchors)


def at(x: jax.typing.ArrayLike, columns: jax.typing.ArrayLike) -> Array:
    """For each row of `x`, what is at its `columns`, or at its nearest end.

    >>> at(jnp.array([[10, 11, 12]]), jnp.array([[2, 0, 9]])).tolist()
    [[12, 10, 12]]
    """
    return jax.vmap(lambda row, index: jnp.take(row, index, axis=0, mode="clip"))(x, columns)

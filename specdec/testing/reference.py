"""Answers computed from a request's tokens alone, with no pages, no mesh and no earlier round."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specdec.drafters.base import Carry, Committed, Context, Drafter
from specdec.errors import SpecdecError
from specdec.families.target import Target
from specdec.memory.dense import DenseView
from specdec.memory.kind import Caches, LayerCache
from specdec.memory.paged import NOWHERE
from specdec.memory.recurrent import Stateful
from specdec.memory.view import Entries, View
from specdec.policy.draft import Draft
from specdec.policy.params import SamplingParams
from specdec.policy.settings import Settings

_PADDING = 64


class _InPlaceView(DenseView):
    """Keeps entry p in row p of fixed-size caches, so that one program serves many lengths."""

    fixed: Array | int = 0
    """Rows before this position write nothing."""

    @classmethod
    def at(cls, start: Array | int, rows: int, size: int, causal: bool = True) -> Self:
        keys, positions = jnp.arange(size)[None], start + jnp.arange(rows)[None]
        ends = positions if causal else jnp.full_like(positions, start + rows - 1)
        return cls(positions, keys, keys[:, None] <= ends[..., None])

    def write(self, cache: LayerCache, entries: Entries) -> LayerCache:
        places = jnp.where(self.positions[0] < self.fixed, NOWHERE, self.positions[0])

        def put(name: str, new: Array) -> Array:
            empty = jnp.zeros((*self.key_positions.shape, *new.shape[2:]), new.dtype)
            return cache.stored.get(name, empty).at[:, places].set(new, mode="drop")

        return cache.storing({name: put(name, new) for name, new in entries.items()})


def _padded(tokens: Sequence[int]) -> np.ndarray:
    return np.pad(np.asarray(tokens, np.int32), (0, -len(tokens) % _PADDING))[None]


@jax.jit
def _logits(target: Target, tokens: Array) -> Array:
    return target.logits(target.uncached(tokens).hidden)


def reference_logits(target: Target, tokens: Sequence[int]) -> Float[np.ndarray, "rows vocab"]:
    """The target's logits after each of `tokens`."""
    return np.asarray(_logits(target, _padded(tokens)))[0, : len(tokens)]


def reference_draft(
    target: Target,
    drafter: Drafter,
    tokens: Sequence[int],
    draft_tokens: int,
    params: SamplingParams | None = None,
) -> Draft:
    """The chain that follows `tokens`, whose last is the anchor, as a batch of one."""
    row = Settings.of([0], params or SamplingParams(), target.config, 2, greedy_only=not params)
    settings = Settings.stack([row])
    return _draft(target, drafter, _padded(tokens), len(tokens) - 1, settings, draft_tokens)


@partial(jax.jit, static_argnums=5)
def _draft(
    target: Target,
    drafter: Drafter,
    tokens: Array,
    length: Array,
    settings: Settings,
    draft_tokens: int,
) -> Draft:
    rows, lengths = tokens.shape[1], jnp.reshape(length, 1)
    size = rows + drafter.reach(draft_tokens)

    def view(offset: Array | int, rows: int, causal: bool = True) -> View:
        return _InPlaceView.at(length + offset, rows, size, causal).replace(fixed=length)

    def no_tree(ancestry: Array, rows: int) -> View:
        raise SpecdecError("the reference drafts chains: give it the drafter inside the tree")

    def targets_view(offset: Array | int, count: int, causal: bool = True) -> View:
        keys = jnp.arange(rows)[None]
        return DenseView(jnp.full((1, count), length), keys, (keys < length)[None].repeat(count, 1))

    out, targets = target(tokens, DenseView.over(rows), target.empty_caches(), drafter.taps)
    whole = _InPlaceView.at(0, rows, size)
    committed = Committed(whole, tokens, jnp.roll(tokens, -1, axis=1), out.features, lengths - 1)
    if any(isinstance(memory, Stateful) for memory in drafter.memories):
        carry, caches = _row_by_row(target, drafter, committed, size)
    else:
        carry, caches = drafter.extend(target, drafter.empty_caches(), committed)
    viewing, caches = (targets_view, targets) if drafter.reads_target else (view, caches)
    context = Context(tokens, lengths, draft_tokens, settings, viewing, no_tree)
    draft, _ = drafter.propose(target, caches, carry, context)
    return draft.checked(target.config.vocab_size, draft_tokens)


def _row_by_row(
    target: Target, drafter: Drafter, rows: Committed, size: int
) -> tuple[Carry, Caches]:
    """Stops at the last committed row: a state would take in the padding too."""

    def extend(index: Array | int, held: tuple[Carry, Caches]) -> tuple[Carry, Caches]:
        given = rows.tokens, rows.next_tokens, rows.features
        tokens, following, features = jax.tree.map(lambda x: x[:, index, None], given)
        one = Committed(_InPlaceView.at(index, 1, size), tokens, following, features, 0 * rows.last)
        return drafter.extend(target, held[1], one)

    return jax.lax.fori_loop(1, rows.last[0] + 1, extend, extend(0, (None, drafter.empty_caches())))

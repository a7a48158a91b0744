"""The first part of a round: what a drafter is shown, and what is left of its passes."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array

from specdec.drafters.base import Context, Drafter
from specdec.families.target import Target
from specdec.memory.kind import Caches
from specdec.memory.view import View
from specdec.policy.draft import Draft
from specdec.round.state import State


def propose(target: Target, drafter: Drafter, state: State) -> tuple[Draft, Caches]:
    """The drafts, and the drafter's layers with nothing left of its guesses."""
    (cache, own), requests, depth = state.caches, state.requests, state.draft_tokens
    lengths, live = requests.lengths, requests.live
    if not depth:
        return Draft.empty(len(lengths)), own.layers

    def view(offset: int | Array, rows: int, causal: bool = True) -> View:
        starts = lengths + offset
        ends = None if causal else starts + rows
        return own.view(starts, live * rows, jnp.arange(rows), ends, shared_below=lengths)

    def tree_view(ancestry: Array, rows: int) -> View:
        return own.tree(lengths, live, ancestry, rows)

    def targets_view(_: int | Array, rows: int, causal: bool = True) -> View:
        return cache.view(lengths, live * rows, jnp.zeros(rows, jnp.int32), key_ends=lengths)

    context = Context(requests.tokens, lengths, depth, state.settings, view, tree_view, live)
    if drafter.reads_target:
        context = replace(context, view=targets_view, tree_view=targets_view)
    seen = cache if drafter.reads_target else own
    draft, guessed = drafter.propose(target, seen.layers, requests.carry, context)
    layers = own.layers if drafter.reads_target else own.discard(guessed)
    return draft.checked(target.config.vocab_size, depth), layers

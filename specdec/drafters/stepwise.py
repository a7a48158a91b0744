"""Drafting token by token. A drafter that says how to take one step gets chains and trees."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.drafters.base import Carry, Choice, Context, Drafter
from specdec.drafters.candidates import Candidates
from specdec.drafters.ngram import latest
from specdec.families.target import Target
from specdec.layers import loops
from specdec.memory.kind import Caches
from specdec.memory.view import View
from specdec.parallel.varying import varying
from specdec.policy.draft import Draft


class Stepwise(Drafter):
    """The base of a drafter that goes from state to state. Give it `advance` and `logits`.

    With a `lookahead` of 1 the carry is the state after the anchor. Otherwise it is the one before,
    and the anchor takes the first step.

    >>> class Bigram(Stepwise):
    ...     def init_carry(self, target, batch):
    ...         return jnp.zeros((batch, target.config.hidden))
    ...     def extend(self, target, caches, rows):
    ...         return target.embed_tokens(rows.at_last(rows.tokens)), caches
    ...     def advance(self, target, state, tokens, view, caches):
    ...         return target.embed_tokens(tokens), caches
    ...     def logits(self, target, state):
    ...         return target.logits(state)
    >>> from specdec import Tree
    >>> Tree(Bigram(), width=2, nodes=6).nodes
    6
    """

    recall: int = 1
    """How many of the newest tokens `candidates` is given."""

    def advance(
        self,
        target: Target,
        state: Float[Array, "batch rows hidden"],
        tokens: Int[Array, "batch rows"],
        view: View,
        caches: Caches,
    ) -> tuple[Float[Array, "batch rows hidden"], Caches]:
        """The state that follows each row's state and token."""
        raise NotImplementedError

    def logits(
        self, target: Target, state: Float[Array, "... hidden"]
    ) -> Float[Array, "... columns"]:
        """Scores the token that comes next."""
        raise NotImplementedError

    @property
    def vocab(self) -> Int[Array, "columns"] | None:
        """The target id of each column of `logits`, if they are not the target's ids in order."""
        return None

    def candidates(
        self,
        target: Target,
        state: Float[Array, "batch *rows hidden"],
        recent: Int[Array, "batch *rows recall"],
        context: Context,
    ) -> Candidates:
        """Scores the token after `recent`, which ends in the drafts that led to each state."""
        return Candidates(self.logits(target, state), self.vocab)

    def start(self, target: Target, carry: Carry, batch: int) -> Float[Array, "batch hidden"]:
        """The state in the carry. A drafter that has no carry starts from zeros."""
        return jnp.zeros((batch, target.config.hidden), target.dtype) if carry is None else carry

    def target_ids(self, columns: Int[Array, "..."]) -> Int[Array, "..."]:
        return columns if self.vocab is None else self.vocab[columns]

    def propose(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        state, first = self.start(target, carry, len(context.tokens)), None
        if self.lookahead:
            recent = latest(context.tokens, context.lengths, self.recall)
            scores = self.candidates(target, state, recent, context)
            first = scores.choose(context, 0, target.config.vocab_size)
        return self.draft_on(target, caches, state, first, context)

    def draft_on(
        self,
        target: Target,
        caches: Caches,
        state: Float[Array, "batch hidden"],
        first: Choice | None,
        context: Context,
    ) -> tuple[Draft, Caches]:
        """Steps on from the first draft, if `state` gave one already, or else from the anchor."""

        def draft_one(newest: Any, index: Array) -> tuple[Any, Choice]:
            state, recent, caches = newest
            view = context.view(index - self.lookahead, 1)
            state, caches = self.advance(target, state, recent[:, -1:], view, caches)
            scores = self.candidates(target, state[:, 0], recent, context)
            choice = scores.choose(context, index, target.config.vocab_size)
            return (state, followed(recent, choice[0]), caches), choice

        recent = latest(context.tokens, context.lengths, self.recall)
        recent = recent if first is None else followed(recent, first[0])
        newest = varying(state[:, None], like=recent), recent, caches
        indices = jnp.arange(self.lookahead, context.draft_tokens)
        (_, _, caches), choices = loops.scan(draft_one, newest, indices, short=first is not None)
        if first is not None:
            choices = [jnp.concatenate([a[None], b]) for a, b in zip(first, choices, strict=True)]
        return Draft.chain(choices[0], choices[1], self.vocab), caches


def followed(
    recent: Int[Array, "... recall"], token: Int[Array, "..."]
) -> Int[Array, "... recall"]:
    """The newest tokens, after one more."""
    return jnp.concatenate([recent[..., 1:], token[..., None]], axis=-1)

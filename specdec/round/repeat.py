"""The loop on the device, which logs each round and ends once no request is running."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specdec.drafters.base import Carry, Committed, Drafter, Plain
from specdec.families.target import Target
from specdec.memory.kind import Caches
from specdec.parallel.varying import varying
from specdec.round.commit import Info
from specdec.round.state import State

type Step = Callable[[Target, Drafter, State], tuple[State, Info]]


def repeat(
    step: Step, target: Target, drafter: Drafter, state: State, rounds: int
) -> tuple[State, Info]:
    if state.draft_tokens or isinstance(drafter, Plain):
        return _logged(step, target, drafter, state, rounds, lambda state: None)[:2]

    # With nothing to draft, the drafter absorbs all the rounds' tokens in one pass at the end.
    tapping, starts = _Tapping(drafter.taps), state.requests.lengths
    empty = varying(tapping.init_carry(target, len(starts)), like=starts)
    state = state.replace(requests=state.requests.replace(carry=empty))
    state, info, features = _logged(step, target, tapping, state, rounds, _carry)
    (cache, own), requests, offsets = state.caches, state.requests, jnp.arange(rounds)
    added = requests.lengths - starts

    def tokens(ahead: int) -> Array:
        positions = starts[:, None] + offsets + ahead
        return jnp.take_along_axis(requests.tokens, positions, axis=1, mode="clip")

    view, features = own.view(starts, added, offsets), tuple(x.swapaxes(0, 1) for x in features)
    rows = Committed(view, tokens(0), tokens(1), features, jnp.maximum(added - 1, 0))
    carry, layers = drafter.extend(target, own.layers, rows)
    return state.after(requests.replace(carry=carry), cache.layers, layers).placed(), info


class _Tapping(Plain):
    """Drafts nothing, and carries the target's states at the one row of a round."""

    def __init__(self, taps: tuple[int, ...]):
        self.taps = taps

    def init_carry(self, target: Target, batch: int) -> Carry:
        return tuple(jnp.zeros((batch, target.config.hidden), target.dtype) for _ in self.taps)

    def extend(self, target: Target, caches: Caches, rows: Committed) -> tuple[Carry, Caches]:
        return tuple(x[:, 0].astype(target.dtype) for x in rows.features), caches


def _carry(state: State) -> Carry:
    return state.requests.carry


def _logged(
    step: Step,
    target: Target,
    drafter: Drafter,
    state: State,
    rounds: int,
    noted: Callable[[State], Any],
) -> tuple[State, Info, Any]:
    """Also gives what is `noted` of the state after each round."""
    step = jax.jit(step)  # so that it is traced once, for its shapes and for the loop

    def one_round(state: State) -> tuple[State, Any]:
        state, info = step(target, drafter, state)
        return state, (info, noted(state))

    def unfinished(loop: tuple[Array, State, Any]) -> Array:
        return (loop[0] < rounds) & loop[1].requests.live.any()

    def advance(loop: tuple[Array, State, Any]) -> tuple[Array, State, Any]:
        index, state, log = loop
        state, entry = one_round(state)
        return index + 1, state, jax.tree.map(lambda log, x: log.at[index].set(x), log, entry)

    shapes = jax.eval_shape(one_round, state)[1]
    info, notes = jax.tree.map(lambda x: jnp.zeros((rounds, *x.shape), x.dtype), shapes)
    log = varying((info._replace(drafted=info.drafted - 1), notes), like=state.requests.lengths)
    done, state, (info, notes) = jax.lax.while_loop(unfinished, advance, (jnp.int32(0), state, log))
    ran = jnp.arange(rounds)[:, None] < done
    return state, info._replace(status=jnp.where(ran, info.status, state.requests.status)), notes

"""One speculative round, and the loop that repeats it on the device. Read this file first."""

import jax
import jax.numpy as jnp

from specdec.drafters.base import Committed, Drafter
from specdec.families.target import Target
from specdec.memory.kv_cache import KVCache
from specdec.memory.view import View
from specdec.policy.draft import Draft
from specdec.policy.verify import limited, verify
from specdec.round.commit import Info, commit
from specdec.round.compiling import with_its_kernels
from specdec.round.propose import propose
from specdec.round.repeat import repeat
from specdec.round.state import Requests, State


@with_its_kernels
def step(target: Target, drafter: Drafter, state: State) -> tuple[State, Info]:
    """Runs one round for every running request: draft, verify, commit, draft-extend.

    Pure, and meant for `jax.jit` with `state` donated. With `Plain()` it is ordinary decoding.

    >>> from specdec import NGram, init, testing
    >>> models = testing.tiny_target(), NGram()
    >>> state = init(*models, [[1, 2, 3]], draft_tokens=3, greedy_only=True)
    >>> jax.jit(step, donate_argnums=2)(*models, state)[1].tokens.shape
    (1, 4)
    """
    if state.microbatches > 1:
        return _step_in_parts(target, drafter, state)
    requests, policy, depth = state.requests, state.policy, state.draft_tokens
    (cache, draft_cache), lengths = state.caches, requests.lengths

    # Draft.
    draft, draft_layers = propose(target, drafter, state)
    trial = limited(policy, state.trial(draft))
    draft = trial.draft

    # Verify: the anchor and the drafts, in one pass of the target.
    anchor = requests.tokens[jnp.arange(len(lengths)), lengths]
    rows = jnp.concatenate([anchor[:, None], draft.tokens], axis=1)
    out, staged = target(rows, _staging(cache, requests, draft), cache.layers, drafter.taps)
    verdict = verify(policy, trial, target.logits(out.hidden), depth, state.detailed)

    # Commit: the tokens that were kept, and what the target staged for them.
    requests, info = commit(policy, requests, trial, verdict, requests.live)
    cache = cache.commit(staged, lengths, verdict.path, info.added)

    # Draft-extend: the drafter trades its guessed states for the target's true ones.
    kept = Committed(
        view=draft_cache.view(lengths, info.added, jnp.arange(depth + 1)),
        tokens=draft.along(verdict.path, rows),
        next_tokens=verdict.tokens,
        features=tuple(draft.along(verdict.path, x) for x in out.features),
        last=jnp.maximum(info.added - 1, 0),
    )
    carry, extended = drafter.extend(target, draft_layers, kept)
    return state.after(requests.replace(carry=carry), cache.layers, extended).placed(), info


def decode(
    target: Target, drafter: Drafter, state: State, rounds: int, *, draft_logits: bool = False
) -> tuple[State, Info]:
    """Runs `rounds` rounds in one device loop, or fewer if every request ends.

    Meant for `jax.jit`, with `rounds` static. The `Info` has a leading axis of rounds; those that
    did not run added nothing.

    >>> from specdec import Plain, init, testing
    >>> models = testing.tiny_target(), Plain()
    >>> state = init(*models, [[1, 2, 3]], greedy_only=True)
    >>> jax.jit(decode, static_argnums=3)(*models, state, 4)[1].added.tolist()
    [[1], [1], [1], [1]]
    """

    def one_round(target: Target, drafter: Drafter, state: State) -> tuple[State, Info]:
        state, info = step(target, drafter, state)
        return state, info if draft_logits else info._replace(draft_logits=None)

    return repeat(one_round, target, drafter, state, rounds)


def _staging(cache: KVCache, requests: Requests, draft: Draft) -> View:
    lengths, live, rows = requests.lengths, requests.live, 1 + draft.tokens.shape[1]
    if draft.parents is not None:
        return cache.tree(lengths, live, draft.ancestry(), rows)
    return cache.chain(lengths, live * (1 + draft.valid.sum(axis=1)), rows)


def _step_in_parts(target: Target, drafter: Drafter, state: State) -> tuple[State, Info]:
    """Parts meet only in each layer's pages, so one's collectives can overlap another's compute."""
    batch, parts, infos = len(state.requests.tokens), state.microbatches, []
    # Every n-th request, so that each part keeps an equal share of every data-parallel shard.
    for slots in jnp.arange(batch).reshape(-1, parts).T:
        part, info = step(target, drafter, state.take(slots).replace(microbatches=1))
        state = state.put(slots, part)
        infos.append(info)
    info = jax.tree.map(lambda *x: jnp.stack(x, 1).reshape(batch, *x[0].shape[1:]), *infos)
    return state.placed(), info

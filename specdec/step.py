"""One speculative round, and the loop that repeats it on the device. Read this file first."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.cache import NOWHERE
from specdec.drafters.base import Committed, Context, Draft, Drafter
from specdec.models.transformer import Transformer
from specdec.models.view import View
from specdec.state import Requests, State, Status
from specdec.tree import TreeView, without_staged, write_path
from specdec.verify import Verdict, verify


class Info(NamedTuple):
    """What one round did. The first `added` of `tokens` and `logprobs` are real.

    Attributes:
        accepted: How many of the added tokens were drafts.
        drafted: The drafts, with -1 for those that were not verified.
        status: Each request's `Status` afterwards.
        draft_logits: `Draft.logits`.
    """

    tokens: Int[Array, "batch slots"]
    logprobs: Float[Array, "batch slots"]
    added: Int[Array, "batch"]
    accepted: Int[Array, "batch"]
    drafted: Int[Array, "batch drafts"]
    status: Int[Array, "batch"]
    draft_logits: Float[Array, "batch drafts columns"] | None


def step(target: Transformer, drafter: Drafter, state: State) -> tuple[State, Info]:
    """Runs one round for every running request: draft, verify, commit, draft-extend.

    Pure, and meant for `jax.jit` with `state` donated. With `Plain()` it is ordinary decoding.
    """
    if state.microbatches > 1:
        return _step_in_parts(target, drafter, state)
    requests, cache, draft_cache = state.requests, state.cache, state.draft_cache
    lengths, live, depth = requests.lengths, requests.live, state.draft_tokens

    # Draft.
    context = _context(state)
    draft, draft_pools = drafter.propose(target, draft_cache.pools, requests.carry, context)
    draft = draft.checked(target.config.vocab_size, depth)

    # Verify: the anchor and the drafts, in one pass of the target.
    rows = jnp.concatenate([context.anchor[:, None], draft.tokens], axis=1)
    out, pools = target(rows, _verify_view(state, draft), cache.pools, drafter.taps)
    logits = target.logits(out.hidden)
    verdict = verify(logits, draft, requests.settings, requests.tokens, lengths, depth)

    # Commit. Rejected entries stay where they are, beyond the length.
    requests, added = commit(requests, verdict, live)
    slots, features = jnp.arange(depth + 1), out.features
    if draft.parents is not None:
        pools = write_path(pools, verdict.path, cache.view(lengths, added, slots))
        features = tuple(jnp.take_along_axis(x, verdict.path[..., None], 1) for x in features)

    # Draft-extend: the drafter trades its guessed states for the target's true ones.
    kept = Committed(
        view=draft_cache.view(lengths, added, slots),
        tokens=jnp.take_along_axis(rows, verdict.path, axis=1),
        next_tokens=verdict.tokens,
        features=features,
        last=jnp.maximum(added - 1, 0),
    )
    carry, draft_pools = drafter.extend(target, without_staged(draft_pools), kept)

    state = state.replace(
        requests=requests.replace(carry=carry),
        cache=cache.replace(pools=pools),
        draft_cache=draft_cache.replace(pools=draft_pools),
    )
    return state, report(verdict, added, draft, requests)


def decode(
    target: Transformer, drafter: Drafter, state: State, rounds: int, *, draft_logits: bool = False
) -> tuple[State, Info]:
    """Runs `rounds` rounds in one device loop, or fewer if every request ends.

    Meant for `jax.jit`, with `rounds` static. The `Info` has a leading axis of rounds; those that
    did not run added nothing.
    """

    @jax.jit  # so that it is traced once, for its shapes and for the loop
    def one_round(target: Transformer, drafter: Drafter, state: State) -> tuple[State, Info]:
        state, info = step(target, drafter, state)
        return state, info if draft_logits else info._replace(draft_logits=None)

    def unfinished(loop: tuple[Array, State, Info]) -> Array:
        return (loop[0] < rounds) & loop[1].requests.live.any()

    def advance(loop: tuple[Array, State, Info]) -> tuple[Array, State, Info]:
        index, state, log = loop
        state, info = one_round(target, drafter, state)
        return index + 1, state, jax.tree.map(lambda log, x: log.at[index].set(x), log, info)

    shapes = one_round.eval_shape(target, drafter, state)[1]
    log = jax.tree.map(lambda x: jnp.zeros((rounds, *x.shape), x.dtype), shapes)
    log = log._replace(drafted=log.drafted - 1)
    done, state, log = jax.lax.while_loop(unfinished, advance, (jnp.int32(0), state, log))
    ran = jnp.arange(rounds)[:, None] < done
    return state, log._replace(status=jnp.where(ran, log.status, state.requests.status))


def commit(
    requests: Requests, verdict: Verdict, live: Bool[Array, "batch"]
) -> tuple[Requests, Int[Array, "batch"]]:
    """Appends a verdict's tokens up to the first stop id or the cap, and says how many."""
    slots, settings = jnp.arange(verdict.tokens.shape[1]), requests.settings

    def first(flags: Array) -> Array:
        return jnp.where(flags & (slots <= verdict.accepted[:, None]), slots, NOWHERE - 1).min(1)

    stop = first((verdict.tokens[..., None] == settings.stop_ids[:, None]).any(axis=-1))
    fault, room = first(~verdict.sound), settings.max_length - requests.lengths - 1
    added = live * jnp.stack([verdict.accepted + 1, stop + 1, fault, room]).min(axis=0)
    status = jnp.select(
        [~live, stop < added, added == room, added == fault],
        [requests.status, Status.STOP, Status.LENGTH, Status.ERROR],
        Status.RUNNING,
    ).astype(jnp.int32)

    places = jnp.where(slots < added[:, None], requests.lengths[:, None] + 1 + slots, NOWHERE)
    batch = jnp.arange(len(live))[:, None]
    tokens = requests.tokens.at[batch, places].set(verdict.tokens, mode="drop")
    return requests.replace(tokens=tokens, lengths=requests.lengths + added, status=status), added


def report(verdict: Verdict, added: Array, draft: Draft, requests: Requests) -> Info:
    accepted, drafted = (
        jnp.minimum(verdict.accepted, added),
        jnp.where(draft.valid, draft.tokens, -1),
    )
    return Info(
        verdict.tokens, verdict.logprobs, added, accepted, drafted, requests.status, draft.logits
    )


def _context(state: State) -> Context:
    requests, cache = state.requests, state.draft_cache

    def view(offset: int | Array, rows: int, causal: bool = True) -> View:
        starts = requests.lengths + offset
        ends = None if causal else starts + rows
        return cache.view(starts, requests.live * rows, jnp.arange(rows), ends)

    def tree_view(ancestry: Array, rows: int) -> View:
        return TreeView.over(cache, requests.lengths, requests.live, ancestry, rows)

    known = requests.tokens, requests.lengths, state.draft_tokens, requests.settings
    return Context(*known, view, tree_view, requests.live)


def _verify_view(state: State, draft: Draft) -> View:
    lengths, live, rows = state.requests.lengths, state.requests.live, 1 + draft.tokens.shape[1]
    if draft.parents is not None:
        return TreeView.over(state.cache, lengths, live, draft.ancestry(), rows)
    return state.cache.view(lengths, live * (1 + draft.valid.sum(axis=1)), jnp.arange(rows))


def _step_in_parts(target: Transformer, drafter: Drafter, state: State) -> tuple[State, Info]:
    """Parts meet only in each layer's pools, so one's collectives can overlap another's compute."""
    batch, parts, infos = len(state.requests.tokens), state.microbatches, []
    # Every n-th request, so that each part keeps an equal share of every data-parallel shard.
    for slots in jnp.arange(batch).reshape(-1, parts).T:
        part, info = step(target, drafter, state.take(slots).replace(microbatches=1))
        state = state.put(slots, part)
        infos.append(info)
    return state, jax.tree.map(lambda *x: jnp.stack(x, 1).reshape(batch, *x[0].shape[1:]), *infos)

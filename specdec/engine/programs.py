"""The pure functions that an engine compiles. Each takes the weights and the state first.

Between calls the state has no page tables: the host owns those, and sends them with each call.
"""

import enum
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from specdec.drafters.base import Drafter
from specdec.engine.packed import Packed
from specdec.families.target import Target
from specdec.memory.kind import FOREVER, Caches, Exported, LayerCache, Retention
from specdec.memory.kv_cache import KVCache
from specdec.memory.paged import NOWHERE
from specdec.policy.constrained import Constrained
from specdec.policy.params import SamplingParams
from specdec.policy.settings import Settings
from specdec.round.commit import Info
from specdec.round.prefill import prefill
from specdec.round.state import Requests, State, Status
from specdec.round.step import decode

_SIDES = "target", "draft"
"""How the names of each model's arrays start in a hand-off, as in "draft.0.keys"."""


class Extras(enum.IntEnum):
    """What a program does beyond the usual, each with all before it.

    Each has programs of its own, so that calls which need none neither compile nor run it.
    """

    NONE = 0
    LOGPROBS = 1
    GRAMMARS = 2

    @classmethod
    def of(cls, params: SamplingParams) -> "Extras":
        if params.constraint:
            return cls.GRAMMARS
        return cls.LOGPROBS if params.wants_details else cls.NONE

    def added_to(self, state: State) -> State:
        if self >= Extras.GRAMMARS:
            policy = Constrained(state.policy, state.draft_tokens + 1, state.cache.layout)
            state = state.replace(policy=policy)
        return state.replace(detailed=self >= Extras.LOGPROBS)


class Decoding(NamedTuple):
    """What tells one compiled program for decoding from another. `width` is a shard's rows."""

    width: int
    draft_tokens: int
    rounds: int
    draft_logits: bool = False
    extras: Extras = Extras.NONE


class Tables(struct.PyTreeNode):
    """Every pool's page tables, and for each model the pool of each of its layers' retentions."""

    ids: Int[Array | np.ndarray, "pools slots max_pages"]
    pools: tuple[tuple[tuple[Retention, int], ...], ...] = struct.field(pytree_node=False)


class Weights(struct.PyTreeNode):
    """Both models, flattened once: walking their modules would cost milliseconds a call."""

    leaves: list[Array]
    structure: Any = struct.field(pytree_node=False)

    @classmethod
    def of(cls, target: Target, drafter: Drafter) -> Self:
        return cls(*jax.tree.flatten((target, drafter)))

    @property
    def models(self) -> tuple[Target, Drafter]:
        return jax.tree.unflatten(self.structure, self.leaves)


class Newcomers(NamedTuple):
    """Requests that come with their first call, since a call of their own costs a millisecond."""

    slots: Int[Array | np.ndarray, "rows"]
    tokens: Int[Array | np.ndarray, "rows max_length"]
    settings: Settings
    policy_state: Any


class Reply(NamedTuple):
    """What a call did, round by round, and each row's slot and policy state."""

    packed: Packed
    draft_logits: Float[Array, "rounds batch drafts columns"] | None

    @classmethod
    def of(cls, state: State, slots: Int[Array, "batch"], info: Info) -> Self:
        kept = jax.tree.map(lambda x: x.at[slots].get(mode="clip"), state.requests.policy_state)
        return cls(Packed.of(slots, info._replace(draft_logits=None), kept), info.draft_logits)

    def read(self) -> tuple[np.ndarray, Info, Any]:
        """Waits for the call, and gives those three on the host."""
        packed, draft_logits = jax.device_get(self)
        slots, info, kept = packed.unpacked()
        return slots, info._replace(draft_logits=draft_logits), kept


def prefill_chunk(
    weights: Weights, state: State, work: Packed, width: int, extras: Extras
) -> tuple[State, Reply]:
    tables, newcomers, chunk = work.unpacked()
    ready = _with_tables(_admitted(weights, state, *newcomers), tables)
    done, info = prefill(*weights.models, extras.added_to(ready), chunk, width)
    state = state.after(done.requests, done.cache.layers, done.draft_cache.layers)
    slots = jnp.where(chunk.samples, chunk.slots, NOWHERE)
    return state, Reply.of(state, slots, jax.tree.map(lambda x: x[None], info))


def decode_slots(
    weights: Weights, state: State, work: Packed, shape: Decoding
) -> tuple[State, Reply]:
    """Each shard decodes the first `width` in its queue that are running.

    So a request takes over from one that has ended before the host has heard of that.
    """
    (tables, queues), width = work.unpacked(), shape.width
    running = state.requests.live.at[queues].get(mode="fill", fill_value=False)
    rows = jnp.where(running, running.cumsum(axis=1) - 1, width)
    shards, empty = jnp.arange(len(queues))[:, None], jnp.full((len(queues), width), NOWHERE)
    slots = empty.at[shards, rows].set(queues, mode="drop").ravel()
    part = shape.extras.added_to(_with_tables(state, tables).take(slots))
    part = part.replace(draft_tokens=shape.draft_tokens)
    part, info = decode(*weights.models, part, shape.rounds, draft_logits=shape.draft_logits)
    state = state.put(slots, part)
    return state, Reply.of(state, slots, info)


def export(state: State, work: Packed, width: int) -> tuple[dict[str, Array], dict[str, Array]]:
    """A request's arrays that have a row a token, and the rest. Other shards' slots are padding."""
    tables, slots = work.unpacked()
    part = _with_tables(state, tables).take(slots)
    lengths, per_token, per_request = part.requests.lengths, _named(()), _named(part.requests.carry)
    for side, cache in zip(_SIDES, part.caches, strict=True):
        view = cache.view(jnp.zeros_like(lengths), lengths, jnp.arange(width))
        exported = [layer.memory.export(view, layer) for layer in cache.layers]
        per_token |= _named({side: [one.per_token for one in exported]})
        per_request |= _named({side: [one.per_request for one in exported]})
    return jax.tree.map(lambda x: x[slots.argmin()], (per_token, per_request))


def adopt(
    weights: Weights,
    state: State,
    work: Packed,
    entries: dict[str, Array],
    carry: dict[str, Array],
) -> State:
    """The inverse of `export`, for a newcomer. Each model's cache takes its span of positions."""
    tables, newcomer, slots, spans = work.unpacked()
    state = _admitted(weights, state, *newcomer)
    part = _with_tables(state, tables).take(slots)
    offsets = jnp.arange(max(map(len, entries.values()), default=1))

    def within(arrays: dict[str, Array], prefix: str) -> dict[str, Array]:
        own = {n.removeprefix(prefix): x for n, x in arrays.items() if n.startswith(prefix)}
        return {name: jnp.stack([x] * len(slots)) for name, x in own.items()}

    def filled(side: str, cache: KVCache, span: Array) -> Caches:
        (first, end), zeros = span, jnp.zeros_like(slots)
        counts = jnp.where(slots == NOWHERE, 0, end)
        view = cache.view(zeros, counts, offsets, shared_below=zeros + first)
        return tuple(
            layer.memory.adopt(view, layer, Exported(*(within(x, name) for x in (entries, carry))))
            for name, layer in ((f"{side}.{i}.", layer) for i, layer in enumerate(cache.layers))
        )

    def taken_over(fresh: Any) -> Any:
        """What the hand-off lacks keeps the value that admission gave it."""
        given = (carry.get(name, x) for name, x in _named(fresh).items())
        given = jax.tree.unflatten(jax.tree.structure(fresh), given)
        return jax.tree.map(lambda old, new: jnp.broadcast_to(new, old.shape), fresh, given)

    requests = part.requests.replace(
        lengths=jnp.full_like(slots, spans[0, 1]),
        status=jnp.full_like(slots, Status.RUNNING),
        carry=taken_over(part.requests.carry),
    )
    return state.put(slots, part.after(requests, *map(filled, _SIDES, part.caches, spans)))


def erase_pages(state: State, pages: Int[Array, "pages"]) -> State:
    """Zeroes pages of the drafter's, for the ablation in which it starts blind."""

    def erased(layer: LayerCache) -> LayerCache:
        zeroed = jax.tree.map(lambda x: x.at[pages].set(0, mode="drop"), layer)
        return zeroed if layer.memory.retention == FOREVER else layer

    return state.after(
        state.requests, state.cache.layers, tuple(map(erased, state.draft_cache.layers))
    )


def _admitted(weights: Weights, state: State, slots: Array, *rows: Any) -> State:
    """Starts slots afresh, so that nothing of their last occupants is left."""
    fresh = Requests.fresh(*weights.models, *rows)
    return state.replace(requests=state.requests.put(slots, fresh))


def _with_tables(state: State, tables: Tables) -> State:
    target, draft = ({r: tables.ids[pool] for r, pool in own} for own in tables.pools)
    return state.replace(
        cache=state.cache.replace(page_tables=target),
        draft_cache=state.draft_cache.replace(page_tables=draft),
    )


def _named(tree: Any) -> dict[str, Array]:
    """Arrays by dotted path. A bare carry is "state", as it would be called beside a seed."""
    name = partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(path) or "state": x for path, x in jax.tree.leaves_with_path(tree)}

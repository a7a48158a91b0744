"""The pure functions that an engine compiles. Each takes the weights and the state first.

Between calls the state has no page tables: the host owns those, and sends them with each call.
"""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from specdec.cache import NOWHERE, Cache
from specdec.drafters.base import Drafter
from specdec.models.transformer import Transformer
from specdec.models.view import LayerSpec, Pools
from specdec.prefill import Chunk, prefill
from specdec.settings import Settings
from specdec.state import Requests, State, Status
from specdec.step import Info, decode

type Tables = Int[Array, "pools slots max_pages"]


class Weights(struct.PyTreeNode):
    """Both models, flattened once: walking their modules would cost milliseconds a call."""

    leaves: list[Array]
    structure: Any = struct.field(pytree_node=False)

    @classmethod
    def of(cls, target: Transformer, drafter: Drafter) -> Self:
        return cls(*jax.tree.flatten((target, drafter)))

    @property
    def models(self) -> tuple[Transformer, Drafter]:
        return jax.tree.unflatten(self.structure, self.leaves)


def admit(
    weights: Weights, requests: Requests, slots: Array, tokens: Array, settings: Settings
) -> Requests:
    """Starts slots afresh, so that nothing of their last occupants is left."""
    return requests.put(slots, Requests.fresh(*weights.models, tokens, settings))


def prefill_chunk(
    weights: Weights, state: State, tables: Tables, chunk: Chunk, width: int
) -> tuple[State, Info]:
    after, info = prefill(*weights.models, _with_tables(state, tables), chunk, width)
    return _with_tables(after, None), jax.tree.map(lambda x: x[None], info)


def decode_slots(
    weights: Weights, state: State, tables: Tables, slots: Array, rounds: int, draft_logits: bool
) -> tuple[State, Info]:
    part = _with_tables(state, tables).take(slots)
    part, info = decode(*weights.models, part, rounds, draft_logits=draft_logits)
    return state.put(slots, part), info


def export(
    state: State, tables: Tables, slots: Int[Array, "shards"], width: int
) -> tuple[dict[str, Array], dict[str, Array]]:
    """One request's entries in token order, and its carry. Other shards' slots are padding."""
    part, shard = _with_tables(state, tables).take(slots), slots.argmin()
    lengths = part.requests.lengths

    def read(cache: Cache) -> Pools:
        view = cache.view(jnp.zeros_like(lengths), lengths, jnp.arange(width))
        return tuple(map(view.read, cache.pools))

    entries = by_entry_name(read(part.cache), read(part.draft_cache))
    return jax.tree.map(lambda x: x[shard], (entries, _named(part.requests.carry)))


def adopt(
    weights: Weights,
    state: State,
    tables: Tables,
    slots: Int[Array, "shards"],
    spans: Int[Array, "2 2"],
    entries: dict[str, Array],
    carry: dict[str, Array],
) -> State:
    """The inverse of `export`, into a slot just admitted. Each pool takes its span of positions."""
    part, (target, drafter) = _with_tables(state, tables).take(slots), weights.models
    offsets = jnp.arange(len(next(iter(entries.values()))))

    def filled(side: str, cache: Cache, spec: tuple[LayerSpec, ...], span: Array) -> Cache:
        def rows(layer: int, name: str) -> Array:
            stored = entries[f"{side}.{layer}.{name}"].reshape(-1, *spec[layer][name])
            return jnp.stack([stored] * len(slots))

        first, end = span
        counts, wanted = (
            jnp.where(slots == NOWHERE, 0, end),
            jnp.where(offsets < first, end, offsets),
        )
        view = cache.view(jnp.zeros_like(slots), counts, wanted)
        pools = (view.write(p, {n: rows(i, n) for n in p}) for i, p in enumerate(cache.pools))
        return cache.replace(pools=tuple(pools))

    cache = filled("target", part.cache, target.cache_spec, spans[0])
    draft_cache = filled("draft", part.draft_cache, drafter.cache_spec, spans[1])

    # What the hand-off lacks keeps the value that admission gave it: for a seed, its sentinel.
    fresh = _named(part.requests.carry)
    leaves = [jnp.broadcast_to(carry.get(name, x), x.shape) for name, x in fresh.items()]
    requests = part.requests.replace(
        lengths=jnp.full_like(slots, spans[0, 1]),
        status=jnp.full_like(slots, Status.RUNNING),
        carry=jax.tree.unflatten(jax.tree.structure(part.requests.carry), leaves),
    )
    return state.put(slots, part.replace(requests=requests, cache=cache, draft_cache=draft_cache))


def erase_pages(state: State, pages: Int[Array, "pages"]) -> State:
    """Zeroes pages of the drafter's pool, for the ablation in which it starts blind."""
    pools = jax.tree.map(lambda x: x.at[pages].set(0, mode="drop"), state.draft_cache.pools)
    return state.replace(draft_cache=state.draft_cache.replace(pools=pools))


def by_entry_name(target: Pools, draft: Pools) -> dict[str, Array]:
    """Both caches' arrays under their names in a hand-off, such as "draft.0.keys"."""
    return _named({"target": target, "draft": draft})


def _with_tables(state: State, tables: Tables | None) -> State:
    target, draft = (None, None) if tables is None else (tables[0], tables[-1])
    return state.replace(
        cache=state.cache.replace(page_table=target),
        draft_cache=state.draft_cache.replace(page_table=draft),
    )


def _named(tree: Any) -> dict[str, Array]:
    """Arrays by dotted path. A bare carry is "state", as it would be called beside a seed."""
    name = partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(path) or "state": x for path, x in jax.tree.leaves_with_path(tree)}

"""Everything that a round reads and changes, as one pytree of fixed shapes."""

import enum
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Int

from specdec.drafters.base import Carry, Drafter
from specdec.errors import SpecdecError
from specdec.families.target import Target
from specdec.memory.kind import Caches
from specdec.memory.kv_cache import KVCache
from specdec.policy.base import Policy
from specdec.policy.draft import Draft
from specdec.policy.settings import Settings
from specdec.policy.trial import Trial


class Status(enum.IntEnum):
    """Where a request stands.

    >>> Status(2).name
    'STOP'
    """

    IDLE = 0
    """An empty slot, or a prompt that is not yet in the cache."""
    RUNNING = 1
    STOP = 2
    LENGTH = 3
    ERROR = 4
    """The target's logits held NaN."""


class Requests(struct.PyTreeNode):
    """What belongs to each request and must travel with it, one row each.

    Attributes:
        tokens: The prompt, the output so far, then padding.
        lengths: Global tokens in the caches. `tokens[lengths]` is the anchor: the newest token,
            which the target has not processed yet.
    """

    tokens: Int[Array, "batch length"]
    lengths: Int[Array, "batch"]
    status: Int[Array, "batch"]
    settings: Settings
    carry: Carry
    policy_state: Any = None

    @classmethod
    def fresh(
        cls,
        target: Target,
        drafter: Drafter,
        tokens: Int[Array, "batch length"],
        settings: Settings,
        policy_state: Any = None,
    ) -> Self:
        """Requests that have yet to be prefilled."""
        lengths = jnp.zeros(len(tokens), jnp.int32)
        # The enum itself would give a weak type, and the second round would compile again.
        status = jnp.full(len(tokens), Status.IDLE.value, jnp.int32)
        carry = drafter.init_carry(target, len(tokens))
        return cls(tokens, lengths, status, settings, carry, policy_state)

    @property
    def live(self) -> Bool[Array, "batch"]:
        return self.status == Status.RUNNING

    def put(self, slots: Int[Array, "rows"], rows: Self) -> Self:
        """Overwrites `slots`. A slot past the end is dropped."""
        return jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), self, rows)


class State(struct.PyTreeNode):
    """The requests and their caches. From `init`, all but the policy splits evenly by request.

    Attributes:
        draft_tokens: How many tokens ahead a round drafts.
        microbatches: The equal parts in which a round runs its batch.
        detailed: Whether rounds report top log-probabilities, and those as sampled.

    >>> from specdec import Plain, init, testing
    >>> state = init(testing.tiny_target(), Plain(), [[1, 2, 3]], greedy_only=True)
    >>> state.requests.lengths.tolist(), state.specs("data").requests.lengths
    ([3], P('data',))
    """

    requests: Requests
    cache: KVCache
    draft_cache: KVCache
    policy: Policy
    draft_tokens: int = struct.field(pytree_node=False)
    microbatches: int = struct.field(pytree_node=False, default=1)
    detailed: bool = struct.field(pytree_node=False, default=False)

    def specs(self, axis: str | tuple[str, ...]) -> Self:
        """Its partition specs for `jax.shard_map`, with the requests split over a mesh's `axis`."""
        whole = jax.tree.map(lambda _: P(), self.policy)
        return jax.tree.map(lambda _: P(axis), self).replace(policy=whole)

    @classmethod
    def stack(cls, states: Sequence[Self]) -> Self:
        """States of one batch size along a new first axis, for `jax.pmap` or `jax.vmap`."""
        batch = len(states[0].requests.tokens)

        def joined(*arrays: Array) -> Array:
            """Each request's share is padded to the longest: its tokens, and its run of pages."""
            if len({x.shape for x in arrays}) == 1:
                return jnp.stack(arrays)
            shares = [x.reshape(batch, -1) for x in arrays]
            widest = max(arrays, key=jnp.size)
            padded = [jnp.pad(x, ((0, 0), (0, (widest.size - x.size) // batch))) for x in shares]
            return jnp.stack(padded).reshape(-1, *widest.shape)

        if len({(len(state.requests.tokens), jax.tree.structure(state)) for state in states}) > 1:
            raise SpecdecError("only states of one batch size, model and set of options stack")
        return jax.tree.map(joined, *states)

    @property
    def caches(self) -> tuple[KVCache, KVCache]:
        """The target's and the drafter's. Given no tables, the requests share out the pages."""
        batch, length = self.requests.tokens.shape
        width = length // self.cache.layout.page_tokens
        cache, draft_cache = (
            one if one.page_tables else one.dealt(batch, width)
            for one in (self.cache, self.draft_cache)
        )
        return cache, draft_cache

    @property
    def settings(self) -> Settings:
        """With this round's randomness. No two rounds have their anchor at one position."""
        settings = self.requests.settings
        return settings.keyed_by(self.requests.lengths) if self.policy.keyed_by_round else settings

    def trial(self, draft: Draft) -> Trial:
        requests = self.requests
        return Trial(draft, requests.tokens, requests.lengths, self.settings, requests.policy_state)

    def after(self, requests: Requests, layers: Caches, draft_layers: Caches) -> Self:
        return self.replace(
            requests=requests,
            cache=self.cache.replace(layers=tuple(layers)),
            draft_cache=self.draft_cache.replace(layers=tuple(draft_layers)),
        )

    def placed(self) -> Self:
        """Sharded alike after every round, or a jitted `step` would compile again."""
        return self.replace(
            requests=self.cache.layout.constrain(self.requests, P("dp")),
            cache=self.cache.placed(),
            draft_cache=self.draft_cache.placed(),
            policy=self.cache.layout.constrain(self.policy, P()),
        )

    def take(self, slots: Int[Array, "rows"]) -> Self:
        """The same pages with only these requests. A slot past the end gives an idle one."""

        def rows(x: Array) -> Array:
            taken = jnp.take(x, slots, axis=0, mode="fill", fill_value=0)
            return self.cache.layout.constrain(taken, P("dp"))

        cache, draft_cache = (
            one.replace(page_tables=jax.tree.map(rows, one.page_tables)) for one in self.caches
        )
        requests = jax.tree.map(rows, self.requests)
        return self.replace(requests=requests, cache=cache, draft_cache=draft_cache)

    def put(self, slots: Int[Array, "rows"], part: Self) -> Self:
        """The inverse of `take`: adopts a part's requests and pages."""
        requests = self.requests.put(slots, part.requests)
        return self.after(requests, part.cache.layers, part.draft_cache.layers)

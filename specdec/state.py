"""Everything that a round reads and changes, as one pytree of fixed shapes."""

import enum
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Int

from pallas_kernels.backends import target_device
from specdec.cache import Cache
from specdec.drafters.base import Carry, Drafter
from specdec.errors import SpecdecError, whole_number
from specdec.models.transformer import Transformer
from specdec.settings import Settings


class Status(enum.IntEnum):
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

    @classmethod
    def fresh(
        cls,
        target: Transformer,
        drafter: Drafter,
        tokens: Int[Array, "batch length"],
        settings: Settings,
    ) -> Self:
        """Requests that have yet to be prefilled."""
        lengths = jnp.zeros(len(tokens), jnp.int32)
        # The enum itself would give a weak type, and the second round would compile again.
        status = jnp.full(len(tokens), Status.IDLE.value, jnp.int32)
        return cls(tokens, lengths, status, settings, drafter.init_carry(target, len(tokens)))

    @property
    def live(self) -> Bool[Array, "batch"]:
        return self.status == Status.RUNNING

    def put(self, slots: Int[Array, "rows"], rows: Self) -> Self:
        """Overwrites `slots`. A slot past the end is dropped."""
        return jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), self, rows)


class State(struct.PyTreeNode):
    """The requests and their caches.

    Attributes:
        draft_tokens: How many tokens ahead a round drafts.
        microbatches: The equal parts in which a round runs its batch.
    """

    requests: Requests
    cache: Cache
    draft_cache: Cache
    draft_tokens: int = struct.field(pytree_node=False)
    microbatches: int = struct.field(pytree_node=False, default=1)

    def take(self, slots: Int[Array, "rows"]) -> Self:
        """The same pools with only these requests. A slot past the end gives an idle one."""

        def rows(x: Array) -> Array:
            taken = jnp.take(x, slots, axis=0, mode="fill", fill_value=0)
            return self.cache.layout.constrain(taken, P("dp"))

        return self.replace(
            requests=jax.tree.map(rows, self.requests),
            cache=self.cache.replace(page_table=rows(self.cache.page_table)),
            draft_cache=self.draft_cache.replace(page_table=rows(self.draft_cache.page_table)),
        )

    def put(self, slots: Int[Array, "rows"], part: Self) -> Self:
        """The inverse of `take`: adopts a part's requests and pools."""
        return self.replace(
            requests=self.requests.put(slots, part.requests),
            cache=self.cache.replace(pools=part.cache.pools),
            draft_cache=self.draft_cache.replace(pools=part.draft_cache.pools),
        )


def check_models(target: Transformer, drafter: Drafter) -> None:
    """Refuses what is not a target and a drafter made for it."""
    for model, kind in (target, Transformer), (drafter, Drafter):
        if not isinstance(model, kind):
            raise SpecdecError(
                f"expected a {kind.__name__}, got {model!r:.60}; Engine.from_pretrained takes names"
            )
    if jax.config.jax_enable_x64:
        raise SpecdecError("specdec counts in 32 bits: use it under `with jax.enable_x64(False)`")
    drafter.check(target)


def round_reach(drafter: Drafter, draft_tokens: int) -> int:
    """Positions that a round may write, from the anchor's on. Verification writes too."""
    return max(drafter.reach(draft_tokens), draft_tokens + 1)


def resolve_draft_tokens(drafter: Drafter, wanted: int | None) -> int:
    """The drafts a round: what was asked for if the drafter can give it, or else its default."""
    if wanted is None and drafter.default_draft_tokens is not None:
        return drafter.default_draft_tokens
    if wanted is None:  # Verifying one more draft is nearly free on an accelerator, not on a CPU.
        usual = 3 if target_device().platform == "cpu" else 5
        return min(usual, drafter.max_draft_tokens or usual)
    wanted, most = whole_number("draft_tokens", wanted), drafter.max_draft_tokens
    if most is not None and 0 < most < wanted:
        raise SpecdecError(f"this drafter gives at most {most} draft tokens, got {wanted}")
    return 0 if most == 0 else wanted

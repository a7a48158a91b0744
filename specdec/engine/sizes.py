"""Every size that an engine's options leave open, the page pools' above all."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from specdec.drafters.base import Drafter
from specdec.engine.options import Options
from specdec.engine.tuner import draft_lengths
from specdec.errors import SpecdecError
from specdec.families.target import Target
from specdec.memory.kind import FOREVER, Retention
from specdec.parallel.layout import Layout
from specdec.policy.params import SamplingParams
from specdec.policy.settings import Settings
from specdec.round.prefill import piece_width
from specdec.round.start import round_reach

TARGET, DRAFTER = 0, 1

_CPU_BUDGET = 1 << 30


class PoolSize(NamedTuple):
    """A pool of page ids.

    Attributes:
        serves: The models whose layers of this retention use it: `TARGET`, `DRAFTER` or both.
        reused: Whether its pages enter the prefix cache.
    """

    retention: Retention
    serves: tuple[int, ...]
    reused: bool
    pages: int = 0


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """All that the host needs to know of the models. Counts are for one data-parallel shard.

    Attributes:
        rows: Requests in a round.
        slots: Requests on the device. Those beyond the rows are prefilled, and wait for a row.
        pools: The first is the target's for the layers that keep every token.
        blind: Whether the drafter's pools ignore prefix hits: the ablation.
        reach: Positions that a round may write, from the anchor's on.
        piece: Tokens in a piece of a prefill chunk.
        pieces: Pieces in a full chunk.
    """

    shards: int
    rows: int
    slots: int
    max_length: int
    page_tokens: int
    table_width: int
    pools: tuple[PoolSize, ...]
    blind: bool
    draft_tokens: int
    reach: int
    lookahead: int
    rounds: int
    piece: int
    pieces: int

    @property
    def pages(self) -> int:
        """In each pool that keeps every token."""
        return self.pools[0].pages

    @property
    def chunk_widths(self) -> list[int]:
        """The pieces in each shape of chunk: a few short prompts need not pay for a full one."""
        eighths = (1, 3, 8) if self.pieces >= 8 else (8,)
        return [self.pieces * count // 8 for count in eighths]

    def pages_for(self, length: int) -> int:
        """Pages that a request needs to run a round with `length` tokens in the cache."""
        return -(-(length + self.reach) // self.page_tokens)

    def pool_of(self, model: int, retention: Retention) -> int:
        """A window that has no pool of its own shares the one that keeps every token."""
        own = {pool.retention: i for i, pool in enumerate(self.pools) if model in pool.serves}
        return own.get(retention, own[FOREVER])

    @classmethod
    def of(cls, target: Target, drafter: Drafter, options: Options) -> Self:
        layout, limit = options.layout, target.config.max_length
        max_length = options.max_length or limit
        if max_length > limit:
            raise SpecdecError(f"max_length is {max_length}, but the model's limit is {limit}")
        draft_tokens = draft_lengths(drafter, options.draft_tokens)[-1]
        reach, rows = round_reach(drafter, draft_tokens), options.batch_size // layout.size("dp")
        piece = piece_width(min(64, options.chunk_tokens), layout)
        sizes = cls(
            shards=layout.size("dp"),
            rows=rows,
            # Without overlap the host hears of every ending in time to fill the row itself.
            slots=rows + math.ceil(rows / 4) if options.overlap else rows,
            max_length=max_length,
            page_tokens=layout.page_tokens,
            table_width=-(-(max_length + reach) // layout.page_tokens),
            pools=_pools(target, drafter, options),
            blind=options.draft_cache == "separate-blind",
            draft_tokens=draft_tokens,
            reach=reach,
            lookahead=drafter.lookahead,
            rounds=options.rounds,
            piece=piece,
            pieces=max(1, options.chunk_tokens // piece),
        )
        if options.cache_pages:
            return sizes._with_pages(options.cache_pages)

        budget = options.memory_budget or _default_budget()
        sizes = sizes._with_room_for_states(target, drafter, options, budget)
        # A whole window for every slot can cost more than it saves, if the budget is small.
        others = tuple(p for p in sizes.pools if p.retention == FOREVER or p.retention.writes)
        useful = sizes.rows * sizes.table_width
        offers = [
            (one, one._affordable(target, drafter, options, budget))
            for one in dict.fromkeys([sizes, replace(sizes, pools=others)])
        ]
        sizes, pages = max(offers, key=lambda offer: min(offer[1], useful))
        if pages < 1:
            fixed, page = sizes._bytes(target, drafter, options)
            raise SpecdecError(
                f"a memory_budget of {budget} bytes holds no page: "
                f"the requests take {fixed}, and a page {page}"
            )
        return sizes._with_pages(pages if options.memory_budget else min(pages, useful))

    def _with_room_for_states(
        self, target: Target, drafter: Drafter, options: Options, budget: int
    ) -> Self:
        """Fewer slots, if their recurrent states would take over three quarters of the budget."""
        sizes = self._page_bytes(target, drafter, options)
        states = sum(self._enough(kind) * size for kind, size in sizes.items() if kind.writes)
        if 4 * states <= 3 * budget:
            return self
        parts = options.microbatches
        slots = max(self.slots * 3 * budget // (4 * states), parts)
        return replace(self, slots=slots, rows=min(self.rows, slots // parts * parts))

    def _with_pages(self, pages: int) -> Self:
        pools = (p._replace(pages=self._enough(p.retention) or pages) for p in self.pools)
        return replace(self, pools=tuple(pools))

    def _enough(self, retention: Retention) -> int:
        """Pages that never run out: for every slot's two calls in flight, and for a chunk.

        That is 0 if every token is kept, where it depends on the requests.
        """
        if not retention.reads:
            return 0
        one_call, two_calls = (
            retention.span((rounds - 1) * (self.draft_tokens + 1) + self.reach, self.page_tokens)
            for rounds in (self.rounds, 2 * self.rounds)
        )
        # A state's snapshots are held only until its first call. One page more is for the cache.
        held = max(one_call + retention.writes, two_calls + 1)
        chunk = 0 if retention.writes else -(-self.pieces * self.piece // self.page_tokens)
        return min(self.slots * held + chunk, self.slots * self.table_width)

    def _affordable(self, target: Target, drafter: Drafter, options: Options, budget: int) -> int:
        """Separate pools get this many pages each, which splits a budget by their bytes a token."""
        fixed, page = self._bytes(target, drafter, options)
        return (
            (budget - fixed) // page if page else self.slots * self.table_width * (fixed <= budget)
        )

    def _page_bytes(self, target: Target, drafter: Drafter, options: Options) -> Counter[Retention]:
        """On one device, over all the layers of each retention."""
        layout, page_bytes = options.layout, Counter[Retention]()
        for index, model in enumerate((target, drafter)):
            for memory in model.memories:
                retention = self.pools[self.pool_of(index, memory.retention)].retention
                for shape, dtype, spec in memory.pages(layout, target.dtype).values():
                    ranks = math.prod(layout.size(axis) for axis in spec[1:] if axis)
                    page_bytes[retention] += math.prod(shape) // ranks * np.dtype(dtype).itemsize
        return page_bytes

    def _bytes(self, target: Target, drafter: Drafter, options: Options) -> tuple[int, int]:
        """On one device: of the requests' own state with the pools that it fixes, and of a page."""
        page_bytes = self._page_bytes(target, drafter, options)
        kept = jax.eval_shape(lambda: (drafter.init_carry(target, 1), options.rule.init_state(1)))
        row = jax.tree.leaves((kept, Settings.of([0], SamplingParams(), target.config, 2)))
        row_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in row)
        fixed = self.shards * self.slots * (row_bytes + 4 * (self.max_length + 2))
        fixed += sum(self._enough(retention) * size for retention, size in page_bytes.items())
        return fixed, page_bytes[FOREVER]


def _pools(target: Target, drafter: Drafter, options: Options) -> tuple[PoolSize, ...]:
    shareable = target.supports_shared_draft_layers
    mode = options.draft_cache or ("shared" if shareable else "separate")
    if mode == "shared" and not shareable:
        raise SpecdecError("this model sets supports_shared_draft_layers = False")
    groups = [(TARGET, DRAFTER)] if mode == "shared" else [(TARGET,), (DRAFTER,)]
    kept = [{memory.retention for memory in model.memories} for model in (target, drafter)]
    blind = (DRAFTER,) if mode == "separate-blind" else None
    return tuple(
        PoolSize(retention, serves, reused=options.prefix_cache and serves != blind)
        for serves in groups
        for retention in sorted({FOREVER}.union(*(kept[model] for model in serves)))
    )


def free_bytes() -> int | None:
    """The least that any host's accelerators have free, so that all decide alike; None on a CPU."""
    stats = [device.memory_stats() for device in jax.local_devices()]
    if not all(stats) or jax.default_backend() == "cpu":
        return None
    mebibytes = min(one["bytes_limit"] - one["bytes_in_use"] for one in stats) >> 20
    return int(multihost_utils.process_allgather(np.int32(mebibytes)).min()) << 20


def fits_again(weights: Sequence[jax.Array], layout: Layout) -> bool:
    """Whether a copy takes at most half of the free memory. If not, nobody can train them here."""
    free, ranks = free_bytes(), layout.size(layout.split(0))
    return free is None or 2 * sum(x.nbytes for x in weights) // ranks <= free


def _default_budget() -> int:
    """Half of an accelerator's free memory, which leaves room for activations."""
    return _CPU_BUDGET if (free := free_bytes()) is None else free // 2

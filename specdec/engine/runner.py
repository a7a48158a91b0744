"""The engine's one door to the device: it owns the state, and sends the scheduler's plans to it."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jax.sharding import make_single_device_sharding

from pallas_kernels import record_choices
from specdec.cache import NOWHERE, Cache
from specdec.drafters.base import Drafter
from specdec.engine import programs
from specdec.engine.handoff import padded_length
from specdec.engine.options import Options
from specdec.engine.scheduler import Piece, Seat
from specdec.engine.sizes import Sizes
from specdec.errors import SpecdecError
from specdec.models.fingerprint import fingerprint
from specdec.models.transformer import Transformer
from specdec.parallel.weights import shard_weights
from specdec.params import SamplingParams
from specdec.prefill import Chunk
from specdec.settings import Settings
from specdec.state import Requests, State
from specdec.step import Info

_ADMITTED_AT_ONCE = 8

GPU_OPTIONS = {
    # With its loops and branches inside, a call is one CUDA graph. Otherwise the host waits for
    # every predicate, which both slows the rounds and keeps it from working ahead.
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
    ),
    "xla_gpu_graph_min_graph_size": 1,
    # Merging two projections of one input would copy their weights in every call.
    "xla_gpu_dot_merger_threshold_mb": 0,
}


class Call(NamedTuple):
    """A call that may still be running: its seats by row, and its rounds (0 for a prefill)."""

    seats: dict[int, Seat]
    rounds: int
    info: Info


class Runner:
    def __init__(self, target: Transformer, drafter: Drafter, options: Options, sizes: Sizes):
        self.options, self.sizes, self.layout = options, sizes, options.layout
        home = next(iter(jnp.asarray(target.norm.weight[...]).devices()))
        self._everywhere = self.layout.sharding(P()) or make_single_device_sharding(home)
        self._blank = Settings.of([0], SamplingParams(), target.config, 2, options.greedy_only)
        self._widths: set[int] = set()
        self.hold(programs.Weights.of(target, drafter))
        self.state = self._allocate()

        # Outputs keep the inputs' shardings, or the second call would compile again.
        state = jax.tree.map(lambda x: x.sharding, self.state)
        updating: Callable = partial(jax.jit, donate_argnums=1)
        tuning = None if home.platform == "tpu" else GPU_OPTIONS  # a CPU checks and ignores them
        outputs = state, self._everywhere
        reporting = partial(updating, out_shardings=outputs, compiler_options=tuning)
        own = _own_copies(_outline((self.weights, self.state)))
        self._admit = updating(own(programs.admit), out_shardings=self._everywhere)
        self._prefill = reporting(own(programs.prefill_chunk), static_argnums=4)
        self._decode = reporting(own(programs.decode_slots), static_argnums=(4, 5))
        self._adopt = updating(own(programs.adopt), out_shardings=state)
        self._export = jax.jit(own(programs.export), static_argnums=3, out_shardings=outputs[1])
        self._erase = jax.jit(own(programs.erase_pages), donate_argnums=0, out_shardings=state)

    def conformed(self, target: Transformer, drafter: Drafter) -> programs.Weights:
        """New weights in the types of the present ones, if they can take their place."""
        for new, old in zip((target, drafter), self.given.models, strict=True):
            if _outline(new) != _outline(old):
                raise SpecdecError(
                    f"new weights must come in a {type(old).__name__} with the same configuration "
                    f"as the engine's, and this {type(new).__name__} differs"
                )
        pairs = zip(jax.tree.leaves((target, drafter)), self.given.leaves, strict=True)
        return self.given.replace(leaves=[new.astype(old.dtype) for new, old in pairs])

    def hold(self, weights: programs.Weights) -> None:
        given = self._placed(*weights.models)
        target, drafter = given.models
        prepared = self._placed(target, drafter.prepared(target))
        self.__dict__.pop("identity", None)
        self.given, self.weights = given, prepared

    def recover(self) -> None:
        """A call that was interrupted may have consumed the state without returning the next."""
        if any(x.is_deleted() for x in jax.tree.leaves(self.state)):
            del self.state
            self.state = self._allocate()

    @cached_property
    def identity(self) -> str:
        """Names the models and their weights, whatever the mesh."""
        target, drafter = self.given.models
        digest = fingerprint(target, drafter)
        return f"{target.config.family}/{target.dtype}/taps{list(drafter.taps)}/{digest}"

    @property
    def entry_widths(self) -> dict[str, int]:
        """What a hand-off must hold. A TPU stores latents wider than other devices do."""
        pools = programs.by_entry_name(self.state.cache.pools, self.state.draft_cache.pools)
        return {name: pool.shape[-1] for name, pool in pools.items()}

    def admit(self, seats: Sequence[Seat], tables: np.ndarray) -> None:
        for first in range(0, len(seats), _ADMITTED_AT_ONCE):
            self._admit_group(seats[first : first + _ADMITTED_AT_ONCE])
        for seat in seats:
            if seat.request.handoff:
                self._take_in(seat, tables)
            elif self.sizes.blind and seat.reused:
                pages = np.full(self.sizes.table_width, NOWHERE, np.int32)
                skipped = seat.pages[1][: seat.reused // self.sizes.page_tokens]
                pages[: len(skipped)] = np.add(skipped, seat.shard * self.sizes.pages)
                self.state = self._erase(self.state, pages)

    def prefill(self, pieces: Sequence[Piece], tables: np.ndarray) -> Call:
        seats = [piece.seat for piece in pieces]
        width = next(w for w in self.sizes.chunk_widths if w >= self._busiest(seats))
        chunk, sampling = self._blank_chunk(width), {}
        for row, (seat, start, count, ends) in zip(self._rows(seats, width), pieces, strict=True):
            samples = ends and not seat.request.output
            values = seat.slot, start, count, ends, samples
            for column, value in zip(chunk, values, strict=True):
                column[row] = value
            if samples:
                sampling[row] = seat
        self.state, info = self._prefill(*self._arguments(tables), chunk, self.sizes.piece)
        return _sent(sampling, 0, info)

    def decode(self, seats: Sequence[Seat], tables: np.ndarray, demand: int) -> Call:
        """Runs a call's rounds, in a batch with room for `demand` requests if slots allow."""
        slots = self._blank_slots(self._busiest(seats), demand)
        rows = self._rows(seats, len(slots) // self.sizes.shards)
        slots[rows] = [seat.slot for seat in seats]
        statics = self.sizes.rounds, self.options.draft_logits
        self.state, info = self._decode(*self._arguments(tables), slots, *statics)
        return _sent(dict(zip(rows, seats, strict=True)), self.sizes.rounds, info)

    def warm_up(self, tables: np.ndarray, demand: int) -> None:
        """Compiles the programs side by side, then runs each on padding alone."""
        sizes, slots = self.sizes, self._blank_slots(0, demand)
        calls: list[Any] = [(self._decode, (slots, sizes.rounds, self.options.draft_logits))]
        calls += [(self._prefill, (self._blank_chunk(w), sizes.piece)) for w in sizes.chunk_widths]
        with ThreadPoolExecutor() as threads:
            lowered = (program.lower(*self._arguments(tables), *rest) for program, rest in calls)
            compiling = [threads.submit(one.compile) for one in lowered]
            self._admit_group([])
        for future, (program, rest) in zip(compiling, calls, strict=True):
            future.result()
            self.state, _ = program(*self._arguments(tables), *rest)
        jax.block_until_ready(self.state)

    def backends(self, tables: np.ndarray) -> list[str]:
        """The back end of each operation in a round, found by tracing one."""
        slots = np.zeros(self.sizes.shards * self.options.microbatches, np.int32)
        with record_choices() as choices:
            self._decode.eval_shape(self.weights, self.state, tables, slots, 1, False)
        return list(dict.fromkeys(f"{operation}: {choice}" for operation, choice in choices))

    def export(self, seat: Seat, tables: np.ndarray) -> tuple[dict[str, Any], dict[str, Any]]:
        width = padded_length(seat.request.prompt_length)
        return self._export(self.state, tables.copy(), self._alone(seat), width)

    def _take_in(self, seat: Seat, tables: np.ndarray) -> None:
        request, handoff = seat.request, seat.request.handoff
        assert handoff is not None
        # Reused pages are shared, and so are not written. A blind drafter's pool reused none.
        starts = [seat.reused, 0 if self.sizes.blind else seat.reused]
        spans = np.array([[start, request.prompt_length] for start in starts], np.int32)
        arrays = jax.device_put((handoff.entries, handoff.carry), self._everywhere)
        arguments = *self._arguments(tables), self._alone(seat), spans
        self.state, request.handoff = self._adopt(*arguments, *arrays), None

    def _admit_group(self, seats: Sequence[Seat]) -> None:
        slots = np.full(_ADMITTED_AT_ONCE, NOWHERE, np.int32)
        tokens = np.zeros((_ADMITTED_AT_ONCE, self.sizes.max_length), np.int32)
        settings = [self._blank] * _ADMITTED_AT_ONCE
        for row, seat in enumerate(seats):
            slots[row], settings[row] = seat.slot, seat.request.settings
            tokens[row, : len(seat.request.tokens)] = seat.request.tokens
        arguments = self.weights, self.state.requests, slots, tokens, Settings.stack(settings)
        self.state = self.state.replace(requests=self._admit(*arguments))

    def _arguments(self, tables: np.ndarray) -> tuple[programs.Weights, State, np.ndarray]:
        # A copy, since the scheduler goes on changing its tables while the call is in flight.
        return self.weights, self.state, tables.copy()

    def _blank_chunk(self, width: int) -> Any:
        columns: list[Any] = [np.zeros(width * self.sizes.shards, kind) for kind in "iii??"]
        columns[0][:] = NOWHERE
        return Chunk(*columns)

    def _blank_slots(self, busiest: int, demand: int) -> np.ndarray:
        sizes, parts = self.sizes, self.options.microbatches
        needed = max(busiest, min(-(-demand // sizes.shards), sizes.slots))
        # Padding is cheaper than compiling, so any batch that has been compiled and fits will do.
        width = min((w for w in self._widths if w >= needed), default=0)
        width = width or -(-min(1 << (needed - 1).bit_length(), sizes.slots) // parts) * parts
        self._widths.add(width)
        return np.full(width * sizes.shards, NOWHERE, np.int32)

    def _busiest(self, seats: Sequence[Seat]) -> int:
        return int(np.bincount([seat.shard for seat in seats], minlength=1).max())

    def _rows(self, seats: Sequence[Seat], width: int) -> list[int]:
        """A row for each, within its shard's block of `width`."""
        blocks = [iter(range(s * width, (s + 1) * width)) for s in range(self.sizes.shards)]
        return [next(blocks[seat.shard]) for seat in seats]

    def _alone(self, seat: Seat) -> np.ndarray:
        return np.where(np.arange(self.sizes.shards) == seat.shard, seat.slot, NOWHERE).astype("i4")

    def _placed(self, target: Transformer, drafter: Drafter) -> programs.Weights:
        if self.layout.mesh is None:
            return jax.device_put(programs.Weights.of(target, drafter), self._everywhere)
        return programs.Weights.of(*shard_weights((target, drafter), self.layout))

    def _allocate(self) -> State:
        sizes, (target, drafter) = self.sizes, self.weights.models
        batch = sizes.shards * sizes.slots
        tokens = np.zeros((batch, sizes.max_length), np.int32)
        fresh = jax.jit(Requests.fresh, out_shardings=self._everywhere)
        requests = fresh(target, drafter, tokens, Settings.stack([self._blank] * batch))
        caches = [
            Cache.allocate(model.cache_spec, sizes.pages, None, self.layout, target.dtype)
            for model in (target, drafter)
        ]
        if self.layout.mesh is None:
            caches = jax.device_put(caches, self._everywhere)
        return State(requests, caches[0], caches[1], sizes.draft_tokens, self.options.microbatches)


def _outline(tree: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(np.shape, leaves))


@lru_cache(maxsize=8)
def _own_copies(outline: Hashable) -> Callable[[Callable], Callable]:
    """Gives engines of one outline their own copy of each function to compile.

    JAX keeps a function's programs for as long as the function lives, and a sweep over many engines
    would use up the process's memory maps. A copy lives while it is recent or an engine has it.
    """
    return cache(partial)


def _sent(seats: dict[int, Seat], rounds: int, info: Info) -> Call:
    if seats:
        jax.copy_to_host_async(info)
    return Call(seats, rounds, info)

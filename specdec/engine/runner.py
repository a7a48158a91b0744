"""The engine's one door to the device: it owns the state, and sends the scheduler's plans to it."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jax.sharding import make_single_device_sharding

from pallas_kernels import record_choices
from specdec.drafters.base import Drafter
from specdec.drafters.rounded import rounded_drafter
from specdec.engine import programs
from specdec.engine.arguments import Arguments
from specdec.engine.handoff import padded_length
from specdec.engine.lineage import first_fingerprint
from specdec.engine.options import Options
from specdec.engine.programs import Decoding, Extras
from specdec.engine.scheduler import Piece, Seat
from specdec.engine.sizes import DRAFTER, TARGET, Sizes
from specdec.engine.tuner import Tuner, agreed
from specdec.errors import SpecdecError
from specdec.families.fingerprint import fingerprint
from specdec.families.target import Target
from specdec.layers.quantization import held_like, quantized
from specdec.memory.kind import Retention
from specdec.memory.kv_cache import KVCache
from specdec.parallel.matrices import is_quantized
from specdec.parallel.weights import shard_weights
from specdec.policy.params import SamplingParams
from specdec.policy.settings import Settings
from specdec.round.compiling import CPU_OPTIONS, GPU_OPTIONS
from specdec.round.state import Requests, State

_PADDING = 4
"""How many times the rows that its requests need a batch may have."""


class Call(NamedTuple):
    """A call that may still be running: whom it may answer, and the rounds that it counts for.

    Those are 0 for a prefill. One that drafts nothing may run more, on the same pages.
    `scored` has the pieces whose tokens it scores, each after its row.
    """

    seats: Sequence[Seat]
    rounds: int
    reply: programs.Reply
    scored: Sequence[tuple[int, Piece]] = ()
    draft_tokens: int = 0


class Runner:
    def __init__(self, weights: programs.Weights, options: Options):
        self.options, self.layout = options, options.layout
        target, drafter = weights.models
        home = next(iter(jnp.asarray(weights.leaves[0]).devices()))
        self._everywhere = self.layout.sharding(P()) or make_single_device_sharding(home)
        self.hold(weights)
        self.version = 0
        self.sizes = sizes = Sizes.of(target, drafter, options)
        self.tuner = Tuner(drafter, options.draft_tokens)
        blank = Settings.of([0], SamplingParams(), target.config, 2, options.greedy_only)
        policy_state = jax.tree.map(lambda x: np.asarray(x)[0], options.rule.init_state(1))
        self.arguments = Arguments(sizes, blank, policy_state, (target, drafter))
        self._fresh = jax.jit(Requests.fresh, out_shardings=self._everywhere)
        self._widths = defaultdict[Extras, set[int]](set)

        # Outputs keep the inputs' shardings, or the second call would compile again.
        state = jax.tree.map(lambda x: x.sharding, self.state)
        updating: Callable = partial(jax.jit, donate_argnums=1)
        tuning = {"cpu": CPU_OPTIONS, "tpu": None}.get(home.platform, GPU_OPTIONS)
        outputs = state, self._everywhere
        reporting = partial(updating, out_shardings=outputs, compiler_options=tuning)
        own = _own_copies(_outline((self.weights, self.state)))
        self._prefill = reporting(own(programs.prefill_chunk), static_argnums=(3, 4))
        self._decode = reporting(own(programs.decode_slots), static_argnums=3)
        self._adopt = updating(own(programs.adopt), out_shardings=state)
        self._export = jax.jit(own(programs.export), static_argnums=2, out_shardings=outputs[1])
        self._erase = jax.jit(own(programs.erase_pages), donate_argnums=0, out_shardings=state)

    def conformed(self, target: Target, drafter: Drafter) -> programs.Weights:
        """New weights in the types of the present ones, if they can take their place."""
        for new, old in zip((target, drafter), self.given.models, strict=True):
            if _outline(new, is_quantized) != _outline(old, is_quantized):
                raise SpecdecError(
                    f"new weights must come in a {type(old).__name__} with the same configuration "
                    f"as the engine's, and this {type(new).__name__} differs"
                )
        models = jax.tree.map(held_like, (target, drafter), self.given.models, is_leaf=is_quantized)
        if _outline(weights := self._placed(*models)) != _outline(self.given):
            raise SpecdecError("new quantised weights must be in the format of the engine's")
        return weights

    def hold(self, weights: programs.Weights) -> None:
        (target, drafter), options = weights.models, self.options
        target = quantized(target, options.quantize) if options.quantize else target
        given = self._placed(target, drafter)
        target, drafter = given.models
        drafter = drafter.prepared(target)
        if scheme := options.drafter_scheme(drafter, target):
            drafter = rounded_drafter(drafter, target, scheme)
        prepared = self._placed(target, drafter)
        for name in ("identity", "first_identity"):
            self.__dict__.pop(name, None)
        self.given, self.weights = given, prepared

    def recover(self) -> None:
        """A call that was interrupted may have consumed the state without returning the next."""
        if any(x.is_deleted() for x in jax.tree.leaves(vars(self).get("state"))):
            self.release()

    def release(self) -> None:
        """Frees the state, until it is next needed."""
        vars(self).pop("state", None)

    @cached_property
    def state(self) -> State:
        return self._allocate()

    @cached_property
    def identity(self) -> str:
        """Names the models and their weights, whatever the mesh."""
        return self._identity_by(fingerprint)

    @cached_property
    def first_identity(self) -> str:
        return self._identity_by(first_fingerprint)

    @cached_property
    def entry_widths(self) -> dict[str, int]:
        """What a hand-off must hold. A TPU stores latents wider than other devices do."""
        work = self.arguments.export([], np.zeros((len(self.sizes.pools), 1, 1), np.int32))
        return {n: x.shape[-1] for n, x in self._export.eval_shape(self.state, work, 1)[0].items()}

    def admit(self, seat: Seat, tables: np.ndarray) -> None:
        """Does what must precede its prefill."""
        if seat.request.handoff:
            self._take_in(seat, tables)
        elif self.sizes.blind and seat.reused:
            self.state = self._erase(self.state, self.arguments.reused_draft_pages(seat))

    def prefill(self, pieces: Sequence[Piece], tables: np.ndarray, demand: int) -> Call:
        """`demand` is as for `decode`, or 0 if no round will follow."""
        seats = [piece.seat for piece in pieces]
        busiest, extras = _busiest(seats), _extras(seats)
        width = next(w for w in self.sizes.chunk_widths if w >= busiest)
        work = self.arguments.prefill(pieces, tables, width, extras)
        arguments = work, self.sizes.piece, extras
        if demand and not self._widths[extras] and len(self.tuner.lengths) == 1:
            # The first answer needs both programs, and XLA gives each little more than a core.
            # The rounds take longest to compile, so they start first.
            first_round = self.arguments.decode([], tables), self._decoding(0, demand, extras)
            self._compile([(self._decode, first_round), (self._prefill, arguments)])
        self.state, reply = self._prefill(self.weights, self.state, *arguments)
        rows = zip(self.arguments.rows(seats, width), pieces, strict=True)
        scored = [(row, piece) for row, piece in rows if piece.scored[1]]
        return _sent(Call([piece.seat for piece in pieces if piece.samples], 0, reply, scored))

    def decode(self, seats: Sequence[Seat], tables: np.ndarray, demand: int) -> Call:
        """Runs a call's rounds for the first `seats` that are still running when it starts."""
        shape = self._decoding(_busiest(seats), demand, _extras(seats))
        work = self.arguments.decode(seats, tables)
        asked = [seat.request.params.draft_tokens for seat in seats]
        length, timed = self.tuner.plan(shape, asked)
        if timed:
            jax.block_until_ready(self.state)
        start, planned = time.perf_counter(), self._drafting(shape, length)
        self.state, reply = self._decode(self.weights, self.state, work, planned)
        sent = time.perf_counter()
        if timed and (rounds := reply.read()[1].added.any(axis=1).sum()):
            # Other calls are sent while the one before them runs, so the longer part counts.
            seconds = agreed(max(sent - start, time.perf_counter() - sent), self._everywhere)
            self.tuner.note_time(shape, seconds / rounds, planned.rounds)
        return _sent(Call(seats, shape.rounds, reply, draft_tokens=length))

    def warm_up(self, tables: np.ndarray, demands: Sequence[int], kinds: Iterable[Extras]) -> None:
        """Compiles the programs side by side, then runs each on padding alone."""
        sizes, work = self.sizes, self.arguments.decode([], tables)
        calls: list[Any] = []
        for extras in kinds:
            widths = dict.fromkeys(self._decoding(0, demand, extras) for demand in demands)
            shapes = (self._drafting(one, n) for one in widths for n in self.tuner.lengths)
            chunks = (self.arguments.prefill([], tables, w, extras) for w in sizes.chunk_widths)
            calls += [(self._decode, (work, shape)) for shape in shapes]
            calls += [(self._prefill, (chunk, sizes.piece, extras)) for chunk in chunks]
        self._compile(calls)
        for program, rest in calls:
            self.state, _ = program(self.weights, self.state, *rest)
        jax.block_until_ready(self.state)

    def backends(self, tables: np.ndarray) -> list[str]:
        """The back end of each operation in a round, found by tracing one."""
        work = self.arguments.decode([], tables)
        shape = Decoding(self.options.microbatches, self.sizes.draft_tokens, rounds=1)
        with record_choices() as choices:
            self._decode.eval_shape(self.weights, self.state, work, shape)
        return list(dict.fromkeys(f"{operation}: {choice}" for operation, choice in choices))

    def export(self, seat: Seat, tables: np.ndarray) -> tuple[dict[str, Any], dict[str, Any]]:
        width = padded_length(seat.request.prompt_length)
        return self._export(self.state, self.arguments.export([seat], tables), width)

    def _compile(self, calls: Sequence[tuple[Any, tuple]]) -> None:
        """Each program, for the arguments that follow the state, while the next is traced."""
        with ThreadPoolExecutor() as threads:
            lowered = (program.lower(self.weights, self.state, *rest) for program, rest in calls)
            list(threads.map(jax.stages.Lowered.compile, lowered))

    def _take_in(self, seat: Seat, tables: np.ndarray) -> None:
        request, handoff = seat.request, seat.request.handoff
        assert handoff is not None
        arrays = jax.device_put((handoff.entries, handoff.carry), self._everywhere)
        work = self.arguments.adopt(seat, tables)
        self.state, request.handoff = self._adopt(self.weights, self.state, work, *arrays), None

    def _identity_by(self, naming: Callable[[Target, Drafter], str]) -> str:
        target, drafter = self.given.models
        digest = naming(target, drafter)
        return f"{target.config.family}/{target.dtype}/taps{list(drafter.taps)}/{digest}"

    def _decoding(self, busiest: int, demand: int, extras: Extras) -> Decoding:
        """The program for `busiest` rows now and for `demand` requests at the peak."""
        sizes, parts, widths = self.sizes, self.options.microbatches, self._widths[extras]
        peak = min(max(busiest, -(-demand // sizes.shards)), sizes.rows)
        # Some padding is cheaper than compiling, and a batch's last requests compile nothing.
        if not any(peak <= width <= _PADDING * peak for width in widths):
            widths.add(-(-min(1 << (peak - 1).bit_length(), sizes.rows) // parts) * parts)
        width = min(width for width in widths if width >= min(busiest or peak, sizes.rows))
        return Decoding(width, sizes.draft_tokens, sizes.rounds, self.options.draft_logits, extras)

    def _drafting(self, shape: Decoding, length: int) -> Decoding:
        """The program for another length. It needs no more pages than `shape`, the longest."""
        most = shape.rounds * (shape.draft_tokens + 1)
        rounds = shape.rounds if length else min(self.options.draftless_rounds(shape.width), most)
        return shape._replace(draft_tokens=length, rounds=rounds)

    def _placed(self, target: Target, drafter: Drafter) -> programs.Weights:
        if self.layout.mesh is None:
            return jax.device_put(programs.Weights.of(target, drafter), self._everywhere)
        return programs.Weights.of(*shard_weights((target, drafter), self.layout))

    def _allocate(self) -> State:
        sizes, models = self.sizes, self.weights.models

        def cache(model: int) -> KVCache:
            def pages(retention: Retention) -> int:
                return sizes.pools[sizes.pool_of(model, retention)].pages

            return KVCache.allocate(models[model].memories, pages, self.layout, models[0].dtype)

        _, *blank = self.arguments.newcomers([], sizes.shards * sizes.slots)
        requests = self._fresh(*models, *blank)
        caches = cache(TARGET), cache(DRAFTER)
        if self.layout.mesh is None:
            caches = jax.device_put(caches, self._everywhere)
        policy = jax.device_put(self.options.rule, self._everywhere, may_alias=False)
        return State(requests, *caches, policy, sizes.draft_tokens, self.options.microbatches)


def copied[T](tree: T) -> T:
    """The same arrays in buffers of their own, on the same devices. Nothing is compiled."""
    leaves, structure = jax.tree.flatten(tree)
    places = [x.sharding if getattr(x, "committed", False) else None for x in leaves]
    # A CPU borrows a NumPy array's memory, whatever `may_alias` says.
    leaves = [x.copy() if isinstance(x, np.ndarray) else x for x in leaves]
    return jax.tree.unflatten(structure, jax.device_put(leaves, places, may_alias=False))


def _outline(tree: Any, is_leaf: Callable | None = None) -> Hashable:
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    return structure, tuple(map(np.shape, leaves))


@lru_cache(maxsize=8)
def _own_copies(outline: Hashable) -> Callable[[Callable], Callable]:
    """Gives engines of one outline their own copy of each function to compile.

    JAX keeps a function's programs for as long as the function lives, and a sweep over many engines
    would use up the process's memory maps. A copy lives while it is recent or an engine has it.
    """
    return cache(partial)


def _busiest(seats: Sequence[Seat]) -> int:
    """The most that one shard has."""
    return int(np.bincount([seat.shard for seat in seats], minlength=1).max())


def _extras(seats: Sequence[Seat]) -> Extras:
    return max((seat.request.extras for seat in seats), default=Extras.NONE)


def _sent(call: Call) -> Call:
    if call.seats or call.scored:
        jax.copy_to_host_async(call.reply)
    return call

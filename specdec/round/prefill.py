"""Getting prompts into the caches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Int

from specdec.drafters.base import Committed, Drafter
from specdec.families.target import Output, Target
from specdec.memory.kind import Caches
from specdec.memory.kv_cache import KVCache
from specdec.memory.paged import NOWHERE
from specdec.parallel.layout import Layout
from specdec.parallel.prefill import SplitRows, row_order
from specdec.policy.draft import Draft
from specdec.policy.logprobs import scores
from specdec.policy.verify import verify
from specdec.round.commit import Info, commit
from specdec.round.compiling import with_its_kernels
from specdec.round.state import Requests, State, Status


class Chunk(NamedTuple):
    """Pieces of prompts to process in one pass.

    Several may be consecutive pieces of one prompt, since a layer writes all its entries before it
    attends. So prompts of any lengths pack into one shape.

    Attributes:
        slots: Each piece's request; past the end for padding.
        starts: The position of its first token.
        counts: Its tokens.
        ends: Whether it completes its request's prefill.
        samples: Whether a first token is then drawn. A resumed request has its next token already.
        scored: For each row, the next token if its log-probability is wanted, or else -1.
    """

    slots: Int[Array, "pieces"]
    starts: Int[Array, "pieces"]
    counts: Int[Array, "pieces"]
    ends: Bool[Array, "pieces"]
    samples: Bool[Array, "pieces"]
    scored: Int[Array, "pieces width"] | None = None


@with_its_kernels
def prefill(
    target: Target, drafter: Drafter, state: State, chunk: Chunk, width: int
) -> tuple[State, Info]:
    """Runs the target and the drafter over pieces of at most `width` tokens."""
    part, offsets = state.take(chunk.slots), jnp.arange(width)
    pieces, last = len(chunk.slots), jnp.maximum(chunk.counts - 1, 0)

    def window(requests: Requests, ahead: int) -> Array:
        positions = chunk.starts[:, None] + offsets + ahead
        return jnp.take_along_axis(requests.tokens, positions, axis=1, mode="clip")

    tokens = window(part.requests, 0)
    out, layers = _run_target(target, tokens, part.cache, chunk, drafter.taps)

    # The first token is a round with no drafts, whose anchor is the prompt's last token.
    running = jnp.full(pieces, Status.RUNNING, jnp.int32)
    part = part.replace(requests=part.requests.replace(lengths=chunk.starts + last, status=running))
    trial = part.trial(Draft.empty(pieces))
    logits = target.logits(out.hidden[jnp.arange(pieces), last, None])
    verdict = verify(part.policy, trial, logits, 0, state.detailed)
    requests, info = commit(part.policy, part.requests, trial, verdict, chunk.samples)
    if chunk.scored is not None:
        info = info._replace(scores=scores(target, out.hidden, chunk.scored))

    view = part.draft_cache.view(chunk.starts, chunk.counts, offsets)
    rows = Committed(view, tokens, window(requests, 1), out.features, last)
    carry, draft_layers = drafter.extend(target, part.draft_cache.layers, rows)

    requests = requests.replace(lengths=chunk.starts + chunk.counts, carry=carry)
    part = part.after(requests, layers, draft_layers)
    return state.put(jnp.where(chunk.ends, chunk.slots, NOWHERE), part), info


def _run_target(
    target: Target, tokens: Array, cache: KVCache, chunk: Chunk, taps: tuple[int, ...]
) -> tuple[Output, Caches]:
    """One pass, with its rows dealt to the context-parallel ranks and then put back in order."""
    layout, offsets = cache.layout, jnp.arange(tokens.shape[1])
    if not (layout.axis("cp") and layout.prefill_split):
        return target(tokens, cache.view(chunk.starts, chunk.counts, offsets), cache.layers, taps)
    order = row_order(len(offsets), layout.size("cp"), layout.prefill_split)
    split = SplitRows(**vars(layout))
    view = cache.replace(layout=split).view(chunk.starts, chunk.counts, jnp.asarray(order))
    out, layers = target(split.constrain(tokens[:, order], split.rows), view, cache.layers, taps)
    gathered = layout.constrain(split.constrain(out, split.rows), P("dp"))
    return jax.tree.map(lambda x: x[:, np.argsort(order)], gathered), layers


def piece_width(tokens: int, layout: Layout) -> int:
    """At least `tokens`, and a width that the context-parallel ranks can split."""
    unit = 2 * layout.size("cp") if layout.axis("cp") and layout.prefill_split else 1
    return -(-tokens // unit) * unit

"""The state that rounds start from, and the checks of what it is made for."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backends import target_device
from specdec.drafters.base import Drafter
from specdec.errors import SpecdecError, whole_number
from specdec.families.target import Target
from specdec.memory.kind import Retention
from specdec.memory.kv_cache import KVCache
from specdec.parallel.layout import Layout
from specdec.policy.base import Policy
from specdec.policy.params import SamplingParams, independent
from specdec.policy.settings import Settings, checked_ids
from specdec.round.prefill import Chunk, piece_width, prefill
from specdec.round.state import Requests, State

MAX_DRAFT_TOKENS = 128

_PIECE = 64


def init(
    target: Target,
    drafter: Drafter,
    prompts: Sequence[Sequence[int]],
    params: SamplingParams | Sequence[SamplingParams] | None = None,
    *,
    policy: Policy | None = None,
    draft_tokens: int | None = None,
    layout: Layout | None = None,
    microbatches: int = 1,
    greedy_only: bool = False,
) -> State:
    """A state for `step`, with the prompts prefilled and each one's first token drawn.

    Every request gets all the pages that it could need; `Engine` is the one that shares a pool.
    An unset seed counts as 0. With `greedy_only` no sampling or penalty is compiled.

    >>> from specdec import Plain, testing
    >>> init(testing.tiny_target(), Plain(), [[1, 2, 3]], greedy_only=True).requests.live.tolist()
    [True]
    """
    policy = Policy() if policy is None else policy
    check_models(target, drafter, policy)
    layout, params = layout or Layout(), params or SamplingParams()
    microbatches = whole_number("microbatches", microbatches)
    prompts = [checked_ids("a prompt", prompt, target.config.vocab_size) for prompt in prompts]
    if isinstance(params, SamplingParams):
        params = independent(prompts, dataclasses.replace(params, seed=params.seed or 0))
    batch, shards = len(prompts), layout.size("dp")
    if not batch or batch % (shards * microbatches) or len(params) != batch:
        raise SpecdecError(
            f"init needs a positive multiple of {shards * microbatches} prompts (dp × microbatches)"
            f" and as many params, got {batch} and {len(params)}"
        )
    if any(one.prompt_logprobs or one.constraint for one in params):
        raise SpecdecError("prompt_logprobs, json_schema, regex and grammar need an Engine")
    config, depth = target.config, resolve_draft_tokens(drafter, draft_tokens)
    pairs = zip(prompts, params, strict=True)
    rows = [Settings.of(*pair, config, config.max_length, greedy_only) for pair in pairs]
    settings, reach = Settings.stack(rows), round_reach(drafter, depth)

    width = -(-(int(settings.max_length.max()) + reach) // layout.page_tokens)
    tokens = np.zeros((batch, width * layout.page_tokens), np.int32)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[: len(prompt)] = prompt

    def pages(retention: Retention) -> int:
        span = retention.span(max(reach, piece_width(_PIECE, layout)), layout.page_tokens)
        return batch // shards * (span if retention.reads else width)

    cache, draft_cache = (
        KVCache.allocate(m.memories, pages, layout, target.dtype) for m in (target, drafter)
    )
    # Copies, since the state is donated.
    *known, policy = jax.tree.map(jnp.array, (tokens, settings, policy.init_state(batch), policy))
    state = State(
        Requests.fresh(target, drafter, *known), cache, draft_cache, policy, depth, microbatches
    )
    state = state.replace(detailed=any(one.wants_details for one in params))
    return _prefilled(target, drafter, state, np.asarray(settings.prompt_length))


def _prefilled(target: Target, drafter: Drafter, state: State, lengths: np.ndarray) -> State:
    batch, longest = len(lengths), int(lengths.max())
    width = piece_width(min(_PIECE, 1 << (longest - 1).bit_length()), state.cache.layout)
    for start in range(0, longest, width):
        counts = np.clip(lengths - start, 0, width)
        ends = (counts > 0) & (lengths <= start + width)
        fields = (np.arange(batch), np.full(batch, start), counts, ends, ends)
        state = _prefill(target, drafter, state, Chunk(*map(jnp.asarray, fields)), width)
    return state


@jax.jit(static_argnames="width", donate_argnames="state")
def _prefill(target: Target, drafter: Drafter, state: State, chunk: Chunk, width: int) -> State:
    return prefill(target, drafter, state, chunk, width)[0].placed()


def check_models(target: Target, drafter: Drafter, policy: Policy) -> None:
    """Refuses what is not a target, a drafter made for it, and a policy."""
    given: list[tuple[Any, type]] = [(target, Target), (drafter, Drafter), (policy, Policy)]
    for model, kind in given:
        if not isinstance(model, kind):
            hint = "; Engine.from_pretrained takes names" * isinstance(model, str)
            raise SpecdecError(f"expected a {kind.__name__}, got {model!r:.60}{hint}")
    if jax.config.jax_enable_x64:
        raise SpecdecError("specdec counts in 32 bits: use it under `with jax.enable_x64(False)`")
    drafter.check(target)
    for x in jax.tree.leaves(jax.eval_shape(lambda: policy.init_state(3))):
        if x.shape[:1] != (3,) or x.dtype not in ("bool", "int32", "uint32", "float32"):
            raise SpecdecError(
                "a policy's state must be boolean or 32-bit arrays whose first axis is the batch; "
                f"for a batch of 3 it has {x.dtype}{list(x.shape)}"
            )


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
    wanted = whole_number("draft_tokens", wanted, most=MAX_DRAFT_TOKENS)
    if (most := drafter.max_draft_tokens) is not None and 0 < most < wanted:
        raise SpecdecError(f"this drafter gives at most {most} draft tokens, got {wanted}")
    return 0 if most == 0 else wanted

"""Speculative against plain decoding, on the same prompts and weights."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Unpack

import jax

from specdec.bench.prompts import SHORT
from specdec.engine import Engine, Result, metrics
from specdec.engine.intake import Prompt
from specdec.engine.keywords import spelled_out
from specdec.engine.result import sound
from specdec.policy.params import SamplingParams
from specdec.text.chat import ChatKeywords, ChatOptions


@dataclass(frozen=True)
class Timing:
    """One run. Its seconds include prefill and the host, but not compilation."""

    tokens: int
    seconds: float
    tokens_per_second: float
    compile_seconds: float


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What `compare` measured.

    Attributes:
        matching_outputs: Prompts for which both runs gave the same tokens. All should in float32,
            if greedy. Sampled outputs share only their distribution.
        repetition: The share of output tokens that end a repeated 8-gram.
        results: Of the speculative run.

    >>> from specdec import NGram, testing
    >>> engine = Engine(testing.tiny_target(), NGram(), batch_size=1, greedy_only=True)
    >>> measured = compare(engine, [[1, 2, 3]], SamplingParams(max_new_tokens=4))
    >>> measured.drafter, measured.plain.tokens, measured.speculative.tokens
    ('NGram', 4, 4)
    """

    drafter: str
    draft_tokens: int
    batch_size: int
    device: str
    prompts: int
    acceptance_length: float
    acceptance_by_position: list[float]
    acceptance_by_category: dict[str, float]
    repetition: float
    plain: Timing
    speculative: Timing
    speedup: float
    matching_outputs: int
    outputs_match: bool
    results: list[Result] = field(repr=False)


@spelled_out(ChatOptions)
def compare(
    engine: Engine,
    prompts: Sequence[Prompt] | None = None,
    params: SamplingParams | None = None,
    *,
    categories: Sequence[str | None] | None = None,
    **chat: Unpack[ChatKeywords],
) -> Comparison:
    """Runs the prompts, by default a small built-in set, with and without the engine's drafter.

    >>> from specdec import NGram, testing
    >>> engine = Engine(testing.tiny_target(), NGram(), batch_size=1, greedy_only=True)
    >>> compare(engine, [[1, 2, 3]], SamplingParams(max_new_tokens=4)).outputs_match
    True
    """
    if prompts is None:
        categories, prompts = zip(*SHORT, strict=True)
    ids = engine.encode(prompts, params, **chat)
    expected, plain = _timed(engine.replace(drafter=None, prefix_cache=False), ids, params)
    results, speculative = _timed(engine.replace(prefix_cache=False), ids, params)

    by_category = defaultdict[str, list[metrics.Round]](list)
    for category, result in zip(categories or (), results, strict=False):
        if category:
            by_category[category] += result.trace
    rounds = [one for result in results for one in result.trace]
    matching = sum(a.token_ids == b.token_ids for a, b in zip(expected, results, strict=True))
    return Comparison(
        drafter=type(engine.drafter).__name__,
        draft_tokens=engine.draft_tokens,
        batch_size=engine.options.batch_size,
        device=f"{jax.devices()[0].device_kind}, {engine.target.dtype}",
        prompts=len(ids),
        acceptance_length=metrics.acceptance_length(rounds),
        acceptance_by_position=metrics.acceptance_by_position(rounds, engine.draft_tokens),
        acceptance_by_category={c: metrics.acceptance_length(r) for c, r in by_category.items()},
        repetition=metrics.repetition(result.token_ids for result in results),
        plain=plain,
        speculative=speculative,
        speedup=speculative.tokens_per_second / plain.tokens_per_second,
        matching_outputs=matching,
        outputs_match=matching == len(ids),
        results=results,
    )


def _timed(
    engine: Engine, prompts: list[list[int]], params: SamplingParams | None
) -> tuple[list[Result], Timing]:
    began = time.perf_counter()
    engine.warm_up(len(prompts))
    start = time.perf_counter()
    results = sound(engine.generate(prompts, params))
    seconds, tokens = time.perf_counter() - start, sum(len(r.token_ids) for r in results)
    return results, Timing(tokens, seconds, tokens / seconds, start - began)

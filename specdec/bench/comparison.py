"""Speculative against plain decoding, on the same prompts and weights."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import jax
import numpy as np

from specdec.bench import record
from specdec.bench.acceptance import Acceptance, Answer, Interval, ratio_interval
from specdec.bench.conversations import Conversation
from specdec.bench.prompts import SHORT
from specdec.bench.runs import Timing, check, converse, repeat
from specdec.engine import Engine, Result, metrics
from specdec.engine.intake import Prompt, as_batch
from specdec.engine.keywords import spelled_out
from specdec.errors import SpecdecError, whole_number
from specdec.policy.params import SamplingParams
from specdec.text.chat import ChatKeywords, ChatOptions
from specdec.text.prompts import Prompt as Row

MAX_SEEDS = 1000


@dataclass(frozen=True)
class Seed:
    """The figures of one pass over the prompts."""

    seed: int
    acceptance_length: float
    tokens_per_second: float
    plain_tokens_per_second: float | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What `compare` measured, over all seeds and turns. With no plain run, its figures are None.

    Attributes:
        overall: Counts and intervals. `by_category` and `by_turn` have the same for their parts.
        speedup_interval: Of 95%, over the seeds.
        matching_outputs: Answers for which both runs gave the same tokens. All should in float32,
            if greedy. Sampled outputs share only their distribution.
        repetition: The share of output tokens that end a repeated 8-gram.
        results: Of the speculative run: by seed, then by turn, then by prompt.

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
    overall: Acceptance
    by_category: dict[str, Acceptance]
    by_turn: list[Acceptance]
    by_seed: list[Seed]
    repetition: float
    plain: Timing | None
    speculative: Timing
    speedup: float | None
    speedup_interval: Interval | None
    matching_outputs: int | None
    outputs_match: bool | None
    settings: dict[str, Any] = field(repr=False)
    versions: dict[str, str] = field(repr=False)
    results: list[Result] = field(repr=False)


@spelled_out(ChatOptions)
def compare(
    engine: Engine,
    prompts: Sequence[Prompt | Row] | None = None,
    params: SamplingParams | None = None,
    *,
    categories: Sequence[str | None] | None = None,
    seeds: int = 1,
    all_turns: bool = False,
    plain: bool = True,
    **chat: Unpack[ChatKeywords],
) -> Comparison:
    """Runs the prompts, by default a small built-in set, with and without the engine's drafter.

    Args:
        prompts: As for `Engine.generate`, or the rows of `read_prompts`.
        seeds: How many passes to make. Their seeds count up from that of `params`.
        all_turns: Answers every turn of a conversation, not one.
        plain: False leaves out the plain run, which acceptance does not need.

    >>> from specdec import NGram, testing
    >>> engine = Engine(testing.tiny_target(), NGram(), batch_size=1, greedy_only=True)
    >>> compare(engine, [[1, 2, 3]], SamplingParams(max_new_tokens=4)).outputs_match
    True
    """
    rows, params = _rows(prompts, categories), params or SamplingParams()
    defaults = ChatOptions(**chat).over(ChatOptions(chat=None if engine.options.chat else False))
    conversations = [Conversation.of(row, defaults, all_turns) for row in rows]
    first = engine.options.seed if params.seed is None else params.seed
    every_seed = range(first, first + whole_number("seeds", seeds, most=MAX_SEEDS))
    each = [replace(params, seed=seed) for seed in every_seed]
    check(engine, conversations, params)
    fast = converse(engine.replace(prefix_cache=False), conversations, each)
    slow = repeat(engine.replace(drafter=None, prefix_cache=False), fast) if plain else None

    answers = fast.answers()
    results, depth = [answer.result for answer in answers], engine.draft_tokens
    overall = Acceptance.of(answers, depth)
    by_category = _grouped(answers, lambda answer: rows[answer.prompt].category, depth)
    by_seed = [
        Seed(
            seed,
            Acceptance.of(fast.answers(seed), depth).length,
            fast.timing(seed).tokens_per_second,
            slow.timing(seed).tokens_per_second if slow else None,
        )
        for seed in every_seed
    ]
    pairs = zip(slow.answers() if slow else (), results, strict=False)
    matching = sum(answer.result.token_ids == result.token_ids for answer, result in pairs)
    rates = [(one.tokens_per_second, one.plain_tokens_per_second) for one in by_seed]
    timing, baseline = fast.timing(), slow.timing() if slow else None
    settings = record.settings(engine, each[0], defaults, fast.batches[0].ids)
    settings["engine"]["prefix_cache"] = False
    return Comparison(
        drafter=type(engine.drafter).__name__,
        draft_tokens=depth,
        batch_size=engine.options.batch_size,
        device=f"{jax.devices()[0].device_kind}, {engine.target.dtype}",
        prompts=len(rows),
        acceptance_length=overall.length,
        acceptance_by_position=overall.by_position,
        acceptance_by_category={name: one.length for name, one in by_category.items()},
        overall=overall,
        by_category=by_category,
        by_turn=list(_grouped(answers, lambda answer: answer.turn, depth).values()),
        by_seed=by_seed,
        repetition=metrics.repetition(result.token_ids for result in results),
        plain=baseline,
        speculative=timing,
        speedup=timing.tokens_per_second / baseline.tokens_per_second if baseline else None,
        speedup_interval=ratio_interval(*np.array(rates).T) if plain else None,
        matching_outputs=matching if plain else None,
        outputs_match=matching == len(results) if plain else None,
        settings=settings | {"seeds": len(each), "all_turns": all_turns},
        versions=record.versions(),
        results=results,
    )


def _rows(prompts: Any, categories: Sequence[str | None] | None) -> list[Row]:
    if prompts is None:
        return [Row(text, category) for category, text in SHORT]
    if not (isinstance(prompts, Sequence) and any(isinstance(one, Row) for one in prompts)):
        prompts = as_batch(prompts)
    if not len(prompts):
        raise SpecdecError("there are no prompts")
    rows = [one if isinstance(one, Row) else Row(one) for one in prompts]
    named = zip(rows, categories or (), strict=False)
    given = [replace(row, category=category or None) for row, category in named]
    return given + rows[len(given) :]


def _grouped[K](
    answers: list[Answer], key: Callable[[Answer], K | None], draft_tokens: int
) -> dict[K, Acceptance]:
    groups = defaultdict[K, list[Answer]](list)
    for answer in answers:
        if (name := key(answer)) is not None:
            groups[name].append(answer)
    return {name: Acceptance.of(group, draft_tokens) for name, group in groups.items()}

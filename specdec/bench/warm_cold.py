"""Whether a prefix hit costs acceptance: the same prompts, sent twice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from specdec.bench.prompts import long_prompts
from specdec.engine import Engine
from specdec.engine.intake import Prompt
from specdec.engine.keywords import spelled_out
from specdec.engine.metrics import acceptance_length
from specdec.engine.options import OptionKeywords
from specdec.engine.result import sound
from specdec.policy.params import SamplingParams
from specdec.round.start import round_reach
from specdec.text.chat import ChatKeywords, ChatOptions

_ARMS: dict[str, OptionKeywords] = {
    "shared": {"draft_cache": "shared", "prefix_cache": True},
    "separate": {"draft_cache": "separate", "prefix_cache": True},
    "separate-blind": {"draft_cache": "separate-blind", "prefix_cache": True},
    "reuse off": {"prefix_cache": False},
}


@dataclass(frozen=True)
class Arm:
    """Acceptance length on each pass, and the share of prompt tokens that the second reused.

    >>> Arm("separate-blind", cold=2.5, warm=2.0, change=-0.5, reused=0.9).change
    -0.5
    """

    name: str
    cold: float
    warm: float
    change: float
    reused: float


@spelled_out(ChatOptions)
def probe(
    engine: Engine,
    prompts: Sequence[Prompt] | None = None,
    params: SamplingParams | None = None,
    *,
    count: int = 32,
    length: int = 1684,
    **chat: Unpack[ChatKeywords],
) -> list[Arm]:
    """Runs each way of keeping the drafter's cache. With no prompts: `count` of `length` tokens.

    >>> from specdec import NGram, testing
    >>> engine = Engine(testing.tiny_target(), NGram(), batch_size=1, greedy_only=True)
    >>> *_, blind, off = probe(engine, [[1, 2] * 125], SamplingParams(max_new_tokens=4))
    >>> (blind.name, blind.reused), (off.name, off.reused)
    (('separate-blind', 0.768), ('reuse off', 0.0))
    """
    params = params or SamplingParams(max_new_tokens=128)
    if not engine.options.chat:
        chat.setdefault("chat", False)
    prompts = prompts or long_prompts(engine.tokenizer, count, length, chat)
    ids = engine.encode(prompts, params, **chat)
    # Room for every request at once, so that nothing is evicted between the passes.
    page = engine.options.layout.page_tokens
    reach = round_reach(engine.drafter, engine.draft_tokens)
    output = min(params.max_new_tokens, engine.config.max_length)
    pages = sum((len(prompt) + output + reach) // page + 1 for prompt in ids)
    room: OptionKeywords = {"cache_pages": pages, "memory_budget": None}

    arms = []
    for name, options in _ARMS.items():
        if name == "shared" and not engine.target.supports_shared_draft_layers:
            continue
        fresh = engine.replace(**options | room)
        passes = [sound(fresh.generate(ids, params)) for _ in range(2)]
        cold, warm = (
            acceptance_length(one for r in results for one in r.trace) for results in passes
        )
        reused = sum(result.cached_tokens for result in passes[1]) / sum(map(len, ids))
        arms.append(Arm(name, cold, warm, warm - cold, reused))
    return arms

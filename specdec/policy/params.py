"""What a caller may ask of one request."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TypedDict

from specdec.errors import SpecdecError, whole_number

MAX_STOPS, MAX_STOP_CHARACTERS = 256, 1 << 16
_HUGE = 1e20
"""Times any count or logit, it is still finite in float32."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request is sampled, and when it ends. All of it is exact under speculation.

    Penalties apply first, then temperature, top-k and top-p.

    Attributes:
        max_new_tokens: The cap on the output, which also ends at the model's context limit.
        min_new_tokens: Neither a stop id nor a stop string ends the output within this many tokens.
        temperature: 0 is greedy.
        top_k: Keeps the k likeliest tokens and their ties. None, 0 and -1 keep all.
        top_p: Keeps the fewest likeliest tokens whose probability reaches this.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of
            tokens in the prompt or the output.
        frequency_penalty: Is subtracted from a token's logit for each time it was output.
        seed: With the prompt, decides every random draw. None takes one from the engine.
        stop: Strings that end the output. They are left out of its text. At most 256, of 65,536
            characters each.
        stop_token_ids: Ids that end the output, besides the model's EOS ids.
        ignore_eos: The model's EOS ids do not end the output.

    >>> SamplingParams(temperature=0.7, stop="\\n").stop
    ('\\n',)
    """

    max_new_tokens: int = 256
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        whole, number = Integral, Real
        rules = [
            ("max_new_tokens", whole, lambda x: x >= 1, "a whole number, at least 1"),
            (
                "min_new_tokens",
                whole,
                lambda x: 0 <= x <= self.max_new_tokens,
                "from 0 to max_new_tokens",
            ),
            ("temperature", number, lambda x: 0 <= x <= _HUGE, f"from 0 to {_HUGE:g}"),
            ("top_k", whole | None, lambda x: x is None or x >= -1, "a whole number, at least -1"),
            ("top_p", number, lambda x: 0 < x <= 1, "above 0 and at most 1"),
            (
                "repetition_penalty",
                number,
                lambda x: 1 / _HUGE <= x <= _HUGE,
                f"from {1 / _HUGE:g} to {_HUGE:g}",
            ),
            ("frequency_penalty", number, lambda x: abs(x) <= _HUGE, f"within ±{_HUGE:g}"),
            ("seed", whole | None, lambda x: True, "a whole number"),
            (
                "stop",
                Sequence,
                lambda x: all(isinstance(s, str) and s for s in x),
                "non-empty text",
            ),
            ("stop_token_ids", Sequence, lambda x: all(isinstance(i, whole) for i in x), "ids"),
        ]
        for name, value in vars(self).items():
            if hasattr(value, "tolist"):  # NumPy's and JAX's
                object.__setattr__(self, name, value.tolist())
        if self.stop is None or isinstance(self.stop, str):
            object.__setattr__(self, "stop", () if self.stop is None else [self.stop])
        for name, kind, holds, wanted in rules:
            value = getattr(self, name)
            if not (isinstance(value, kind) and holds(value)):
                raise SpecdecError(f"{name} must be {wanted}, got {value!r:.80}")
        whole_number("the number of stop strings", len(self.stop), 0, MAX_STOPS)
        for stop in self.stop:
            whole_number("a stop string's length", len(stop), most=MAX_STOP_CHARACTERS)
        object.__setattr__(self, "stop", tuple(self.stop))
        object.__setattr__(self, "stop_token_ids", tuple(map(int, self.stop_token_ids)))


class SamplingKeywords(TypedDict, total=False):
    """`SamplingParams`, for editors."""

    max_new_tokens: int
    min_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    repetition_penalty: float
    frequency_penalty: float
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool


def independent(prompts: Sequence[Sequence[int]], params: SamplingParams) -> list[SamplingParams]:
    """`params` for each prompt, reseeded for its repeats so that those are new samples."""
    if params.seed is None:
        return [params] * len(prompts)
    repeats, each = Counter[tuple[int, ...]](), []
    for prompt in map(tuple, prompts):
        each.append(dataclasses.replace(params, seed=int(params.seed) + (repeats[prompt] << 64)))
        repeats[prompt] += 1
    return each

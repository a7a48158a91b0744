"""What a caller may ask of one request."""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypedDict

from specdec.errors import SpecdecError, whole_number

MAX_STOPS, MAX_STOP_CHARACTERS = 256, 1 << 16
MAX_BIASES, MAX_TOP_LOGPROBS = 300, 20
MAX_GRAMMAR_CHARACTERS = 100_000
_CONSTRAINTS = "json_schema", "regex", "grammar"
_HUGE, _HUGE_BIAS = 1e20, 1e12
"""The first, times any count, logit or bias, is still finite in float32."""

type Biases = Mapping[int, float] | Sequence[tuple[int, float]]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request is sampled, and when it ends. All of it is exact under speculation.

    The bias applies first, then the penalties, the temperature, top-k, top-p and min-p.

    Attributes:
        max_new_tokens: The cap on the output, which also ends at the model's context limit.
        min_new_tokens: Neither a stop id nor a stop string ends the output within this many tokens.
        temperature: 0 is greedy.
        top_k: Keeps the k likeliest tokens and their ties. None, 0 and -1 keep all.
        top_p: Keeps the fewest likeliest tokens whose probability reaches this.
        min_p: Keeps the tokens that are at least this share as likely as the likeliest.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of
            tokens in the prompt or the output.
        frequency_penalty: Is subtracted from a token's logit for each time it was output.
        presence_penalty: Is subtracted from a token's logit once it has been output.
        logit_bias: From at most 300 ids to what is added to their logits. It is kept as pairs.
        seed: With the prompt, decides every random draw. None takes one from the engine.
        stop: Strings that end the output. They are left out of its text. At most 256, of 65,536
            characters each.
        stop_token_ids: Ids that end the output, besides the model's EOS ids.
        ignore_eos: The model's EOS ids do not end the output.
        json_schema: The output is JSON that fits it. It is kept as text.
        regex: The whole output matches it.
        grammar: The output follows it, in Lark's syntax. At most one of these three may be set.
        draft_tokens: Verifies at most this many drafts deep, of those that a round makes.
        top_logprobs: Reports this many of the likeliest tokens at each place, up to 20.
        sampled_logprobs: Reports each token's log-probability after all these settings too.
        prompt_logprobs: Reports those of the prompt's tokens, so none of it comes from the cache.

    >>> SamplingParams(temperature=0.7, stop="\\n").stop
    ('\\n',)
    """

    max_new_tokens: int = 256
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Biases = ()
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None
    draft_tokens: int | None = None
    top_logprobs: int = 0
    sampled_logprobs: bool = False
    prompt_logprobs: bool = False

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
            ("min_p", number, lambda x: 0 <= x <= 1, "from 0 to 1"),
            (
                "repetition_penalty",
                number,
                lambda x: 1 / _HUGE <= x <= _HUGE,
                f"from {1 / _HUGE:g} to {_HUGE:g}",
            ),
            ("frequency_penalty", number, lambda x: abs(x) <= _HUGE, f"within ±{_HUGE:g}"),
            ("presence_penalty", number, lambda x: abs(x) <= _HUGE, f"within ±{_HUGE:g}"),
            ("seed", whole | None, lambda x: True, "a whole number"),
            (
                "stop",
                Sequence,
                lambda x: all(isinstance(s, str) and s for s in x),
                "non-empty text",
            ),
            ("stop_token_ids", Sequence, lambda x: all(isinstance(i, whole) for i in x), "ids"),
            ("draft_tokens", whole | None, lambda x: (x or 0) >= 0, "a whole number, at least 0"),
            (
                "top_logprobs",
                whole,
                lambda x: 0 <= x <= MAX_TOP_LOGPROBS,
                f"from 0 to {MAX_TOP_LOGPROBS}",
            ),
            ("sampled_logprobs", bool, lambda x: True, "True or False"),
            ("prompt_logprobs", bool, lambda x: True, "True or False"),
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
        object.__setattr__(self, "logit_bias", _as_pairs(self.logit_bias))
        self._check_constraint()

    @property
    def constraint(self) -> tuple[str, str] | None:
        """Which of `json_schema`, `regex` and `grammar` is set, and its text."""
        given = ((name, getattr(self, name)) for name in _CONSTRAINTS)
        return next((pair for pair in given if pair[1] is not None), None)

    @property
    def wants_details(self) -> bool:
        """Whether it asks for log-probabilities beyond those that every request gets."""
        return bool(self.top_logprobs or self.sampled_logprobs or self.prompt_logprobs)

    def _check_constraint(self) -> None:
        if isinstance(self.json_schema, Mapping):
            try:
                text = json.dumps(dict(self.json_schema), ensure_ascii=False, separators=(",", ":"))
            except (TypeError, ValueError, RecursionError) as error:
                raise SpecdecError(f"json_schema is not JSON: {error}") from None
            object.__setattr__(self, "json_schema", text)
        if self.constraint is None:
            return
        name, text = self.constraint
        if sum(getattr(self, one) is not None for one in _CONSTRAINTS) > 1:
            raise SpecdecError(f"give only one of {', '.join(_CONSTRAINTS)}")
        if not isinstance(text, str):
            kinds = "a dict or text" if name == "json_schema" else "text"
            raise SpecdecError(f"{name} must be {kinds}, got {text!r:.80}")
        whole_number(f"the length of {name}", len(text), 0, MAX_GRAMMAR_CHARACTERS)
        if self.ignore_eos or self.min_new_tokens:
            raise SpecdecError(f"{name} ends the output itself: no ignore_eos or min_new_tokens")


def _as_pairs(given: Any) -> tuple[tuple[int, float], ...]:
    """Biases in a form that can be hashed, and that JSON gives back."""
    try:
        biases = dict(() if given is None else given)
    except (TypeError, ValueError):
        raise SpecdecError(f"logit_bias must map ids to numbers, got {given!r:.80}") from None
    whole_number("the number of ids in logit_bias", len(biases), 0, MAX_BIASES)
    for token, bias in biases.items():
        usable = isinstance(token, Integral) and isinstance(bias, Real)
        if not (usable and abs(bias) <= _HUGE_BIAS):
            raise SpecdecError(
                f"logit_bias must map ids to numbers within ±{_HUGE_BIAS:g}, "
                f"got {token!r:.40}: {bias!r:.40}"
            )
    return tuple(sorted((int(token), float(bias)) for token, bias in biases.items()))


class SamplingKeywords(TypedDict, total=False):
    """`SamplingParams`, for editors."""

    max_new_tokens: int
    min_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Biases
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    grammar: str | None
    draft_tokens: int | None
    top_logprobs: int
    sampled_logprobs: bool
    prompt_logprobs: bool


def independent(prompts: Sequence[Sequence[int]], params: SamplingParams) -> list[SamplingParams]:
    """`params` for each prompt, reseeded for its repeats so that those are new samples."""
    if params.seed is None:
        return [params] * len(prompts)
    repeats, each = Counter[tuple[int, ...]](), []
    for prompt in map(tuple, prompts):
        each.append(dataclasses.replace(params, seed=int(params.seed) + (repeats[prompt] << 64)))
        repeats[prompt] += 1
    return each

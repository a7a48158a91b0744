"""The harness's three kinds of request, on an engine."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from specdec.engine import Engine
from specdec.engine.loading import DEFAULT_TARGET
from specdec.engine.result import sound
from specdec.errors import SpecdecError
from specdec.policy.params import SamplingParams
from specdec.text.chat import ChatOptions, Messages, as_chat

NAME = "specdec"
_SETTINGS = {field.name for field in dataclasses.fields(SamplingParams)}

type _Pair = tuple[list[int], list[int]]


@register_model(NAME)
class SpecdecLM(TemplateLM):
    """Scores and generates with an engine. Only `generate_until` uses the drafter.

    Args:
        pretrained: A Hub id, a folder or an `Engine`.
        batch_size: The harness's own. It is the engine's too, unless it is 1 or "auto".
        add_bos_token: Whether text gets the tokenizer's special tokens. By default it does.
        think_end_token: A generated answer is what follows the last of these.
        device: Has no effect, like `max_batch_size`: JAX chooses the device.
        **options: Of `Engine.from_pretrained`, such as `drafter` and `dtype`.

    >>> from lm_eval.api.registry import get_model
    >>> get_model("specdec") is SpecdecLM
    True
    """

    def __init__(
        self,
        pretrained: str | Engine = DEFAULT_TARGET,
        *,
        batch_size: int | str | None = None,
        add_bos_token: bool = True,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        device: str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ):
        super().__init__()
        if str(batch_size).isdigit() and int(str(batch_size)) > 1:
            options["batch_size"] = int(str(batch_size))
        if not isinstance(pretrained, Engine):
            self.engine = Engine.from_pretrained(pretrained, **options)
        else:
            self.engine = pretrained.replace(**options) if options else pretrained
        if self.engine.tokenizer is None:
            raise SpecdecError("tasks are text, and the model has no tokenizer that loads")
        self._text, self.tokenizer = self.engine.tokenizer, self.engine.tokenizer.inner
        self._add_bos_token, self._think_end_token = add_bos_token, think_end_token
        self._variables = {} if enable_thinking is None else {"enable_thinking": enable_thinking}

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """What precedes a text that has no context."""
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    @property
    def max_length(self) -> int:
        return self.engine.longest_request

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of rendered chats."""
        thinking = "".join(f"-{name}-{value}" for name, value in self._variables.items())
        return self.tokenizer.name_or_path.replace("/", "__") + thinking

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: Any
    ) -> list[int]:
        special = self._add_bos_token if add_special_tokens is None else add_special_tokens
        return self._text.encode(string, chat=False) if special else self._text.ids(string)

    def apply_chat_template(
        self, chat_history: Messages, add_generation_prompt: bool = True
    ) -> str:
        options = ChatOptions(chat_template_kwargs=self._variables)
        ending: Any = "new turn" if add_generation_prompt else "open"
        return self._text.template.render(as_chat(chat_history), options, ending)

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        def windows(text: str) -> list[_Pair]:
            ids, first = self.tok_encode(text), self.prefix_token_id
            overlapping = get_rolling_token_windows(ids, first, self.max_length, context_len=1)
            return list(map(make_disjoint_window, overlapping))

        each = [windows(*request.args) for request in requests]
        scores = iter(self._scores([pair for pairs in each for pair in pairs], disable_tqdm))
        return [sum(total for total, _ in islice(scores, len(pairs))) for pairs in each]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts, each, stops = [], [], []
        for context, keywords in (request.args for request in requests):
            params = _params(keywords)
            if (room := self.max_length - params.max_new_tokens) < 1:
                cause = (
                    f"max_gen_toks is {params.max_new_tokens}, which leaves no room for a prompt"
                )
                raise SpecdecError(f"{cause} within the context limit of {self.max_length}")
            prompts.append(self.tok_encode(context)[-room:] or [self.prefix_token_id])
            stops.append(params.stop)
            # Reasoning is full of the blank lines at which tasks stop.
            each.append(dataclasses.replace(params, stop=()) if self._think_end_token else params)
        results = self.engine.generate(prompts, _reseeded(prompts, each), progress=not disable_tqdm)
        texts = [result.text for result in sound(results)]
        if self._think_end_token:
            pairs = zip(texts, stops, strict=True)
            return [postprocess_generated_text(*x, self._think_end_token) for x in pairs]
        return texts

    def _loglikelihood_tokens(
        self,
        requests: list[tuple[tuple[str, str], list[int], list[int]]],
        disable_tqdm: bool = False,
        **kwargs: Any,
    ) -> list[tuple[float, bool]]:
        return self._scores([(context, rest) for _, context, rest in requests], disable_tqdm)

    def _scores(self, pairs: Sequence[_Pair], quiet: bool) -> list[tuple[float, bool]]:
        """A context that is too long loses its start, as with the harness's own models."""
        prompts, continuations = [], []
        for context, continuation in pairs:
            if len(continuation) > self.max_length:
                cause = f"a continuation has {len(continuation)} tokens"
                raise SpecdecError(f"{cause}, beyond the context limit of {self.max_length}")
            if continuation:
                room = self.max_length + 1 - len(continuation)
                prompts.append(context[-room:] or [self.prefix_token_id])
                continuations.append(continuation)
        scores = self.engine.score(prompts, continuations, progress=not quiet) if prompts else []
        found = ((score.total, score.greedy) for score in scores)
        return [next(found) if continuation else (0.0, True) for _, continuation in pairs]


def _params(keywords: dict[str, Any]) -> SamplingParams:
    own: dict[str, Any] = dict(normalize_gen_kwargs(keywords))
    own["stop"], own["max_new_tokens"] = (
        list(filter(None, own.pop("until"))),
        own.pop("max_gen_toks"),
    )
    if own.pop("do_sample") and "temperature" not in keywords:
        own["temperature"] = 1.0
    if own.get("num_beams") == 1:
        del own["num_beams"]
    if unknown := own.keys() - _SETTINGS:
        raise SpecdecError(f"the task's generation setting {min(unknown)!r} is not supported")
    return SamplingParams(**own)


def _reseeded(prompts: list[list[int]], each: list[SamplingParams]) -> list[SamplingParams]:
    """A task's repeats are new samples, even if it gives a seed."""
    repeats, reseeded = Counter[tuple[int, ...]](), []
    for prompt, params in zip(map(tuple, prompts), each, strict=True):
        seed = None if params.seed is None else params.seed + repeats[prompt]
        reseeded.append(dataclasses.replace(params, seed=seed))
        repeats[prompt] += 1
    return reseeded

"""From what a caller gives to checked requests. Nothing is queued until all have passed."""

import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from specdec.engine.grammars import Grammars
from specdec.engine.handoff import Handoff
from specdec.engine.logprobs import Logprobs
from specdec.engine.request import Request, Scored
from specdec.engine.runner import Runner
from specdec.errors import SpecdecError, whole_number
from specdec.families.target import TargetConfig
from specdec.parallel.layout import outside_any_mesh
from specdec.policy.params import SamplingParams, independent
from specdec.policy.settings import Settings, checked_ids
from specdec.text.chat import ChatOptions, Messages
from specdec.text.tokenizer import Tokenizer

type Prompt = str | Messages | Sequence[int] | Handoff
"""Text, a chat, token ids, or a prompt that another engine has prefilled."""
type Continuation = str | Sequence[int]
type Params = SamplingParams | Sequence[SamplingParams] | None

MAX_SAMPLES = 1 << 16
_CHAT_KEYWORDS = {field.name for field in dataclasses.fields(ChatOptions)}


def as_batch(prompts: Any) -> Sequence[Any]:
    """A list of prompts, from either such a list or a single prompt."""
    if isinstance(prompts, str | Handoff) or not _is_prompt(prompts):
        return [prompts]
    return prompts if not len(prompts) or _is_prompt(prompts[0]) else [prompts]


class Intake:
    def __init__(self, runner: Runner, tokenizer: Tokenizer | None):
        self._runner, self._tokenizer = runner, tokenizer
        self.no_tokenizer = "the model has no tokenizer"
        self._config = _with_eos(runner.weights.models[0].config, tokenizer)
        self._seeds = random.Random(runner.options.seed)
        self._grammars = Grammars(tokenizer, self._config) if tokenizer else None

    def matcher(self, params: SamplingParams) -> Any:
        """For its grammar, if it has one."""
        if params.constraint is None:
            return None
        if self._grammars is None:
            raise SpecdecError(f"{params.constraint[0]} cannot be used, as {self.no_tokenizer}")
        return self._grammars.matcher(*params.constraint)

    def encode(
        self, prompts: Sequence[Prompt], params: Params, settings: Mapping[str, Any]
    ) -> list[list[int]]:
        """Makes every check, and uses up no seed."""
        state = self._seeds.getstate()
        try:
            return [request.tokens for request in self.requests(prompts, params, settings)]
        finally:
            self._seeds.setstate(state)

    def requests(
        self,
        prompts: Sequence[Prompt],
        params: Params,
        settings: Mapping[str, Any],
        *,
        n: int = 1,
        prefill_only: bool = False,
    ) -> list[Request]:
        """`n` for each prompt in turn."""
        n = whole_number("n", n, most=MAX_SAMPLES)
        for one in params if isinstance(params, Sequence) else [params or SamplingParams()]:
            if not isinstance(one, SamplingParams):
                raise SpecdecError(f"params must be SamplingParams, or one each, got {one!r:.40}")
        if (params or settings or n > 1) and any(isinstance(prompt, Handoff) for prompt in prompts):
            raise SpecdecError("a hand-off carries its own settings: give them to `prefill`")
        if isinstance(params, Sequence) and len(params) != len(prompts):
            raise SpecdecError(f"got {len(prompts)} prompts but {len(params)} params")
        ids, requests = self._encode_all(prompts, settings), []
        settings = {name: x for name, x in settings.items() if name not in _CHAT_KEYWORDS}
        if isinstance(params, Sequence):
            own = zip(ids, (dataclasses.replace(one, **settings) for one in params), strict=True)
            each = [sample for tokens, one in own for sample in independent([tokens] * n, one)]
        else:
            repeated = [tokens for tokens in ids for _ in range(n)]
            shared = dataclasses.replace(params or SamplingParams(), **settings)
            each = independent(repeated, shared)
        for index, prompt in enumerate(prompts):
            with _naming(index, len(prompts)):
                handoff = prompt if isinstance(prompt, Handoff) else None
                for one in each[index * n : (index + 1) * n]:
                    requests.append(self._request(list(ids[index]), one, handoff, prefill_only))
        return requests

    def scorings(
        self,
        prompts: Sequence[Prompt],
        continuations: Sequence[Continuation],
        top_logprobs: int,
        chat: Mapping[str, Any],
    ) -> list[Request]:
        """Requests that end with their prefill. The last token is scored, but is never input."""
        if len(prompts) != len(continuations):
            raise SpecdecError(f"got {len(prompts)} prompts but {len(continuations)} continuations")
        params = SamplingParams(max_new_tokens=1, seed=0, top_logprobs=top_logprobs or 1)
        limit, requests = self._runner.sizes.max_length + 1, []
        for index, ids in enumerate(self._encode_all(prompts, chat)):
            with _naming(index, len(prompts)):
                wanted = self._continuation(ids, continuations[index])
                if (total := len(ids) + max(len(wanted), 1)) > limit:
                    raise SpecdecError(f"at most {limit} tokens can be scored at once, got {total}")
                requests.append(self._request(ids + wanted[:-1], params, limit=limit))
                requests[-1].scored = Scored(len(ids) - 1, wanted)
        return requests

    def _continuation(self, prompt: list[int], given: Continuation) -> list[int]:
        if isinstance(given, str):
            if self._tokenizer is None:
                raise SpecdecError(f"continuations must be token ids, as {self.no_tokenizer}")
            # Taken alone, SentencePiece would begin it with a space.
            encode, last = self._tokenizer.ids, self._tokenizer.decode(prompt[-1:])
            lead, both = encode(last), encode(last + given)
            given = both[len(lead) :] if both[: len(lead)] == lead else encode(given)
        return checked_ids("the continuation", given, self._config.vocab_size)

    def _encode_all(
        self, prompts: Sequence[Prompt], settings: Mapping[str, Any]
    ) -> list[list[int]]:
        chat = ChatOptions(**{name: x for name, x in settings.items() if name in _CHAT_KEYWORDS})
        chat, ids = chat.over(ChatOptions(chat=None if self._runner.options.chat else False)), []
        for index, prompt in enumerate(prompts):
            with _naming(index, len(prompts)):
                ids.append(self._encode(prompt, chat))
        return ids

    def _encode(self, prompt: Any, chat: ChatOptions) -> list[int]:
        if isinstance(prompt, Handoff):
            self._check(prompt)
            prompt = prompt.prompt_token_ids
        if not _is_prompt(prompt):
            raise SpecdecError(f"a prompt is text, messages or token ids, got {prompt!r}")
        if not len(prompt):
            raise SpecdecError("the prompt is empty")
        if isinstance(prompt, str) or isinstance(prompt[0], Mapping):
            if self._tokenizer is None:
                raise SpecdecError(f"prompts must be token ids, as {self.no_tokenizer}")
            prompt = self._tokenizer.encode(prompt, **vars(chat))
        return checked_ids("the prompt", prompt, self._config.vocab_size)

    @outside_any_mesh()
    def _check(self, handoff: Handoff) -> None:
        runner, model = self._runner, handoff.model
        if model != runner.identity and model != runner.first_identity:
            raise SpecdecError(
                f"the hand-off is from another model or other weights: {model}, "
                f"but this engine has {runner.identity}"
            )
        for name, width in runner.entry_widths.items():
            found = handoff.entries.get(name)
            if found is None or found.shape[1] != width:
                raise SpecdecError(f"the hand-off lacks this engine's entry {name}, {width} wide")
            # Its pages would enter the prefix cache, and coarsen other requests' results too.
            if found.dtype.itemsize == 1 and not runner.layout.cache_dtype:
                raise SpecdecError("the hand-off has an FP8 cache, so it needs cache_dtype='fp8'")

    def _request(
        self,
        ids: list[int],
        params: SamplingParams,
        handoff: Handoff | None = None,
        prefill_only: bool = False,
        limit: int | None = None,
    ) -> Request:
        params = handoff.params if handoff else params
        if params.seed is None:
            params = dataclasses.replace(params, seed=self._seeds.getrandbits(63))
        if params.stop and self._tokenizer is None:
            raise SpecdecError(f"stop strings cannot be used, as {self.no_tokenizer}")
        sizes, greedy_only = self._runner.sizes, self._runner.options.greedy_only
        drafts = sizes.draft_tokens if params.draft_tokens is None else params.draft_tokens
        whole_number("a request's draft_tokens", drafts, 0, sizes.draft_tokens)
        settings = Settings.of(ids, params, self._config, limit or sizes.max_length, greedy_only)
        request = Request(ids, params, settings, self._tokenizer, drafts, handoff, prefill_only)
        request.policy_state = _policy_state(self._runner.arguments.policy_state, handoff)
        request.matcher = self.matcher(params)
        longest = len(ids) if prefill_only else request.max_length - 1
        if (pages := sizes.pages_for(longest)) > sizes.pages:
            raise SpecdecError(
                f"the request can never fit: it needs {pages} pages of {sizes.page_tokens} tokens, "
                f"and the pool has {sizes.pages}; raise memory_budget or lower max_new_tokens"
            )
        if handoff:
            logprobs = handoff.details or Logprobs(handoff.logprobs)
            request.logprobs = Logprobs(scored=logprobs.scored, scored_top=logprobs.scored_top)
            request.append(handoff.token_ids, logprobs, handoff.status, self._runner.version)
            if len(request.tokens) == request.max_length:  # this engine's limit may be lower
                request.finish_reason = request.finish_reason or "length"
        return request


def _with_eos(config: TargetConfig, tokenizer: Tokenizer | None) -> TargetConfig:
    """A chat fine-tune may change its tokenizer's EOS and leave the base model's configs alone."""
    eos = None if tokenizer is None else tokenizer.eos_id
    if eos is None or eos >= config.vocab_size:
        return config
    return dataclasses.replace(config, eos_ids=(*config.eos_ids, eos))


def _policy_state(fresh: Any, handoff: Handoff | None) -> Any:
    """A new request's, or the one that the prefilling engine's policy left."""
    if handoff is None:
        return fresh
    wanted, found = jax.tree.leaves(fresh), handoff.policy_state
    if list(map(jax.typeof, wanted)) != list(map(jax.typeof, found)):
        raise SpecdecError("the hand-off is from an engine whose policy keeps another state")
    return jax.tree.unflatten(jax.tree.structure(fresh), found)


def _is_prompt(x: Any) -> bool:
    """As against one token id or one message, the parts of a prompt."""
    if isinstance(x, bytes):
        return False
    return isinstance(x, Sequence | Handoff) or getattr(x, "ndim", 0) > 0


@contextmanager
def _naming(index: int, count: int) -> Iterator[None]:
    """Says which of several prompts an error is about."""
    try:
        yield
    except SpecdecError as error:
        if count == 1:
            raise
        raise SpecdecError(f"prompt {index + 1} of {count}: {error}") from None

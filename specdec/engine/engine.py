"""The engine as users call it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Self, Unpack

import jax
from jax.typing import DTypeLike

from specdec.drafters.base import Drafter, Plain
from specdec.engine import loading
from specdec.engine.events import Event, Events
from specdec.engine.handoff import Handoff
from specdec.engine.intake import Continuation, Intake, Params, Prompt, as_batch
from specdec.engine.job import Job
from specdec.engine.keywords import RequestKeywords, spelled_out
from specdec.engine.loop import Loop
from specdec.engine.options import OptionKeywords, Options
from specdec.engine.programs import Extras, Weights
from specdec.engine.progress import with_bar
from specdec.engine.report import described
from specdec.engine.request import Request
from specdec.engine.result import Result, Score, sound
from specdec.engine.runner import Runner, copied
from specdec.engine.sizes import fits_again
from specdec.engine.updates import Update, updated
from specdec.errors import SpecdecError, whole_number
from specdec.families.target import Target, TargetConfig
from specdec.parallel.layout import outside_any_mesh
from specdec.policy.params import SamplingParams
from specdec.round.start import check_models
from specdec.text.chat import ChatKeywords, ChatOptions
from specdec.text.tokenizer import Tokenizer

_PROGRESS_FROM = 16
_SAME: Any = object()


class Engine:
    """Generates with continuous batching and a prefix cache, from one thread.

    Args:
        drafter: None decodes plainly.
        tokenizer: A transformers tokenizer. Without one, prompts must be token ids.
        **options: See docs/engine.md.

    >>> from specdec import NGram, testing
    >>> engine = Engine(testing.tiny_target(), NGram(), batch_size=1, greedy_only=True)
    >>> (result,) = engine.generate([[1, 2, 3]], max_new_tokens=4)
    >>> len(result.token_ids), result.finish_reason
    (4, 'length')
    """

    @spelled_out(Options)
    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        tokenizer: Any = None,
        **options: Unpack[OptionKeywords],
    ):
        self._assemble(target, drafter, tokenizer, Options(**options), owned=False)

    @classmethod
    @spelled_out(Options)
    def from_pretrained(
        cls,
        target: str | PathLike = loading.DEFAULT_TARGET,
        drafter: str | PathLike | Drafter | None = "auto",
        *,
        dtype: DTypeLike | None = None,
        taps: Sequence[int] | None = None,
        tree: tuple[int, int] | None = None,
        index_share: bool = True,
        **options: Unpack[OptionKeywords],
    ) -> Self:
        """Loads a target, its tokenizer and a drafter, each from a Hub id or a folder.

        Args:
            drafter: Also "auto", "none", "ngram", "mtp", or a `Drafter`.
            dtype: By default float32 on a CPU, and 16 bits elsewhere.
            taps: Overrides the target layers that the drafter's checkpoint names.
            tree: `(width, nodes)` drafts a tree instead of a chain.
            index_share: False runs a sparse MTP layer's indexer in every draft step, even if its
                checkpoint says that once a round is enough.
        """
        chosen = Options(**options)
        loaded = loading.load(
            target, drafter, chosen.layout, dtype, taps, tree, index_share, chosen.quantize
        )
        own = loaded.drafter
        if isinstance(drafter, Drafter):  # the caller's, which the caller may go on to donate
            own = copied(own)
        engine = cls.__new__(cls)._assemble(loaded.target, own, loaded.tokenizer, chosen)
        engine.notes = loaded.notes
        engine._intake.no_tokenizer = loaded.tokenizer_fault or engine._intake.no_tokenizer
        return engine

    @property
    def target(self) -> Target:
        return self._copied(self._runner.given.models[0])

    @property
    def drafter(self) -> Drafter:
        return self._copied(self._runner.given.models[1])

    @property
    def config(self) -> TargetConfig:
        """The target's."""
        return self._runner.given.models[0].config

    @property
    def draft_tokens(self) -> int:
        return self._sizes.draft_tokens

    @property
    def weight_version(self) -> int:
        """Starts at 0: see `update_weights`."""
        return self._runner.version

    @property
    def max_length(self) -> int:
        """The most tokens of a prompt and its output."""
        return self._sizes.max_length

    @property
    def longest_request(self) -> int:
        """`max_length`, or fewer if the pool cannot hold so many."""
        sizes = self._sizes
        return min(sizes.max_length, sizes.pages * sizes.page_tokens - sizes.reach + 1)

    @spelled_out(Options)
    def replace(
        self, *, drafter: Any = _SAME, tokenizer: Any = _SAME, **changes: Unpack[OptionKeywords]
    ) -> Self:
        """A new engine on the same weights, with another `drafter` or other options."""
        (target, own), options = self._runner.given.models, replace(self.options, **changes)
        own = own if drafter is _SAME else self._copied(drafter)
        tokenizer = self.tokenizer if tokenizer is _SAME else tokenizer
        engine = type(self).__new__(type(self))._assemble(target, own, tokenizer, options)
        # The first note is the target's.
        engine.notes = list(self.notes) if drafter is _SAME else self.notes[:1]
        return engine

    @outside_any_mesh()
    def report(self) -> str:
        """What was loaded, borrowed, tapped and chosen."""
        backends = self._runner.backends(self._loop.scheduler.tables)
        return "\n".join([*self.notes, *described(self._sizes, self.options), *backends])

    @spelled_out(ChatOptions)
    def encode(
        self, prompts: Sequence[Prompt], params: Params = None, **chat: Unpack[ChatKeywords]
    ) -> list[list[int]]:
        """The token ids that `generate` would run, after all its checks. Compiles nothing."""
        return self._intake.encode(as_batch(prompts), params, chat)

    @spelled_out(SamplingParams, ChatOptions)
    def generate(
        self,
        prompts: str | Sequence[Prompt],
        params: Params = None,
        *,
        n: int = 1,
        progress: bool | None = None,
        **settings: Unpack[RequestKeywords],
    ) -> list[Result]:
        """Runs prompts to their ends, and returns their results in order.

        Args:
            params: For all the prompts, or one each. Repeats of a prompt under one `params` are
                independent samples, even with a seed.
            n: Gives this many samples of each prompt in turn. They share its full pages.
            progress: Shows a bar in a terminal or a notebook. By default a long batch does.
            **settings: Fields of `SamplingParams`, which override `params`, and how a chat is
                rendered: see docs/prompts.md.
        """
        requests = self._intake.requests(as_batch(prompts), params, settings, n=n)
        return self._results(requests, "Generating", progress)

    @spelled_out(ChatOptions)
    def score(
        self,
        prompts: str | Sequence[Prompt],
        continuations: str | Sequence[Continuation],
        *,
        top_logprobs: int = 0,
        progress: bool | None = None,
        **chat: Unpack[ChatKeywords],
    ) -> list[Score]:
        """The target's log-probabilities of each continuation, after its prompt.

        Args:
            continuations: Text or token ids, one for each prompt. With its prompt each may have
                `max_length` + 1 tokens.
            top_logprobs: Also gives this many of the likeliest tokens at each place.
        """
        batches = as_batch(prompts), as_batch(continuations)
        requests = self._intake.scorings(*batches, top_logprobs, chat)
        sound(self._results(requests, "Scoring", progress))
        return [request.score(with_top=top_logprobs > 0) for request in requests]

    @spelled_out(SamplingParams, ChatOptions)
    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        **settings: Unpack[RequestKeywords],
    ) -> Job:
        """Queues one request, which joins the batch as soon as there is room."""
        return self._start(*self._intake.requests([prompt], params, settings))

    @spelled_out(SamplingParams, ChatOptions)
    def submit_all(
        self,
        prompts: str | Sequence[Prompt],
        params: Params = None,
        *,
        n: int = 1,
        **settings: Unpack[RequestKeywords],
    ) -> list[Job]:
        """Queues what `generate` would run: all of it or, if any is refused, none."""
        requests = self._intake.requests(as_batch(prompts), params, settings, n=n)
        return [self._start(request) for request in requests]

    @spelled_out(SamplingParams, ChatOptions)
    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        **settings: Unpack[RequestKeywords],
    ) -> Iterator[str]:
        """Yields one prompt's text as it comes. Leaving early cancels the request."""
        if self.tokenizer is None:
            raise SpecdecError(f"there is no text to stream, as {self._intake.no_tokenizer}")
        (request,) = self._intake.requests([prompt], params, settings)

        def pieces() -> Iterator[str]:
            job = self._start(request)
            try:
                yield from job
            finally:
                job.cancel()

        return pieces()

    def step(self) -> Events[Job]:
        """Advances every submitted request by one call, and says what happened to which."""
        events = [Event(one.kind, Job(self._loop, one.job), *one[2:]) for one in self._loop.step()]
        return Events(events, len(self._loop.unfinished))

    @spelled_out(SamplingParams, ChatOptions)
    def prefill(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        **settings: Unpack[RequestKeywords],
    ) -> Handoff:
        """Processes a prompt and draws its first token, for another engine to decode from."""
        if isinstance(prompt, Handoff):
            raise SpecdecError("a hand-off is prefilled already")
        (request,) = self._intake.requests([prompt], params, settings, prefill_only=True)
        result = self._start(request).result()
        if request.handoff is None:
            raise SpecdecError(f"the prompt could not be handed off: {result.error}")
        return request.handoff

    @outside_any_mesh()
    def update_weights(
        self,
        target: Update[Target] | None = None,
        drafter: Update[Drafter] | None = None,
        *,
        version: int | None = None,
    ) -> None:
        """Swaps in weights of the same shapes, without recompiling.

        The prefix cache is emptied, and unfinished requests go on under the new weights.

        Args:
            target: A model, its `nnx.State`, or a dict from published names to arrays. Weights
                that the last two leave out stay as they are.
            drafter: The same, but a dict's names are its attributes' paths.
            version: The new `weight_version`. By default a new target adds 1 to it.
        """
        usual = self.weight_version + (target is not None)
        version = usual if version is None else whole_number("version", version, least=0)
        pairs = zip(self._runner.given.models, (target, drafter), strict=True)
        models: Any = [
            old if new is None else self._copied(updated(old, new)) for old, new in pairs
        ]
        self._loop.swap(self._runner.conformed(*models), version)

    def release_cache(self) -> None:
        """Frees the cache's memory, for a training step. Unfinished requests will resume."""
        self._loop.release()

    @outside_any_mesh()
    def restore_cache(self) -> None:
        """Takes that memory back now. Otherwise the next request does."""
        jax.block_until_ready(self._runner.state)

    def check_grammar(self, params: SamplingParams) -> None:
        """Compiles or refuses a grammar now, so that `submit` is quick. Any thread may call it."""
        self._intake.matcher(params)

    def warm_up(
        self, requests: int | None = None, *, logprobs: bool = False, grammars: bool = False
    ) -> None:
        """Compiles prefill and decoding now: for batches of about `requests`, or of every size.

        Args:
            logprobs: Also the programs for top, sampled and prompt log-probabilities.
            grammars: Also those for grammars, with or without such log-probabilities.
        """
        every = range(self.options.batch_size, 0, -1)
        kinds = [Extras.NONE] + [Extras.LOGPROBS] * logprobs + [Extras.GRAMMARS] * grammars
        self._loop.warm_up([whole_number("requests", requests)] if requests else every, kinds)

    @outside_any_mesh()
    def _assemble(
        self,
        target: Target,
        drafter: Drafter | None,
        tokenizer: Any,
        options: Options,
        owned: bool = True,
    ) -> Self:
        """`owned` says that no caller holds the models' arrays."""
        drafter = Plain() if drafter is None else drafter
        check_models(target, drafter, options.rule)
        wrapped = tokenizer is None or isinstance(tokenizer, Tokenizer)
        self.tokenizer: Tokenizer | None = tokenizer if wrapped else Tokenizer(tokenizer)
        self.options, weights = options, Weights.of(target, drafter)
        self.notes: list[str] = []
        self._copies = options.copy_weights
        if self._copies is None:
            self._copies = fits_again(weights.leaves, options.layout)
        self._runner = Runner(weights if owned else self._copied(weights), options)
        self._sizes = self._runner.sizes
        self._intake, self._loop = Intake(self._runner, self.tokenizer), Loop(self._runner)
        if options.implementation not in (None, "xla"):
            try:
                self.report()
            except ValueError as error:  # the named kernel cannot run
                raise SpecdecError(str(error)) from error
        return self

    def _copied[M](self, model: M) -> M:
        """What crosses between a caller and the engine, so that the caller may donate it."""
        return copied(model) if self._copies else model

    def _results(self, requests: list[Request], doing: str, progress: bool | None) -> list[Result]:
        jobs = [self._start(request) for request in requests]
        wanted = len(jobs) >= _PROGRESS_FROM if progress is None else progress
        shown = with_bar(jobs, doing, len(jobs)) if wanted else jobs
        try:
            return [job.result() for job in shown]
        finally:
            for job in jobs:
                job.cancel()

    def _start(self, request: Request) -> Job:
        if request.finish_reason is None:
            self._loop.add(request)
        return Job(self._loop, request)

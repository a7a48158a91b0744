"""The engine as users call it."""

from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any, Self

from jax.typing import DTypeLike

from specdec.drafters.base import Drafter, Plain
from specdec.engine import loading
from specdec.engine.handoff import Handoff
from specdec.engine.intake import Intake, Params, Prompt, as_batch
from specdec.engine.loop import Loop
from specdec.engine.options import Options
from specdec.engine.request import Request
from specdec.engine.result import Result
from specdec.engine.runner import Runner
from specdec.engine.sizes import Sizes
from specdec.engine.text import Tokenizer
from specdec.errors import SpecdecError, whole_number
from specdec.models.transformer import Transformer
from specdec.params import SamplingParams
from specdec.progress import with_bar
from specdec.state import check_models

_PROGRESS_FROM = 16


class Job:
    """A submitted request. Reading from it drives the engine, and so advances all the others."""

    def __init__(self, loop: Loop, request: Request):
        self._loop, self._request = loop, request

    @property
    def done(self) -> bool:
        return self._request.finish_reason is not None

    @property
    def token_ids(self) -> list[int]:
        """The output so far."""
        return list(self._request.output)

    def __iter__(self) -> Iterator[str]:
        """The text as it comes. The pieces join to the result's text."""
        shown = 0
        while True:
            done, text = self.done, self._request.text
            if len(text) > shown:
                yield text[shown:]
                shown = len(text)
            if done:
                return
            self._loop.step()

    def result(self) -> Result:
        while not self.done:
            self._loop.step()
        return self._request.result()

    def cancel(self) -> None:
        """Ends the request and frees its pages. Its result is the output so far."""
        self._loop.end(self._request)


class Engine:
    """Generates with continuous batching and a prefix cache, from one thread.

    Args:
        drafter: None decodes plainly.
        tokenizer: A transformers tokenizer. Without one, prompts must be token ids.
        **options: The fields of `Options`; see docs/engine.md.
    """

    def __init__(
        self,
        target: Transformer,
        drafter: Drafter | None = None,
        tokenizer: Any = None,
        **options: Any,
    ):
        drafter = Plain() if drafter is None else drafter
        check_models(target, drafter)
        wrapped = tokenizer is None or isinstance(tokenizer, Tokenizer)
        self.tokenizer: Tokenizer | None = tokenizer if wrapped else Tokenizer(tokenizer)
        self.options = Options(**options)
        self._sizes = Sizes.of(target, drafter, self.options)
        self.notes: list[str] = []
        self._runner = Runner(target, drafter, self.options, self._sizes)
        self._intake, self._loop = Intake(self._runner, self.tokenizer), Loop(self._runner)
        if self.options.implementation not in (None, "xla"):
            try:
                self.report()
            except ValueError as error:  # the named kernel cannot run
                raise SpecdecError(str(error)) from error

    @classmethod
    def from_pretrained(
        cls,
        target: str | PathLike = loading.DEFAULT_TARGET,
        drafter: str | PathLike | Drafter | None = "auto",
        *,
        dtype: DTypeLike | None = None,
        taps: Sequence[int] | None = None,
        tree: tuple[int, int] | None = None,
        index_share: bool = True,
        **options: Any,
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
        layout = Options(**options).layout
        loaded = loading.load(target, drafter, layout, dtype, taps, tree, index_share)
        engine = cls(loaded.target, loaded.drafter, loaded.tokenizer, **options)
        engine.notes = loaded.notes
        engine._intake.no_tokenizer = loaded.tokenizer_fault or engine._intake.no_tokenizer
        return engine

    @property
    def target(self) -> Transformer:
        return self._runner.given.models[0]

    @property
    def drafter(self) -> Drafter:
        return self._runner.given.models[1]

    @property
    def draft_tokens(self) -> int:
        return self._sizes.draft_tokens

    def replace(self, **changes: Any) -> Self:
        """A new engine on the same weights, with another `drafter` or other options."""
        kept: dict[str, Any] = {"drafter": self.drafter, "tokenizer": self.tokenizer}
        engine = type(self)(self.target, **kept | vars(self.options) | changes)
        # The first note is the target's.
        engine.notes = self.notes[:1] if "drafter" in changes else list(self.notes)
        return engine

    def report(self) -> str:
        """What was loaded, borrowed, tapped and chosen."""
        sizes = self._sizes
        pool = f"{sizes.shards * sizes.pages} pages of {sizes.page_tokens} tokens"
        sharing = "shared with the drafter" if sizes.pools == 1 else "and as many for the drafter"
        drafts = f"drafts: {sizes.draft_tokens} a round"
        backends = self._runner.backends(self._loop.scheduler.tables)
        return "\n".join([*self.notes, drafts, f"cache: {pool}, {sharing}", *backends])

    def encode(self, prompts: Sequence[Prompt], params: Params = None) -> list[list[int]]:
        """The token ids that `generate` would run, after all its checks. Compiles nothing."""
        return self._intake.encode(as_batch(prompts), params)

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        params: Params = None,
        *,
        progress: bool | None = None,
        **settings: Any,
    ) -> list[Result]:
        """Runs prompts to their ends, and returns their results in order.

        Args:
            params: For all the prompts, or one each. Repeats of a prompt under one `params` are
                independent samples, even with a seed.
            progress: Shows a bar in a terminal or a notebook. By default a long batch does.
            **settings: Fields of `SamplingParams`, which override `params`.
        """
        requests = self._intake.requests(as_batch(prompts), params, settings)
        jobs = [self._start(request) for request in requests]
        wanted = len(jobs) >= _PROGRESS_FROM if progress is None else progress
        shown = with_bar(jobs, "Generating", len(jobs)) if wanted else jobs
        try:
            return [job.result() for job in shown]
        finally:
            for job in jobs:
                job.cancel()

    def submit(self, prompt: Prompt, params: SamplingParams | None = None, **settings: Any) -> Job:
        """Queues one request, which joins the batch as soon as there is room."""
        return self._start(*self._intake.requests([prompt], params, settings))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Any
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

    def step(self) -> bool:
        """Advances every submitted request by one call, and says whether any is unfinished."""
        self._loop.step()
        return bool(self._loop.unfinished)

    def prefill(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Any
    ) -> Handoff:
        """Processes a prompt and draws its first token, for another engine to decode from."""
        if isinstance(prompt, Handoff):
            raise SpecdecError("a hand-off is prefilled already")
        (request,) = self._intake.requests([prompt], params, settings, prefill_only=True)
        self._start(request).result()
        assert request.handoff is not None
        return request.handoff

    def update_weights(
        self, target: Transformer | None = None, drafter: Drafter | None = None
    ) -> None:
        """Swaps in weights of the same shapes, without recompiling.

        The prefix cache is emptied, and unfinished requests go on under the new weights.
        """
        target = self.target if target is None else target
        drafter = self.drafter if drafter is None else drafter
        self._loop.swap(self._runner.conformed(target, drafter))

    def warm_up(self, requests: int | None = None) -> None:
        """Compiles prefill and decoding now, for batches of up to `requests`, or a full one."""
        self._loop.warm_up(whole_number("requests", requests or self.options.batch_size))

    def _start(self, request: Request) -> Job:
        if request.finish_reason is None:
            self._loop.add(request)
        return Job(self._loop, request)

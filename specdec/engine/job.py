"""A caller's hold on one request."""

from collections.abc import Iterator
from dataclasses import dataclass

from specdec.engine.logprobs import TopLogprobs
from specdec.engine.loop import Loop
from specdec.engine.request import Request
from specdec.engine.result import Result


@dataclass(frozen=True, repr=False)
class Job:
    """A submitted request. Reading from it drives the engine, and so advances all the others.

    >>> from specdec import Engine, NGram, testing
    >>> engine = Engine(testing.tiny_target(), NGram(), batch_size=1, greedy_only=True)
    >>> job = engine.submit([1, 2, 3], max_new_tokens=4)
    >>> job.done, len(job.result().token_ids), job.done
    (False, 4, True)
    """

    _loop: Loop
    _request: Request

    @property
    def done(self) -> bool:
        return self._request.finish_reason is not None

    @property
    def token_ids(self) -> list[int]:
        """The output so far."""
        return list(self._request.output)

    @property
    def text(self) -> str:
        """The text so far, which only grows."""
        return self._request.text

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._request.tokens[: self._request.prompt_length]

    @property
    def prompt_logprobs(self) -> list[float | None]:
        """As in its result, from its first token on."""
        return self._request.prompt_logprobs

    @property
    def prompt_top_logprobs(self) -> list[TopLogprobs | None]:
        return self._request.prompt_top_logprobs

    def __iter__(self) -> Iterator[str]:
        """The text as it comes. The pieces join to the result's text."""
        shown = 0
        while True:
            done, text = self.done, self.text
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

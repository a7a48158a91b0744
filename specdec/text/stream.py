"""An output's one text, whether it is returned, streamed or searched for a stop string."""

from collections.abc import Sequence

from specdec.text.tokenizer import Tokenizer

_BROKEN = "\ufffd"
"""What bytes decode to that are not, or not yet, a character."""
_WINDOW = 32
"""About the most tokens that are decoded again for each new one."""
_CHARACTER = 4
"""The most tokens in a character."""


class TextStream:
    """What a growing list of ids adds to a prompt's text. It never takes back what it has shown.

    A stop string ends it, unless one of the first `min_tokens` tokens completes that string.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        stop: Sequence[str] = (),
        min_tokens: int = 0,
    ):
        self._decoder = _Decoder(tokenizer, prompt)
        self._stop, self._min_tokens = stop, min_tokens
        self._count, self._final = 0, False
        self._held = ""
        """An ending that may yet become a stop string."""
        self.text, self.stopped = "", False

    def update(self, ids: Sequence[int], *, final: bool = False) -> None:
        """Catches up with `ids`, of which it has seen the start."""
        while self._count < len(ids) and not self._final:
            # With stop strings one at a time, so that the cut does not depend on where rounds end.
            new = ids[self._count : self._count + 1 if self._stop else None]
            self._count += len(new)
            self._add(self._decoder.add(new))
        if final and not self._final:
            self._add(self._decoder.finish())
            self.text, self._held, self._final = self.text + self._held, "", True

    def _add(self, new: str) -> None:
        text, old = self._held + new, len(self._held)
        starts = (text.find(stop, max(old - len(stop) + 1, 0)) for stop in self._stop)
        if self._count > self._min_tokens and (found := [at for at in starts if at >= 0]):
            self.text, self._held = self.text + text[: min(found)], ""
            self.stopped = self._final = True
            return
        held = text if self._stop else ""
        while held and not any(stop.startswith(held) for stop in self._stop):
            held = held[1:]
        self.text, self._held = self.text + text[: len(text) - len(held)], held


class _Decoder:
    """Gives each character once it is whole, however the ids are grouped.

    A token's text depends on those before it: SentencePiece drops a first token's space, and a
    character may span several. So ids are decoded after some context, whose text is then left out.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]):
        self._decode, self._prompt = tokenizer.decode, list(prompt[-_WINDOW:])
        self._context: list[int] = []
        self._pending: list[int] = []
        self._given = ""
        """What has been given of the text of those two."""
        self._prompts_own = 0
        """How many broken characters the prompt ends with. The output may complete the last."""

    def add(self, ids: Sequence[int]) -> str:
        if self._prompt:
            self._start()
        if len(ids) > 1 and not self._pending:
            text = self._decode([*self._context, *ids])
            new = text[len(self._given) :]
            if new and _BROKEN not in text and text.startswith(self._given):
                self._follow(list(ids))
                return new
        return self._without_the_prompts("".join(map(self._step, ids)))

    def finish(self) -> str:
        if not self._pending:
            return ""
        return self._without_the_prompts(self._rest(self._decode(self._context + self._pending)))

    def _start(self) -> None:
        """Reads the prompt's end, from the last token that begins a character."""
        prompt, self._prompt = self._prompt, []
        tails = (prompt[start:] for start in reversed(range(len(prompt))))
        for token in next((x for x in tails if self._decode(x)[:1] not in ("", _BROKEN)), prompt):
            self._step(token)
        text = self._decode(self._pending)
        self._prompts_own = len(text) - len(text.rstrip(_BROKEN))

    def _step(self, token: int) -> str:
        text = self._decode([*self._context, *self._pending, token])
        if text and text == self._given and not text.endswith(_BROKEN):  # a special token
            return ""
        self._pending.append(token)
        if text and not text.endswith(_BROKEN):
            new = self._rest(text)
            self._follow(self._pending)
            return new
        whole = text.rstrip(_BROKEN)
        if len(whole) > len(self._given) and whole.startswith(self._given):
            new, self._given = whole[len(self._given) :], whole
            return new
        return self._flushed(text) if len(self._pending) > _WINDOW else ""

    def _follow(self, context: list[int]) -> None:
        self._context, self._pending, self._given = context, [], self._decode(context)
        if not self._given:  # a lone space, which is dropped: a second one shows
            self._context, self._given = context * 2, self._decode(context * 2)

    def _rest(self, text: str) -> str:
        if text.startswith(self._given):
            return text[len(self._given) :]
        # One stray byte token spoils its whole run, the characters that were given included.
        return self._decode(self._pending)

    def _flushed(self, text: str) -> str:
        """Gives up on the start of a long run of broken characters."""
        head, tail = self._pending[:-_CHARACTER], self._pending[-_CHARACTER:]
        settled = self._decode(self._context + head)
        if settled + self._decode(tail) != text or len(settled) < len(self._given):
            return ""
        self._pending = head
        new = self._rest(settled)
        self._context, self._pending, self._given = [], tail, ""
        return new

    def _without_the_prompts(self, new: str) -> str:
        own = min(self._prompts_own, len(new) - len(new.lstrip(_BROKEN)))
        self._prompts_own = 0 if new[own:] else self._prompts_own - own
        return new[own:]

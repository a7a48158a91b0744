"""Between text and tokens: chat templates going in, streaming and stop strings coming out."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from specdec.errors import CheckpointError, SpecdecError

type Messages = Sequence[Mapping[str, Any]]

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    """A transformers tokenizer, used in the one way that training and generation share."""

    def __init__(self, inner: Any):
        self.inner = inner

    @classmethod
    def from_folder(cls, folder: Path) -> Self | None:
        """The checkpoint's tokenizer, if it has one."""
        if not any((folder / name).exists() for name in _FILES):
            return None
        # Importing transformers takes seconds, and warns of a PyTorch that we do not need.
        logger = logging.getLogger("transformers")
        logger.addFilter(quiet := lambda record: "PyTorch" not in record.getMessage())
        try:
            from transformers import AutoTokenizer

            return cls(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
        except Exception as error:  # the tokenizers library raises plain Exception
            cause = " ".join(str(error).split())[:200]
            if "trust_remote_code" in str(error):
                cause = "it needs the checkpoint's own code, which specdec does not run"
            raise CheckpointError(f"the tokenizer in {folder} cannot be loaded: {cause}") from error
        finally:
            logger.removeFilter(quiet)

    @property
    def eos_id(self) -> int | None:
        return self.inner.eos_token_id

    def encode(self, prompt: str | Messages, *, chat: bool = True) -> list[int]:
        """A prompt's ids. Text is a user's turn if `chat` is set and the model has a template."""
        if isinstance(prompt, str):
            if not (chat and self.inner.chat_template):
                ids = self._ids(prompt, add_special_tokens=True)
                # A chat that is rendered already has its own BOS.
                return ids[1:] if ids[:2] == [self.inner.bos_token_id] * 2 else ids
            prompt = [{"role": "user", "content": prompt}]
        if not self.inner.chat_template:
            raise SpecdecError("the prompt is a chat, but the tokenizer has no chat template")
        if not all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in prompt):
            raise SpecdecError("every message needs a 'role' and a 'content'")
        try:
            text = self.inner.apply_chat_template(
                prompt, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise SpecdecError(f"the chat template refused the messages: {error}") from error
        return self._ids(text, add_special_tokens=False)  # the template writes its own BOS

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpecdecError(f"the prompt is not valid Unicode: {error.reason}") from error
        return self.inner.encode(text, add_special_tokens=add_special_tokens, verbose=False)


class TextStream:
    """The text of a growing list of ids. What it has shown, it never takes back."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()):
        self._tokenizer, self._stop = tokenizer, stop
        self._text, self._final = "", False
        self._context = self._decoded = 0
        self.stopped = False

    def update(self, ids: Sequence[int], *, final: bool = False) -> None:
        """Catches up with `ids`, and cuts the text at the first stop string."""
        if self._final:
            return
        # A token's text can depend on the one before it, so decode with some that are done.
        old = self._tokenizer.decode(ids[self._context : self._decoded])
        new = self._tokenizer.decode(ids[self._context :])[len(old) :]
        unfinished = new.endswith("\ufffd") and not final
        text, start = self._text + new, len(self._text)
        found = [at for s in self._stop if (at := text.find(s, max(start - len(s), 0))) >= 0]
        if found:
            self._text, self.stopped = text[: min(found)], True
        elif new and not unfinished:
            self._text, self._context, self._decoded = text, self._decoded, len(ids)
        self._final = final or self.stopped

    @property
    def text(self) -> str:
        """All that is settled: an ending that may yet become a stop string is held back."""
        if self._final:
            return self._text
        starts = (n for s in self._stop for n in range(len(s)) if self._text.endswith(s[:n]))
        return self._text[: len(self._text) - max(starts, default=0)]

"""From prompts to ids and from ids to text, in the one way that training and generation share."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, Unpack

from specdec.errors import CheckpointError, SpecdecError
from specdec.text.chat import ChatKeywords, ChatOptions, Messages, as_chat, unanswered
from specdec.text.template import Template
from specdec.text.values import checked_text

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SAMPLE = "The river's 12345 km,\n\n    isn't it?\tCafé Cafe\u0301 ﬁne 世界 🙂 getName(x).\n"


class Tokenizer:
    """A transformers tokenizer, its template, and the options of a prompt that gives none."""

    def __init__(self, inner: Any, defaults: ChatOptions | None = None):
        self.inner, self.template, self.defaults = inner, Template(inner), defaults or ChatOptions()

    @classmethod
    def from_folder(cls, folder: Path) -> Self | None:
        """The checkpoint's tokenizer, if it has one."""
        if not any((folder / name).exists() for name in _FILES):
            return None
        # Importing transformers takes seconds, and warns of a PyTorch that we do not need.
        logger = logging.getLogger("transformers")
        logger.addFilter(quiet := lambda record: "PyTorch" not in record.getMessage())
        try:
            from transformers import AutoTokenizer, TokenizersBackend

            named = cls(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
            if type(named.inner) is TokenizersBackend or named._follows(folder / "tokenizer.json"):
                return named
            return cls(TokenizersBackend.from_pretrained(folder))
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

    def encode(self, prompt: str | Messages, **keywords: Unpack[ChatKeywords]) -> list[int]:
        """The ids after which the model writes its answer."""
        options = ChatOptions(**keywords).over(self.defaults)
        if isinstance(prompt, str):
            if not self.is_turn(prompt, options):
                return self._as_it_is(prompt, options)
            prompt = [{"role": "user", "content": prompt}]
        chat = as_chat(prompt)
        if options.continue_final_message and chat and chat[-1]["role"] == "assistant":
            return self.ids(self.template.render(chat, options, "open"))
        return self.ids(self.template.render(unanswered(chat), options))

    def is_turn(self, text: str, options: ChatOptions) -> bool:
        """Whether `text` is a user's words, which go in the template."""
        if not self.inner.chat_template:
            return False
        return self.template.as_rendered(text) is None if options.chat is None else options.chat

    def ids(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        checked_text(text, "the prompt")
        return self.inner.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _follows(self, file: Path) -> bool:
        """The class that a config names takes the file's vocabulary, but splits text its own way.

        It stays where the two agree on ordinary text, as stored training runs depend on its ids.
        """
        if not file.exists():
            return True
        import tokenizers

        stated = tokenizers.Tokenizer.from_file(str(file))
        stated.no_padding()
        stated.no_truncation()
        ids = stated.encode(_SAMPLE, add_special_tokens=False).ids
        return (self.ids(_SAMPLE), self.decode(ids)) == (ids, stated.decode(ids))

    def _as_it_is(self, text: str, options: ChatOptions) -> list[int]:
        rendered = self.inner.chat_template and options.chat is None
        if options.system or options.tools:
            why = "the text is a rendered chat already" if rendered else "chat is turned off"
            why = why if self.inner.chat_template else "the tokenizer has none"
            raise SpecdecError(f"system and tools need the chat template, but {why}")
        if rendered:
            return self.ids(self.template.as_rendered(text) or text)
        ids = self.ids(text, add_special_tokens=True)
        return ids[1:] if ids[:2] == [self.inner.bos_token_id] * 2 else ids  # it had its own

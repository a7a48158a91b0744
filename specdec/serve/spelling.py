"""Single tokens as text and as bytes, which is how log-probabilities name them."""

import re
from functools import cache

from specdec.text.tokenizer import Tokenizer


class Spelling:
    def __init__(self, tokenizer: Tokenizer):
        from transformers.convert_slow_tokenizer import bytes_to_unicode  # it is slow to import

        self._inner, added = tokenizer.inner, tokenizer.inner.added_tokens_decoder
        self.special: dict[int, str] = {i: x.content for i, x in added.items() if x.special}
        """The tokens that an output's text leaves out."""
        self._before = tokenizer.ids("a")  # SentencePiece drops a first token's space
        self._byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        self.data = cache(self._data)

    def text(self, token: int) -> str:
        """Part of a character is spelled as OpenAI does it, so that no two parts look alike."""
        try:
            return self.data(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.data(token))

    def verbatim(self, ids: list[int]) -> str:
        """With the special tokens."""
        return self._inner.decode(ids, clean_up_tokenization_spaces=False)

    def _data(self, token: int) -> bytes:
        text = self.verbatim([*self._before, token]).removeprefix(self.verbatim(self._before))
        if "\ufffd" in text:
            piece = self._inner.convert_ids_to_tokens(token)
            if byte := re.fullmatch("<0x(..)>", piece):
                return bytes.fromhex(byte[1])
            if set(piece) <= self._byte_of.keys():
                return bytes(map(self._byte_of.__getitem__, piece))
        return text.encode()

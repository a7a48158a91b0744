"""Compiling requests' schemas, regular expressions and grammars with llguidance."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any

from specdec.errors import SpecdecError
from specdec.families.target import TargetConfig
from specdec.text.tokenizer import Tokenizer

_JSON: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""As `json.dumps` writes it. Given free white space, a model may output nothing else."""
_STACK = 1 << 29
_STARTING = threading.Lock()


class Grammars:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, config: TargetConfig):
        self._tokenizer, self._config = tokenizer, config
        self.matcher = lru_cache(maxsize=64)(self._compiled)

    @cached_property
    def _vocabulary(self) -> Any:
        from llguidance import hf

        inner, size = self._tokenizer.inner, self._config.vocab_size
        if not (eos := [token for token in dict.fromkeys(self._config.eos_ids) if token < size]):
            raise SpecdecError("a grammar ends with an EOS id, and this model has none")
        return hf.from_tokenizer(inner, n_vocab=size, eos_token=eos)

    def _compiled(self, kind: str, text: str) -> Any:
        """A matcher at the grammar's start. Requests share it, and so use only copies."""
        try:
            from llguidance import LLMatcher, LLParserLimits
        except ImportError as error:
            raise SpecdecError(f"{kind} needs the extra `grammar`: specdec-jax[grammar]") from error
        readers: dict[str, Callable[[str], str]] = {
            "json_schema": lambda schema: LLMatcher.grammar_from_json_schema(schema, _JSON),
            "regex": LLMatcher.grammar_from_regex,
            "grammar": LLMatcher.grammar_from_lark,
        }
        limits = LLParserLimits(verbose_errors=False)

        def built() -> Any:
            return LLMatcher(self._vocabulary, readers[kind](text), log_level=0, limits=limits)

        try:
            matcher = _on_a_deep_stack(built)
            fault = _fault(matcher.deep_copy())
        except ValueError as error:
            fault = str(error)
        if fault:
            raise SpecdecError(f"the {kind} cannot be used: {explained(fault)}")
        return matcher


def explained(fault: str) -> str:
    """llguidance's message on one short line. It may quote the whole grammar."""
    line = " ".join(fault.replace("<non-verbose/>", "").split())
    line = line.replace("NoExtensionBias", "it allows no token")
    return line if len(line) <= 300 else f"{line[:150]} … {line[-150:]}"


def _fault(matcher: Any) -> str:
    """Takes a token and takes it back, as a round will. Some faults show only then."""
    allowed = int.from_bytes(matcher.compute_bitmask(), "little")
    matcher.consume_token(max(allowed.bit_length() - 1, 0))
    matcher.compute_bitmask()
    matcher.rollback(1)
    return matcher.get_error()


def _on_a_deep_stack[T](compute: Callable[[], T]) -> T:
    """llguidance follows references by recursion, and overflowing a stack ends the process."""
    with ThreadPoolExecutor(1) as thread:
        with _STARTING:
            usual = threading.stack_size(_STACK)
            try:
                future = thread.submit(compute)
            finally:
                threading.stack_size(usual)
        return future.result()

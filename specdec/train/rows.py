"""From a file's rows to examples, and to the prompts that the target has yet to answer."""

from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Unpack

import numpy as np

from specdec.engine.keywords import spelled_out
from specdec.errors import SpecdecError
from specdec.families.target import TargetConfig
from specdec.policy.settings import checked_ids
from specdec.text.chat import Chat, ChatKeywords, ChatOptions
from specdec.text.prompts import BadRow, Prompt, read_rows
from specdec.text.tokenizer import Tokenizer
from specdec.train.batches import Example
from specdec.train.turns import completed, turns


@dataclass
class Rows:
    """What a file gave. Every row read is either kept or skipped.

    Attributes:
        shortened: The lines of the kept rows that had more to learn beyond the length.
    """

    examples: list[Example] = field(default_factory=list)
    prompts: list[list[int]] = field(default_factory=list)
    kept: int = 0
    skipped: list[BadRow] = field(default_factory=list)
    shortened: list[int] = field(default_factory=list)


@spelled_out(ChatOptions)
def read_data(
    path: str | PathLike[str],
    model: TargetConfig,
    tokenizer: Any,
    *,
    length: int,
    keep_answers: bool = False,
    **chat: Unpack[ChatKeywords],
) -> Rows:
    """Reads a training file. Text, and ids with a mask, are taken as they are.

    Any other row is a prompt for the target to answer. With `keep_answers`, a row's own answers
    are learned instead, and so are all ids that have no mask.

    >>> import pathlib, tempfile
    >>> from specdec.testing import tiny_target
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "rows.jsonl")
    ...     _ = path.write_text('{"token_ids": [1, 2, 3]}\\n{"token_ids": []}')
    ...     rows = read_data(path, tiny_target().config, None, length=16)
    >>> rows.prompts, rows.skipped
    ([[1, 2, 3]], [BadRow(line=2, reason='token_ids must be a list of at least one id')])
    """
    if not (tokenizer is None or isinstance(tokenizer, Tokenizer)):
        tokenizer = Tokenizer(tokenizer)
    defaults = ChatOptions(**chat).over(tokenizer.defaults if tokenizer else ChatOptions())
    rows = Rows()
    for row in read_rows(path, answers=keep_answers):
        if isinstance(row, BadRow):
            rows.skipped.append(row)
            continue
        try:
            options = row.options.over(defaults)
            if row.verbatim or row.mask is not None or (keep_answers and _is_answered(row)):
                examples = _examples(row, model, tokenizer, options, length)
                rows.examples += _within(examples, model, length)
                if any(example.supervised[length:].any() for example in examples):
                    rows.shortened.append(row.line)
            else:
                rows.prompts.append(_prompt(row, model, tokenizer, options, length))
            rows.kept += 1
        except SpecdecError as error:
            rows.skipped.append(BadRow(row.line, str(error)))
    if not rows.kept:
        first = "".join(f"; line {bad.line}: {bad.reason}" for bad in rows.skipped[:1])
        raise SpecdecError(f"{path} has nothing to learn from ({len(rows.skipped)} rows{first})")
    return rows


def _chat(row: Prompt) -> Chat:
    return [x for x in row.content if isinstance(x, dict)] if isinstance(row.content, list) else []


def _ids(row: Prompt) -> list[int]:
    return [x for x in row.content if isinstance(x, int)] if isinstance(row.content, list) else []


def _is_answered(row: Prompt) -> bool:
    answers = (message for message in _chat(row)[1:] if message["role"] == "assistant")
    return bool(row.answer or _ids(row) or any(answers))


def _prompt(
    row: Prompt, model: TargetConfig, tokenizer: Tokenizer | None, options: ChatOptions, length: int
) -> list[int]:
    """A row's ids, as `generate` has them."""
    content = row.content if isinstance(row.content, str) else _chat(row)
    ids = _needed(tokenizer).encode(content, **vars(options)) if content else _ids(row)
    ids = checked_ids("it", ids, model.vocab_size)
    if len(ids) + 2 > length:
        raise SpecdecError(f"its {len(ids)} tokens leave no room for an answer within {length}")
    return ids


def _examples(
    row: Prompt, model: TargetConfig, tokenizer: Tokenizer | None, options: ChatOptions, length: int
) -> list[Example]:
    if row.mask is not None:
        return [Example(np.array(_ids(row), np.int32), np.array(row.mask))]
    if not isinstance(row.content, str):
        if ids := _ids(row):
            return _pieces(ids, length)
        chat = _chat(row)
    elif row.verbatim:
        ids = _needed(tokenizer).encode(row.content, chat=False, system="", tools=())
        return _pieces(ids, length)
    elif _needed(tokenizer).is_turn(row.content, options):
        chat = [{"role": "user", "content": row.content}]
    else:
        return [completed(row.content, row.answer or [], model, _needed(tokenizer), options)]
    if row.answer:  # what comes before it is all prompt
        chat = [message | {"weight": 0} for message in chat] + row.answer
    return turns(chat, model, _needed(tokenizer), options)


def _pieces(ids: list[int], length: int) -> list[Example]:
    return [Example.of((), ids[at : at + length]) for at in range(0, len(ids), length)]


def _within(examples: list[Example], model: TargetConfig, length: int) -> list[Example]:
    for example in examples:
        checked_ids("it", [example.tokens.max()], model.vocab_size)
    if kept := [cut for example in examples if (cut := example.cut(length)).teaches]:
        return kept
    raise SpecdecError(f"it has no two answer tokens in a row within its first {length}")


def _needed(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise SpecdecError("the target has no tokenizer, so rows must be token ids")
    return tokenizer

"""From a file's rows to examples, and to the prompts that the target has yet to answer."""

from dataclasses import dataclass, field
from os import PathLike

import numpy as np

from specdec.errors import SpecdecError
from specdec.families.target import TargetConfig
from specdec.policy.settings import checked_ids
from specdec.text.prompts import BadRow, Messages, Prompt, read_rows
from specdec.text.tokenizer import Tokenizer
from specdec.train.batches import Example


@dataclass
class Rows:
    """What a file gave. Every row read is either kept or skipped."""

    examples: list[Example] = field(default_factory=list)
    prompts: list[list[int]] = field(default_factory=list)
    kept: int = 0
    skipped: list[BadRow] = field(default_factory=list)


def read_data(
    path: str | PathLike[str],
    model: TargetConfig,
    tokenizer: Tokenizer | None,
    *,
    length: int,
    keep_answers: bool = False,
) -> Rows:
    """Reads a training file. Text, and ids with a mask, are taken as they are.

    Any other row is a prompt for the target to answer. With `keep_answers`, a chat's own answers
    are learned instead, and so are all ids that have no mask.
    """
    rows = Rows()
    for row in read_rows(path):
        if isinstance(row, BadRow):
            rows.skipped.append(row)
            continue
        try:
            if row.verbatim or row.mask is not None or (keep_answers and _is_answered(row)):
                rows.examples += _examples(row, model, tokenizer, length)
            else:
                rows.prompts.append(_prompt(row, model, tokenizer, length))
            rows.kept += 1
        except SpecdecError as error:
            rows.skipped.append(BadRow(row.line, str(error)))
    if not rows.kept:
        first = "".join(f"; line {bad.line}: {bad.reason}" for bad in rows.skipped[:1])
        raise SpecdecError(f"{path} has nothing to learn from ({len(rows.skipped)} rows{first})")
    return rows


def _chat(row: Prompt) -> Messages | None:
    return [x for x in row.content if isinstance(x, dict)] or None


def _is_answered(row: Prompt) -> bool:
    if chat := _chat(row):
        return any(message["role"] == "assistant" for message in chat[1:])
    return not isinstance(row.content, str)


def _encode(row: Prompt, tokenizer: Tokenizer | None) -> list[int]:
    """A row's ids, as `generate` would have them once any last answers are taken off."""
    if isinstance(row.content, str):
        return _needed(tokenizer).encode(row.content, chat=not row.verbatim)
    if chat := _chat(row):
        while chat[-1]["role"] == "assistant":
            chat.pop()
        return _needed(tokenizer).encode(chat)
    return [x for x in row.content if isinstance(x, int)]


def _prompt(
    row: Prompt, model: TargetConfig, tokenizer: Tokenizer | None, length: int
) -> list[int]:
    ids = checked_ids("it", _encode(row, tokenizer), model.vocab_size)
    if len(ids) + 2 > length:
        raise SpecdecError(f"its {len(ids)} tokens leave no room for an answer within {length}")
    return ids


def _examples(
    row: Prompt, model: TargetConfig, tokenizer: Tokenizer | None, length: int
) -> list[Example]:
    if chat := _chat(row):
        examples = _turns(chat, model, _needed(tokenizer))
    elif row.mask is not None:
        examples = [Example(np.array(_encode(row, None), np.int32), np.array(row.mask))]
    else:
        ids = _encode(row, tokenizer)
        examples = [Example.of((), ids[at : at + length]) for at in range(0, len(ids), length)]
    for example in examples:
        checked_ids("it", [example.tokens.max()], model.vocab_size)
    if kept := [cut for example in examples if (cut := example.cut(length)).teaches]:
        return kept
    raise SpecdecError(f"it has no two answer tokens in a row within its first {length}")


def _turns(chat: Messages, model: TargetConfig, tokenizer: Tokenizer) -> list[Example]:
    """Each answer, after exactly the ids that inference would give the model for it.

    So no template needs generation markers. Turns share an example unless the template rewrites
    the earlier ones, as those that drop old thinking do.
    """
    examples: list[Example] = []
    for index, message in enumerate(chat):
        if message["role"] != "assistant" or not index:
            continue
        prompt = tokenizer.encode(chat[:index])
        whole = tokenizer.inner.encode(
            render(tokenizer, chat[: index + 1]), add_special_tokens=False
        )
        answer = whole[len(prompt) :]
        if whole[: len(prompt)] != prompt:
            answer = tokenizer.inner.encode(message["content"], add_special_tokens=False)
            answer += [token for token in whole if token in model.eos_ids][-1:]
        example = Example.of(prompt, answer)
        stops = np.flatnonzero(np.isin(answer, model.eos_ids))
        if len(stops):  # what a template writes after the end of a turn is never generated
            example.supervised[len(prompt) + stops[0] + 1 :] = False
        if examples and examples[-1].tokens.tolist() == prompt[: len(examples[-1].tokens)]:
            earlier = examples.pop().supervised
            example.supervised[: len(earlier)] = earlier
        examples.append(example)
    return examples


def render(tokenizer: Tokenizer, chat: Messages) -> str:
    """A chat as its template writes it, with no new turn begun."""
    try:
        return tokenizer.inner.apply_chat_template(chat, tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise SpecdecError(f"the chat template refused the messages: {error}") from error


def _needed(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise SpecdecError("the target has no tokenizer, so rows must be token ids")
    return tokenizer

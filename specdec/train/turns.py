"""A row's own answers as examples: each after exactly the ids that inference would give for it."""

import re

import numpy as np

from specdec.errors import SpecdecError
from specdec.families.target import TargetConfig
from specdec.text.chat import Chat, ChatOptions
from specdec.text.template import HOLE, shared_length, squeezed
from specdec.text.tokenizer import Tokenizer
from specdec.train.batches import Example

_REASONING = ("reasoning_content", "reasoning", "thinking")


def turns(
    chat: Chat, model: TargetConfig, tokenizer: Tokenizer, options: ChatOptions
) -> list[Example]:
    """No template needs generation markers.

    Turns share an example unless the template rewrites the earlier ones, as those that drop old
    thinking do.
    """
    examples: list[Example] = []
    for index, message in enumerate(chat):
        if message["role"] != "assistant" or message.get("weight") == 0 or not index:
            continue
        prompt, answer = _last_turn(chat[: index + 1], model, tokenizer, options)
        example = Example.of(prompt, answer)
        # What a template writes after the end of a turn is never generated.
        quoted = np.isin(tokenizer.ids(message["content"]), model.eos_ids).sum()
        if len(stops := np.flatnonzero(np.isin(answer, model.eos_ids))[quoted:]):
            example.supervised[len(prompt) + stops[0] + 1 :] = False
        if examples and examples[-1].tokens.tolist() == prompt[: len(examples[-1].tokens)]:
            earlier = examples.pop().supervised
            example.supervised[: len(earlier)] = earlier
        examples.append(example)
    return examples


def completed(
    text: str, answer: Chat, model: TargetConfig, tokenizer: Tokenizer, options: ChatOptions
) -> Example:
    """Text that goes in no template, then its completion and an EOS."""
    if len(answer) != 1 or answer[0].keys() != {"role", "content"}:
        raise SpecdecError("its prompt goes in no chat template, so its answer must be plain text")
    prompt, words = tokenizer.encode(text, **vars(options)), answer[0]["content"]
    whole = tokenizer.encode(text + words, **vars(options))
    ids = whole[len(prompt) :] if whole[: len(prompt)] == prompt else tokenizer.ids(words)
    ends = [token for token in (tokenizer.eos_id, *model.eos_ids) if token is not None]
    return Example.of(prompt, ids if ids and ids[-1] in ends else ids + ends[:1])


def _last_turn(
    chat: Chat, model: TargetConfig, tokenizer: Tokenizer, options: ChatOptions
) -> tuple[list[int], list[int]]:
    """The ids of a prompt and of all that its answer holds. Refuses one that would lose a part."""
    *before, message = chat

    def closed(last: dict[str, object]) -> str:
        return tokenizer.template.render([*before, last], options, "closed")

    opening, text = tokenizer.template.render(before, options), closed(message)
    prompt, whole = tokenizer.ids(opening), tokenizer.ids(text)
    follows, complete = (
        whole[: len(prompt)] == prompt,
        squeezed(message["content"]) in squeezed(text),
    )
    reasoning = [key for key in _REASONING if key in message]
    for name, keys in {"reasoning": reasoning, "tool calls": {"tool_calls"} & set(message)}.items():
        if keys and closed({key: x for key, x in message.items() if key not in keys}) == text:
            raise SpecdecError(f"the chat template leaves out the {name} of message {len(chat)}")
    if follows and complete:
        return prompt, whole[len(prompt) :]

    if not reasoning and "tool_calls" not in message:
        # The template writes past answers otherwise than the model does: without thinking, say.
        words, tag = message["content"], re.search(r"(<[^<>]+>)\s*$", opening)
        if tag and words.lstrip().startswith(tag[1]):  # the prompt has opened it already
            words = words.lstrip().removeprefix(tag[1]).lstrip()
        ends = [token for token in whole if token in (*model.eos_ids, tokenizer.eos_id)]
        return prompt, tokenizer.ids(words) + ends[-1:]
    if not complete:
        raise SpecdecError(f"the chat template leaves out words of message {len(chat)}")
    if text.startswith(opening):
        return prompt, tokenizer.ids(text[len(opening) :])
    if reasoning:
        raise SpecdecError(f"the prompt leaves no place for the reasoning of message {len(chat)}")
    other = tokenizer.ids(closed({"role": "assistant", "content": HOLE}))
    return prompt, whole[shared_length(whole, other) :]

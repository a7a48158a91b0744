"""The turns of a prompt, each of which the target answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from specdec.errors import SpecdecError
from specdec.text.chat import ChatOptions, as_chat, unanswered
from specdec.text.prompts import Prompt as Row


@dataclass(frozen=True)
class Conversation:
    """Prompts that are known beforehand, then a user's words that follow the target's answers."""

    known: Sequence[Any]
    follow_ups: Sequence[str]
    options: ChatOptions

    @classmethod
    def of(cls, row: Row, defaults: ChatOptions, all_turns: bool) -> Self:
        """A recorded chat keeps its own earlier answers, as its later turns refer to them."""
        content, options = row.content, row.options.over(defaults)
        if not all_turns:
            return cls([content], (), options)
        if row.follow_ups and options.chat is False:
            raise SpecdecError("later turns need the chat template, but chat is turned off")
        return cls([*_earlier_turns(content), content], row.follow_ups, options)

    def __len__(self) -> int:
        return len(self.known) + len(self.follow_ups)

    def prompt(self, answers: Sequence[str]) -> Any:
        """For the turn after those that got `answers`."""
        if len(answers) < len(self.known):
            return self.known[len(answers)]
        chat = [{"role": "user", "content": self.known[0]}]
        for answer, words in zip(answers, self.follow_ups, strict=False):
            chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": words}]
        return chat


def _earlier_turns(prompt: Any) -> list[Any]:
    """What came before each answer in a chat, the last one aside."""
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)):
        return []
    chat = unanswered(as_chat(prompt))
    roles = [message["role"] for message in chat]
    answered = (n for n, role in enumerate(roles) if role == "assistant" and "user" in roles[:n])
    return [chat[:end] for end in answered if roles[end - 1] != "assistant"]

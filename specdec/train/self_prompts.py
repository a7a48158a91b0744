"""Prompts that the target writes itself, varied in task and in length, for when there is no data.

A chat model that is given only the start of a user's turn writes the rest of it. Given plain text,
it writes articles, which then become the matter of longer prompts.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from specdec.engine import Engine
from specdec.errors import SpecdecError
from specdec.policy.params import SamplingParams
from specdec.text.stream import TextStream
from specdec.text.template import HOLE
from specdec.text.tokenizer import Tokenizer
from specdec.train import openers

_SHARES = {
    "unprompted": 0.13,
    "request": 0.22,
    "program": 0.05,
    "sum": 0.13,
    "quiz": 0.13,
    "translation": 0.11,
    "reading": 0.14,
    "lookup": 0.09,
}

type Later = Callable[[], str]
"""Text that the engine may still be writing."""


def write_prompts(
    engine: Engine, tokenizer: Tokenizer | None, count: int, rng: np.random.Generator
) -> list[list[int]]:
    """The ids of `count` prompts, each in the target's chat template."""
    if tokenizer is None:
        raise SpecdecError("the target has no tokenizer to write prompts with, so give it data")
    writer = _Writer(engine, tokenizer, rng)
    kinds = rng.choice(list(_SHARES), count, p=list(_SHARES.values())).tolist()
    # Passages first: they take longest, and the batch would otherwise end with them alone.
    kinds.sort(key=lambda kind: (kind != "lookup", kind != "reading"))
    queued = [writer.prompt(kind) for kind in kinds]
    prompts = [queued[index] for index in rng.permutation(count)]
    room = (engine.options.max_length or engine.config.max_length) * 7 // 8
    # Cutting from the middle keeps both ends of the template.
    encoded = (tokenizer.encode(prompt()) for prompt in prompts)
    return [x if len(x) <= room else x[: room // 2] + x[-room // 2 :] for x in encoded]


class _Writer:
    """Queues all that has to be written before any is read, so that it runs as one batch."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, rng: np.random.Generator):
        self.engine, self.tokenizer, self.rng = engine, tokenizer, rng
        self.entries: list[Later] = []
        self.turn = None
        if tokenizer.is_turn(HOLE, tokenizer.defaults):
            chat = [{"role": "user", "content": HOLE}]
            rendered = tokenizer.template.render(chat, tokenizer.defaults, "closed")
            self.turn = rendered.partition(HOLE)[0]

    def prompt(self, kind: str) -> Later:
        match kind:
            case "unprompted" if self.turn:
                return self.write("", 128, as_user=True)
            case "program":
                return self.write(self.pick(openers.PROGRAMS), 96, as_user=True)
            case "sum":
                problem = self.write(self.pick(openers.SUMS), 96, as_user=True)
                return lambda: "".join(problem().partition("?")[:2])
            case "quiz":
                return self.question(self.fill(openers.QUIZ))
            case "translation":
                language = self.pick(list(openers.LANGUAGES))
                sentence = self.write(self.pick(openers.LANGUAGES[language]), 56)
                task = self.pick(openers.TRANSLATIONS)
                return lambda: task.format(language=language, text=sentence().partition("\n")[0])
            case "reading":
                article = self.write(self.pick(openers.ARTICLES + openers.ENTRIES[:4]), 512)
                text, task = self.among_others(article, 3), self.pick(openers.READINGS)
                return lambda: task.format(text=text())
            case "lookup":
                topic = self.pick(openers.FILLERS["topic"])
                self.entries.append(entry := self.write(self.pick(openers.ENTRIES, topic), 192))
                text, task = self.among_others(entry, 6), self.pick(openers.LOOKUPS)
                question = self.question(self.fill(openers.QUIZ, topic))
                return lambda: task.format(text=text(), question=question())
        return self.write(self.pick(openers.REQUESTS), 80, as_user=True)

    def write(self, opening: str, tokens: int, *, as_user: bool = False) -> Later:
        """`opening` and what the target goes on with, up to its last full sentence."""
        templated = as_user and self.turn is not None
        text = f"{self.turn}{opening}" if templated else opening
        ids = self.tokenizer.ids(text, add_special_tokens=not templated)
        seed = int(self.rng.integers(2**62))
        params = SamplingParams(max_new_tokens=tokens, temperature=0.8, seed=seed)
        job = self.engine.submit(ids, params)

        @cache
        def written() -> str:
            result = job.result()
            stream = TextStream(self.tokenizer, ids)
            stream.update(result.token_ids, final=True)
            text = opening + stream.text
            whole = result.finish_reason == "length" and re.match(r".*[.?!]", text, re.DOTALL)
            return (whole[0] if whole else text).strip() or "Hello."

        return written

    def question(self, quiz: str) -> Later:
        """The quiz's first question, as often as not typed the way people search."""
        text, casual = self.write(quiz, 24), self.rng.random() < 0.5

        def asked() -> str:
            line = re.split(r"(?<=\?)|\n", text().partition("1. ")[2] or text())[0]
            return line.lower().rstrip("?") if casual else line

        return asked

    def among_others(self, passage: Later, most: int) -> Later:
        """Long contexts are cheaper to put together from earlier passages than to write."""
        others = self.entries
        count = min(self.rng.integers(most + 1), len(others))
        parts = [passage, *(others[i] for i in self.rng.permutation(len(others))[:count])]
        return lambda: "\n".join(part() for part in dict.fromkeys(parts))

    def pick(self, options: Sequence[str], topic: str | None = None) -> str:
        return self.fill(options[int(self.rng.integers(len(options)))], topic)

    def fill(self, text: str, topic: str | None = None) -> str:
        def filler(hole: re.Match[str]) -> str:
            if hole[1] == "topic" and topic:
                return topic
            return self.pick(openers.FILLERS[hole[1]]) if hole[1] in openers.FILLERS else hole[0]

        return re.sub(r"\{(\w+)\}", filler, text)

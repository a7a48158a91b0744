"""Prompts for when the user gives none."""

import pydoc_data.topics

from specdec.errors import SpecdecError
from specdec.text.chat import ChatKeywords
from specdec.text.tokenizer import Tokenizer

SHORT = [
    ("chat", "I have a free Saturday and a bicycle. Suggest a plan for the day."),
    ("chat", "What should I ask a landlord before signing a lease?"),
    ("writing", "Write a short story about a lighthouse keeper who is afraid of the dark."),
    ("writing", "Draft a polite email that moves Tuesday's meeting to Thursday afternoon."),
    ("knowledge", "Why do the seasons change?"),
    ("knowledge", "Explain how a vaccine trains the immune system."),
    ("maths", "A baker sells 14 trays of 12 rolls and has 9 left. How many did she bake?"),
    ("maths", "Solve 3x + 7 = 25, showing each step."),
    ("code", "Write a Python function that merges two sorted lists."),
    ("code", "Write a SQL query for the five customers with the most orders."),
    (
        "summary",
        "Summarise: The town council voted on Monday to close the old bridge for repairs. The work "
        "will take eight months, and a ferry will carry people across the river in the meantime.",
    ),
    ("translation", "Translate into English: Der Zug nach Hamburg hat zwanzig Minuten Verspätung."),
]


def long_prompts(
    tokenizer: Tokenizer | None, count: int, length: int, chat: ChatKeywords
) -> list[list[int]]:
    """Requests to summarise different parts of Python's manual, `length` tokens each."""
    if tokenizer is None:
        raise SpecdecError("the model has no tokenizer, so the prompts must be given as token ids")
    manual = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
    question = "\n\nSummarise the text above, and then explain its main points."
    tail = min(len(tokenizer.ids(question, add_special_tokens=True)) + 8, length // 2)
    prompts = []
    for index in range(count):
        start = index * (len(manual) - 12 * length) // count
        ids = tokenizer.encode(manual[start : start + 12 * length] + question, **chat)
        prompts.append(ids[: length - tail] + ids[-tail:])
    return prompts

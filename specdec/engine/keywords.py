"""Keywords that several methods share, shown in each one's signature."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from specdec.errors import SpecdecError
from specdec.policy.params import SamplingKeywords
from specdec.text.chat import ChatKeywords


class RequestKeywords(SamplingKeywords, ChatKeywords, total=False):
    """`SamplingParams` and `ChatOptions`, for editors."""


def spelled_out[**A, R](*kinds: Any) -> Callable[[Callable[A, R]], Callable[A, R]]:
    """Puts dataclasses' fields in the place of a method's `**keywords`, and refuses any other.

    `help` and notebooks read the signature. Editors read the `Unpack` that annotates the keywords.
    """

    def decorate(method: Callable[A, R]) -> Callable[A, R]:
        signature, only = inspect.signature(method), inspect.Parameter.KEYWORD_ONLY
        *own, _ = signature.parameters.values()
        shared = [
            inspect.Parameter(field.name, only, default=field.default, annotation=field.type)
            for kind in kinds
            for field in dataclasses.fields(kind)
        ]
        names = [one.name for one in own + shared if one.name not in ("self", "cls")]

        @functools.wraps(method)
        def checked(*args: A.args, **keywords: A.kwargs) -> R:
            if unknown := keywords.keys() - names:
                raise SpecdecError(f"{min(unknown)!r} is not one of {', '.join(names)}")
            return method(*args, **keywords)

        checked.__signature__ = signature.replace(parameters=own + shared)  # type: ignore[attr-defined]
        return checked

    return decorate

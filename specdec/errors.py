"""The errors that bad input raises, before anything is compiled."""

from typing import Any


class SpecdecError(ValueError):
    """Input that specdec cannot use; the message names the cause."""


class CheckpointError(SpecdecError):
    """A target or drafter checkpoint that is missing, damaged or unsupported."""


def whole_number(name: str, value: Any, least: int | None = 1) -> int:
    """An argument as a Python integer, which it may be given as NumPy's or JAX's."""
    number = value.tolist() if hasattr(value, "tolist") else value
    if type(number) is not int or (least is not None and number < least):
        bound = "" if least is None else f", at least {least}"
        raise SpecdecError(f"{name} must be a whole number{bound}, got {value!r}")
    return number

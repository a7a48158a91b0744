"""The errors that bad input raises, before anything is compiled."""

from typing import Any


class SpecdecError(ValueError):
    """Input that specdec cannot use; the message names the cause.

    >>> whole_number("batch_size", 0)
    Traceback (most recent call last):
    specdec.errors.SpecdecError: batch_size must be a whole number, at least 1, got 0
    """


class CheckpointError(SpecdecError):
    """A target or drafter checkpoint that is missing, damaged or unsupported.

    >>> import specdec
    >>> specdec.load_target("./nowhere")
    Traceback (most recent call last):
    specdec.errors.CheckpointError: the folder ./nowhere does not exist
    """


def whole_number(name: str, value: Any, least: int | None = 1, most: int | None = None) -> int:
    """An argument as a Python integer, which it may be given as NumPy's or JAX's."""
    number = value.tolist() if hasattr(value, "tolist") else value
    if type(number) is not int or (least is not None and number < least):
        bound = "" if least is None else f", at least {least}"
        raise SpecdecError(f"{name} must be a whole number{bound}, got {value!r}")
    if most is not None and number > most:
        raise SpecdecError(f"{name} can be at most {most:,}, got {number:,}")
    return number

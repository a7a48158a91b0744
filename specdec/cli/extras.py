"""Commands whose libraries are installed only on request."""

from collections.abc import Iterator
from contextlib import contextmanager

from specdec.errors import SpecdecError


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        how = f"use `uv run --extra {extra}`, or install specdec-jax[{extra}]"
        raise SpecdecError(f"{error.name} is not installed: {how}") from None

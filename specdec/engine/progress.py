"""A progress bar that shows only where someone is watching."""

import sys
from collections.abc import Iterable

import jax
from tqdm import tqdm


def with_bar[T](items: Iterable[T], title: str, total: int, done: int = 0) -> Iterable[T]:
    """Plain text, which a notebook shows without widgets."""
    watched = (sys.stderr.isatty() or "ipykernel" in sys.modules) and jax.process_index() == 0
    return tqdm(items, title, total, initial=done, leave=False) if watched else items

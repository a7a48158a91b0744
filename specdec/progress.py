"""A progress bar that shows only where someone is watching."""

from collections.abc import Iterable

import jax
from rich.console import Console
from rich.progress import track


def with_bar[T](items: Iterable[T], title: str, total: int, done: int = 0) -> Iterable[T]:
    console = Console(stderr=True)
    watched = (console.is_terminal or console.is_jupyter) and jax.process_index() == 0
    return track(items, title, total, done, console=console, transient=True) if watched else items

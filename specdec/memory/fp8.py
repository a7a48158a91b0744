"""Entries in one byte a number. There are no scales, so an entry depends on its own token alone."""

import jax
import jax.numpy as jnp

from specdec.memory.view import Entries

DTYPE = jnp.float8_e4m3fn
_LARGEST = 448


def saturated(entries: Entries) -> Entries:
    """Within the type's range, beyond which a cast gives NaN. What was NaN stays so."""
    return {name: jnp.clip(x, -_LARGEST, _LARGEST) for name, x in entries.items()}


def rounded(entries: Entries) -> Entries:
    """As they would be read back from pages."""
    narrow = {name: x.astype(DTYPE) for name, x in saturated(entries).items()}
    # XLA may otherwise drop a pair of casts that ends where it began.
    narrow = jax.lax.optimization_barrier(narrow)
    return {name: x.astype(entries[name].dtype) for name, x in narrow.items()}

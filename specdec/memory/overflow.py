"""A token whose state is not finite spoils the rows that attend to it, and no others."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from specdec.memory.view import Entries


def contained(
    keys: Float[Array, "*heads width"],
    values: Float[Array, "*heads out"],
    finite: Bool[Array, "..."],
) -> tuple[Float[Array, "*heads width"], Float[Array, "*heads out"]]:
    """Moves NaN or infinity from a value to its key, which a mask can hide.

    A weight of 0 does not cancel NaN, so in a value it would reach the earlier rows of its pass:
    those before a rejected draft, or a prefix that other requests go on to share.
    """
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)


def safe_to_store(entries: Entries) -> Entries:
    if not {"keys", "values"} <= entries.keys():
        return entries
    keys, values = entries["keys"], entries["values"]
    finite = jnp.isfinite(values)  # channel by channel where it can be, which costs no kernel
    finite = finite if keys.shape == values.shape else finite.all(axis=-1, keepdims=True)
    keys, values = contained(keys, values, finite)
    return entries | {"keys": keys, "values": values}


def overflows_first(scores: Float[Array, "*keys"], dtype: jnp.dtype) -> Float[Array, "*keys"]:
    """Ranks NaN highest. Top-k would pass over it, and the token would be dropped unnoticed.

    That takes a pass over the scores, which only float16 is narrow enough to need.
    """
    return jnp.where(jnp.isnan(scores), jnp.inf, scores) if dtype == jnp.float16 else scores

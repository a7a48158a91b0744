"""What the gated delta rule's operations take."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int

type States = Float[Array, "slots value_heads key_width value_width"]

ZEROS, CARRIED = -1, -2
"""In place of a slot to start from: an empty state, or the one that the run before ended with."""


class Updates(NamedTuple):
    """What each row of each run does to a float32 state S: S ← eᵍ·S, and S ← S + β·k·(v − Sᵀk)ᵀ.

    Consecutive value heads share a key head. A row whose `g` and `beta` are 0 changes nothing.
    Only `g` may be NaN, which spoils that row and those that follow from it, and no others.

    Attributes:
        k: Of length 1 at most.
        g: The log of the decay, in float32.
        beta: From 0 to 1, in float32.
    """

    k: Float[Array, "runs rows key_heads key_width"]
    v: Float[Array, "runs rows value_heads value_width"]
    g: Float[Array, "runs rows value_heads"]
    beta: Float[Array, "runs rows value_heads"]


class Saves(NamedTuple):
    """Where each run leaves states: the one after the row `rows[n]` goes to `slots[n]`, if not -1.

    The rows that are saved come in increasing order.
    """

    rows: Int[Array, "runs saves"]
    slots: Int[Array, "runs saves"]

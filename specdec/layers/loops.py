"""Short loops inside a round."""

from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels.backends import target_device


def scan[C](
    body: Callable[[C, Any], tuple[C, Any]], carry: C, xs: jax.Array, *, short: bool = True
) -> tuple[C, Any]:
    """`lax.scan`, unrolled if its body is `short`, except on a CPU.

    On an accelerator each turn of a loop is another launch. On a CPU turns are free, and each copy
    of the body is more to compile.
    """
    return jax.lax.scan(body, carry, xs, unroll=short and target_device().platform != "cpu")

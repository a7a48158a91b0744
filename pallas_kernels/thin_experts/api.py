"""A mixture of SwiGLU experts for so few rows that every expert in use can take them all."""

from collections.abc import Sequence

import chex
import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Choice, Implementation, Kernels, Shaped, choose
from pallas_kernels.quantized import Matrix
from pallas_kernels.thin_experts import reference

_KERNELS = Kernels("thin_experts", ("mosaic_gpu",))


def thin_experts(
    rows: Float[Array, "rows hidden"],
    chosen: Int[Array, "rows chosen"],
    weights: Float[Array, "rows chosen"],
    matrices: Sequence[Matrix],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "rows hidden"]:
    """The weighted sum of each row's chosen experts. No other expert's matrices are read.

    Args:
        chosen: An index past the last expert adds nothing.
        matrices: The gates and the up projections, each `[experts, width, hidden]`, and the down
            projections, `[experts, hidden, width]`; in the type of the rows, or quantised.
    """
    gate, up, down = matrices
    experts, width, hidden = gate.shape
    chex.assert_equal((up.shape, down.shape), (gate.shape, (experts, hidden, width)))
    chex.assert_shape(rows, (None, hidden))
    chex.assert_shape([chosen, weights], (len(rows), chosen.shape[-1]))
    name = thin_experts_implementation(rows, matrices, implementation=implementation).name
    run = reference.thin_experts if name == "xla" else _on_hopper
    return run(rows, chosen, weights, list(matrices))


def thin_experts_implementation(
    rows: Shaped,
    matrices: Sequence[Matrix | Shaped],
    *,
    implementation: Implementation | None = None,
) -> Choice:
    """The back end that `thin_experts` would run."""
    return choose(_KERNELS, implementation, rows, matrices)


@jax.custom_jvp
def _on_hopper(rows: Array, chosen: Array, weights: Array, matrices: list[Matrix]) -> Array:
    return _KERNELS.module("mosaic_gpu").thin_experts(rows, chosen, weights, matrices)


@_on_hopper.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(reference.thin_experts, primals, tangents)

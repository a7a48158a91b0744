"""The gated delta rule of Gated DeltaNet (Yang et al., 2024), over a pool of states.

A row reads Sᵀq from the state that its own update leaves. `sources` names the slot that each run
of rows starts from.
"""

import chex
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.backends import Implementation, Kernels, choose
from pallas_kernels.gated_delta.operands import Saves, States, Updates

_KERNELS = Kernels("gated_delta", ("mosaic_gpu",))


def delta_prefill(
    q: Float[Array, "runs rows key_heads key_width"],
    updates: Updates,
    states: States,
    sources: Int[Array, " runs"],
    saves: Saves,
    *,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "runs rows value_heads value_width"], States]:
    """Takes the runs one after another, and each one's rows at once.

    A run may start from `CARRIED`, or from a slot that an earlier run has saved.
    """
    _check(updates, states, sources, q=q, saves=saves)
    name = choose(_KERNELS, implementation, updates, states).name
    return _KERNELS.module(name).prefill(q, updates, states, sources, saves)


def delta_verify(
    q: Float[Array, "runs rows key_heads key_width"],
    updates: Updates,
    states: States,
    sources: Int[Array, " runs"],
    ancestry: Bool[Array, "runs rows rows"],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "runs rows value_heads value_width"]:
    """The outputs of chains or trees of rows. No state changes.

    `ancestry[n, i, j]` says that row j is row i or above it. A row comes after those above it.
    """
    _check(updates, states, sources, q=q)
    chex.assert_shape(ancestry, (*q.shape[:2], q.shape[1]))
    name = choose(_KERNELS, implementation, updates, states).name
    return _KERNELS.module(name).verify(q, updates, states, sources, ancestry)


def delta_replay(
    updates: Updates,
    states: States,
    sources: Int[Array, " runs"],
    saves: Saves,
    *,
    implementation: Implementation | None = None,
) -> States:
    """Applies the rows one at a time in float32, so a state does not depend on how they were cut.

    No run may save to a slot that another uses.
    """
    _check(updates, states, sources, saves=saves)
    name = choose(_KERNELS, implementation, updates, states).name
    return _KERNELS.module(name).replay(updates, states, sources, saves)


def _check(
    updates: Updates,
    states: States,
    sources: Array,
    *,
    q: Array | None = None,
    saves: Saves | None = None,
) -> None:
    k, v, g, beta = updates
    chex.assert_rank([k, v], 4)
    chex.assert_equal_shape_prefix([k, v], 2)
    chex.assert_is_divisible(v.shape[2], k.shape[2])
    chex.assert_shape([g, beta], v.shape[:3])
    chex.assert_shape(states, (None, v.shape[2], k.shape[3], v.shape[3]))
    chex.assert_shape(sources, (len(k),))
    chex.assert_type([v, g, beta, states, sources], [k.dtype, *3 * [jnp.float32], jnp.int32])
    if q is not None:
        chex.assert_trees_all_equal_shapes_and_dtypes(q, k)
    if saves is not None:
        chex.assert_shape(list(saves), (len(k), saves.rows.shape[-1]))
        chex.assert_type(list(saves), jnp.int32)

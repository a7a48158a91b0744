"""Attention over a cache that is split by position."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import merge

type Attended = tuple[Float[Array, "batch rows heads width"], Float[Array, "batch rows heads"]]


def attend_across_ranks(
    attend: Callable[..., Attended], *args: Array, axis_name: str | None, **kwargs: object
) -> Attended:
    """Runs a paged attention on this rank's keys, and merges the result with the other ranks'.

    Call it under `jax.shard_map` or `jax.pmap`, with the same queries on every rank, the rank's
    own pool, and key limits from `local_seq_lens`. Only outputs and lse cross between ranks.

    Args:
        attend: `pallas_kernels.paged_mla` or `paged_gqa`; it receives `args` and `kwargs`.
        axis_name: The axis whose ranks split the positions; None if there is but one.

    >>> def attend(out):  # as if each rank's keys had equal weight
    ...     return out, jnp.zeros(out.shape[:-1])
    >>> outs = jnp.array([0.0, 4.0]).reshape(2, 1, 1, 1, 1)
    >>> merged = lambda out: attend_across_ranks(attend, out, axis_name="cp")[0]
    >>> jax.vmap(merged, axis_name="cp")(outs).ravel().round(3).tolist()
    [2.0, 2.0]
    """
    out, lse = attend(*args, **kwargs)
    if axis_name is None:
        return out, lse
    # Merging against zeros in the others' place leaves this rank's share of the output. Summing
    # shares moves a constant amount of data, where gathering outputs would grow with the ranks.
    lses = jax.lax.all_gather(lse, axis_name)
    mine = (jnp.arange(len(lses)) == jax.lax.axis_index(axis_name))[:, None, None, None]
    others = jax.nn.logsumexp(jnp.where(mine, -jnp.inf, lses), axis=0)
    wide = out.astype(jnp.float32)
    share, lse = merge(jnp.stack([wide, jnp.zeros_like(wide)]), jnp.stack([lse, others]))
    return jax.lax.psum(share, axis_name).astype(out.dtype), lse


def attend_with_own_heads(
    attend: Callable[..., Attended], q: Array, *args: Array, axis_name: str, **kwargs: object
) -> Attended:
    """`attend_across_ranks` for ranks that split the heads too: `q` and the result are this rank's.

    Each rank attends to its own keys for every head, and sends the result to the head's owner.
    """
    out, lse = attend(jax.lax.all_gather(q, axis_name, axis=2, tiled=True), *args, **kwargs)
    # One exchange carries both, as bits: a small collective costs its latency, not its bytes.
    bits = jnp.dtype(f"uint{8 * out.dtype.itemsize}")
    packed = jnp.concatenate([out.view(bits), lse[..., None].view(bits)], axis=-1)
    packed = packed.reshape(*q.shape[:2], -1, q.shape[2], packed.shape[-1])
    outs, lses = jnp.split(jax.lax.all_to_all(packed, axis_name, 2, 0), [out.shape[-1]], axis=-1)
    return merge(outs.view(out.dtype), lses.view(lse.dtype)[..., 0])

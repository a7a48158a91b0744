"""The gated delta rule in plain XLA, in float32.

One form serves a piece of a prompt, a chain and a tree. Let j ≤ i mean that row j is row i or
above it, G_i be the sum of those rows' g, and D_ij = exp(G_i − G_j). From a state S, row i adds
k_i·u_iᵀ, where the u solve a triangular system:

    u_i + β_i·Σ_(j<i) D_ij (k_i·k_j) u_j = β_i·(v_i − exp(G_i)·Sᵀk_i)

The state after row i is then exp(G_i)·S + Σ_(j≤i) D_ij k_j·u_jᵀ.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pallas_kernels.gated_delta.operands import CARRIED, Saves, States, Updates
from pallas_kernels.products import einsum

type State = Float[Array, "heads key_width value_width"]


class _Chunk(NamedTuple):
    """All that a run's rows determine without a state.

    Attributes:
        kept: exp(G), how much of the first state is left at each row.
        decay: D, and 0 where j is not above i.
        solver: The system's inverse, times β.
        scores: D_ij (q_i·k_j).
    """

    q: Float[Array, "heads rows key_width"]
    k: Float[Array, "heads rows key_width"]
    v: Float[Array, "heads rows value_width"]
    kept: Float[Array, "heads rows 1"]
    decay: Float[Array, "heads rows rows"]
    solver: Float[Array, "heads rows rows"]
    scores: Float[Array, "heads rows rows"]

    @classmethod
    def of(cls, q: Array, updates: Updates, above: Bool[Array, "rows rows"]) -> Self:
        heads = updates.v.shape[1]
        q, k, v, g, beta = (_for_each_head(x, heads).swapaxes(0, 1) for x in (q, *updates))
        path = jnp.where(above, g[:, None], 0)
        # Summed over the rows between the two: G_i − G_j would lose digits after a strong decay.
        between = einsum("him,jm->hij", jnp.nan_to_num(path), (~above).astype(jnp.float32))
        decay = jnp.where(above, jnp.exp(between), 0)
        solver = _inverse(beta[..., None] * decay * einsum("hik,hjk->hij", k, k)) * beta[:, None]
        scores = decay * einsum("hik,hjk->hij", q, k)
        return cls(q, k, v, jnp.exp(path.sum(axis=2, keepdims=True)), decay, solver, scores)

    def solve(self, state: State) -> tuple[Float[Array, "rows heads value_width"], Array]:
        """The rows' outputs, and their u."""
        predicted = jnp.nan_to_num(self.kept) * einsum("hik,hkv->hiv", self.k, state)
        u = einsum("hij,hjv->hiv", self.solver, self.v - predicted)
        out = self.kept * einsum("hik,hkv->hiv", self.q, state)
        return (out + einsum("hij,hjv->hiv", self.scores, u)).swapaxes(0, 1), u

    def state_after(self, row: Array | int, state: State, u: Array) -> State:
        added = einsum("hjk,hjv->hkv", self.k, self.decay[:, row, :, None] * u)
        return self.kept[:, row, None] * state + added


@jax.jit
def prefill(
    q: Array, updates: Updates, states: States, sources: Array, saves: Saves
) -> tuple[Array, States]:
    """See `pallas_kernels.delta_prefill`."""

    def run(held: tuple[States, State], given: tuple) -> tuple[tuple[States, State], Array]:
        (states, carried), (chunk, source, (rows, slots)) = held, given
        state = jnp.where(source == CARRIED, carried, _read(states, source))
        out, u = chunk.solve(state)
        after = jax.vmap(chunk.state_after, (0, None, None))(jnp.append(rows, -1), state, u)
        return (_written(states, slots, after[:-1]), after[-1]), out.astype(q.dtype)

    chunks = jax.vmap(_Chunk.of, (0, 0, None))(q, updates, jnp.tri(q.shape[1], dtype=bool))
    (states, _), out = jax.lax.scan(run, (states, states[0]), (chunks, sources, saves))
    return out, states


@jax.jit
def verify(q: Array, updates: Updates, states: States, sources: Array, ancestry: Array) -> Array:
    """See `pallas_kernels.delta_verify`."""
    chunks = jax.vmap(_Chunk.of)(q, updates, ancestry)
    return jax.vmap(_Chunk.solve)(chunks, _read(states, sources))[0].astype(q.dtype)


@jax.jit
def replay(updates: Updates, states: States, sources: Array, saves: Saves) -> States:
    """See `pallas_kernels.delta_replay`."""

    def advance(row: Array, held: tuple[States, Array]) -> tuple[States, Array]:
        states, state = held
        k, v, g, beta = (jax.vmap(_for_each_head, (0, None))(x, heads)[:, row] for x in updates)
        state *= jnp.exp(g)[..., None, None]
        u = beta[..., None] * (v - (k[..., None] * state).sum(axis=-2))
        state += k[..., None] * u[..., None, :]
        slots = jnp.where(saves.rows == row, saves.slots, -1).max(axis=1)
        return _written(states, slots, state), state

    heads, rows = states.shape[1], jnp.where(saves.slots < 0, 0, saves.rows + 1).max()
    return jax.lax.fori_loop(0, rows, advance, (states, _read(states, sources)))[0]


def _inverse(system: Float[Array, "heads rows rows"]) -> Float[Array, "heads rows rows"]:
    """Of the identity plus what lies below `system`'s diagonal, by blocks that double in size.

    Summing powers would take as many products, but they cancel ruinously when keys are alike.
    """
    i, j = jnp.indices(system.shape[1:])

    def join(level: Array, inverse: Array) -> Array:
        corners = jnp.where((i > j) & ((i ^ j) >> level == 1), system, 0)
        return inverse - einsum("hij,hjk->hik", einsum("hij,hjk->hik", inverse, corners), inverse)

    identity = jnp.where(i == j, 1, jnp.zeros_like(system))
    return jax.lax.fori_loop(0, (len(i) - 1).bit_length(), join, identity)


def _for_each_head(x: Array, heads: int) -> Array:
    return x.astype(jnp.float32).repeat(heads // x.shape[1], axis=1)


def _read(states: States, slots: Array) -> Array:
    return states.at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _written(states: States, slots: Array, new: Array) -> States:
    return states.at[slots].set(new, mode="drop", wrap_negative_indices=False)

"""A model in which one token overflows float16, and a drafter that keeps drafting a token."""

import jax.numpy as jnp

from specdec import Draft, Drafter

VOCAB, HUGE = 259, 258


def make_overflow(target, token):
    """All weights stay finite, but the first layer takes this token's state to infinity."""
    embedding = target.embed_tokens.weight
    embedding[...] = embedding[...].at[token].set(jnp.finfo(jnp.float16).max)
    target.layers[0].mlp.down_proj.weight[...] *= 100
    return target


class Insisting(Drafter):
    """Always drafts the one token."""

    def __init__(self, token, tree):
        self.token, self.tree = token, tree

    def propose(self, target, caches, carry, context):
        tokens = jnp.full((len(context.tokens), 3), self.token)
        parents = jnp.broadcast_to(jnp.array([-1, 0, 0]), tokens.shape) if self.tree else None
        return Draft(tokens, jnp.ones(tokens.shape, bool), parents=parents), caches

"""What a drafter hands to verification."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specdec.errors import SpecdecError
from specdec.memory.kind import rows_at


class Draft(struct.PyTreeNode):
    """A drafter's guesses at the tokens that follow the anchor.

    Attributes:
        tokens: Ids in the target's vocabulary.
        valid: Which are worth verifying. A draft after an invalid one is ignored.
        logits: What `Context.choose` returned: in a request that samples, their softmax is the
            distribution that each token was really drawn from. None if tokens were not drawn.
        vocab: The target id of each column of `logits`, if they cover only some.
        parents: For a tree, the earlier draft that each follows, or -1 for the anchor. A tree's
            tokens are not drawn, so it has no logits. None for a chain.
        fell_back: The requests for which the drafter lacked what it usually reuses, if it can.

    >>> tokens, parents = jnp.array([[7, 8, 9]]), jnp.array([[-1, -1, 1]])
    >>> tree = Draft(tokens, jnp.ones((1, 3), bool), parents=parents)
    >>> tree.ancestry()[0, 3].tolist()  # 9 follows 8, which follows the anchor
    [True, False, True, True]
    """

    tokens: Int[Array, "batch drafts"]
    valid: Bool[Array, "batch drafts"]
    logits: Float[Array, "batch drafts columns"] | None = None
    vocab: Int[Array, "columns"] | None = None
    parents: Int[Array, "batch drafts"] | None = None
    fell_back: Bool[Array, "batch"] | None = None

    @classmethod
    def empty(cls, batch: int) -> "Draft":
        return cls(jnp.zeros((batch, 0), jnp.int32), jnp.zeros((batch, 0), bool))

    @classmethod
    def chain(
        cls,
        tokens: Int[Array, "drafts batch"],
        logits: Float[Array, "drafts batch columns"],
        vocab: Int[Array, "columns"] | None = None,
    ) -> "Draft":
        """Consecutive choices, stacked as a scan stacks them."""
        return cls(tokens.T, jnp.ones(tokens.T.shape, bool), logits.swapaxes(0, 1), vocab)

    def ancestry(self) -> Bool[Array, "batch rows rows"]:
        """Whether row j is row i or comes before it. Row 0 is the anchor, row i + 1 draft i."""
        batch, rows = len(self.tokens), jnp.arange(1 + self.tokens.shape[1])
        if self.parents is None:
            return jnp.broadcast_to(rows <= rows[:, None], (batch, len(rows), len(rows)))
        return _ancestry(self.parents)

    @property
    def depths(self) -> Int[Array, "#batch rows"]:
        """How many drafts lead to each row, its own included."""
        if self.parents is None:
            return jnp.arange(1 + self.tokens.shape[1])[None]
        return self.ancestry().sum(axis=-1) - 1

    def path_to(self, row: Int[Array, "batch"], depth: int) -> Int[Array, "batch slots"]:
        """The rows from the anchor's down to `row`, then padding."""
        on_path = self.ancestry()[jnp.arange(len(row)), row]
        at_depth = self.depths[:, None] == jnp.arange(depth + 1)[:, None]
        return (on_path[:, None] & at_depth).argmax(axis=-1)

    def along(self, path: Int[Array, "batch slots"], rows: Array) -> Array:
        """The `[batch, rows, ...]` of a verification that lie on a verdict's path."""
        return rows if self.parents is None else rows_at(rows, path)

    @property
    def broken(self) -> Bool[Array, "batch drafts"] | bool:
        """Which came from NaN. An overflow reaches all of a row's logits, so one tells."""
        return False if self.logits is None else jnp.isnan(self.logits[..., 0])

    def checked(self, vocab_size: int, depth: int) -> "Draft":
        """Marks as invalid a broken draft, an unknown id, a node too deep, and what follows."""
        if self.parents is None and self.tokens.shape[1] != depth:
            raise SpecdecError(
                f"the drafter gave a chain of {self.tokens.shape[1]}, but draft_tokens is {depth}; "
                "pad a short one with drafts that are not valid"
            )
        tokens = self.tokens.astype(jnp.int32)
        good = self.valid & (tokens >= 0) & (tokens < vocab_size) & jnp.logical_not(self.broken)
        if self.parents is not None:
            good &= self.depths[:, 1:] <= depth
        valid = (good[:, None] | ~self.ancestry()[:, 1:, 1:]).all(axis=-1)
        return self.replace(tokens=jnp.where(good, tokens, 0), valid=valid)


@jax.jit  # so that a round traces it once
def _ancestry(parents: Int[Array, "batch drafts"]) -> Bool[Array, "batch rows rows"]:
    rows, parents = jnp.arange(1 + parents.shape[1]), jnp.pad(parents + 1, ((0, 0), (1, 0)))
    reach = (rows == rows[:, None]) | (rows == parents[..., None])
    for _ in range((len(rows) - 1).bit_length()):
        reach = (reach[..., None] & reach[:, None]).any(axis=2)
    return reach

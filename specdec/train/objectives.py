"""What a draft is trained towards: the target's odds p, which its own odds q are compared with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.products import einsum
from specdec.drafters.candidates import Candidates
from specdec.drafters.head import NeuralDrafter
from specdec.families.target import Target
from specdec.layers.linear import project
from specdec.train.recipe import Recipe

LOGITS_AT_ONCE = 2**28
"""A loss works through the anchors in chunks of at most this many logits."""
_HYBRID_DECAY = 3
_LEAST_OVERLAP = 1e-6


class Label(NamedTuple):
    """The target's last state, and the log of the sum that turns its logits into odds."""

    hidden: Float[Array, "batch *places hidden"]
    log_total: Float[Array, "batch *places"] | None
    """None to renormalise over whatever the drafter scores."""


class Comparison(NamedTuple):
    cross_entropy: Array
    overlap: Array
    """The chance that a sampled draft is accepted."""
    hit: Array
    """Whether its likeliest token is the target's."""

    @classmethod
    def of(cls, logits: Array, log_p: Array) -> Self:
        p, log_q = jnp.exp(log_p), jax.nn.log_softmax(logits)
        overlap = jnp.minimum(p, jnp.exp(log_q)).sum(axis=-1)
        return cls(-(p * log_q).sum(axis=-1), overlap, logits.argmax(-1) == log_p.argmax(-1))

    def loss(self, objective: str) -> Array:
        """The LK losses (arXiv 2602.23881) raise the overlap itself."""
        if objective == "lk-log":
            return -jnp.log(self.overlap + _LEAST_OVERLAP)
        if objective == "lk-hybrid":
            # Overlap alone barely moves a fresh drafter, so it takes over as it rises.
            share = jnp.exp(-_HYBRID_DECAY * jax.lax.stop_gradient(self.overlap))
            return share * self.cross_entropy + (1 - share) * (1 - self.overlap)
        return self.cross_entropy


@dataclass(frozen=True)
class Teacher:
    """The target's odds at a temperature, for the tokens that a drafter scores."""

    target: Target
    drafter: NeuralDrafter
    temperature: float
    objective: str

    def __post_init__(self) -> None:
        Recipe(objective=self.objective)  # refuses an unknown one

    def labels(self, hidden: Float[Array, "batch length hidden"]) -> Label:
        """Acceptance is lost on the tokens that a drafter lacks, so LK does not renormalise."""
        if self.drafter.vocab is None or self.objective == "ce":
            return Label(hidden, None)

        def log_total(hidden: Array) -> Array:
            return jax.nn.logsumexp(self.target.logits(hidden) / self.temperature, axis=-1)

        size = self.target.config.vocab_size
        return Label(hidden, in_chunks(log_total, size, hidden[:, :, None])[..., 0])

    def log_odds(self, label: Label, scores: Candidates) -> Array:
        """Of the drafter's vocabulary, in which a lookup head may have replaced the last token."""
        logits = self._logits(label.hidden, scores) / self.temperature
        if label.log_total is None:
            return jax.nn.log_softmax(logits)
        return logits - label.log_total[..., None]

    @property
    def width(self) -> int:
        """How many logits one draft takes."""
        vocab = self.drafter.vocab if self._is_linear else None
        return self.target.config.vocab_size if vocab is None else len(vocab)

    @property
    def _is_linear(self) -> bool:
        """Whether its logits are its head's product, of which some columns can be had alone."""
        return type(self.target).logits is Target.logits

    def _logits(self, hidden: Array, scores: Candidates) -> Array:
        target, vocab, ids = self.target, self.drafter.vocab, scores.ids
        if vocab is None or ids is None:
            return target.logits(hidden)
        if not self._is_linear:
            ids = jnp.broadcast_to(ids, scores.logits.shape)
            return jnp.take_along_axis(target.logits(hidden), ids, axis=-1)
        logits = project(hidden, target.head[vocab], jnp.float32)
        if ids.ndim == 1:
            return logits
        last = einsum("...h,...h->...", hidden, target.head[ids[..., -1]], jnp.float32)
        return jnp.where(jnp.arange(len(vocab)) == len(vocab) - 1, last[..., None], logits)


def in_chunks[T](compute: Callable[..., T], columns: int, *trees: Any) -> T:
    """Maps over the anchors of `[rows, anchors, drafts, ...]` arrays.

    The gradient computes each chunk's logits again, and keeps none.
    """
    rows, anchors, drafts = jax.tree.leaves(trees)[0].shape[:3]
    most = max(LOGITS_AT_ONCE // (rows * drafts * columns), 1)
    size = max(size for size in range(1, min(most, anchors) + 1) if anchors % size == 0)
    chunks = jax.tree.map(lambda x: x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1), trees)
    found = jax.lax.map(jax.checkpoint(lambda xs: compute(*xs), prevent_cse=False), chunks)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, anchors, *x.shape[3:]), found)

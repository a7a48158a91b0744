"""A drafter's two ends, the embedding and the head: its own, or borrowed from the target."""

import copy
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specdec.drafters.base import Drafter
from specdec.errors import SpecdecError
from specdec.families.target import Target
from specdec.layers.linear import Embedding, Linear, project


@dataclass(frozen=True, kw_only=True)
class VocabConfig:
    size: int
    """The target's."""
    draft_size: int | None = None
    """How many of those the head scores, if not all."""
    own_embedding: bool = False
    own_head: bool = False


class Offsets(nnx.Variable):
    """Column j of a reduced head stands for target id j + offsets[j]. Not a trained parameter."""


class NeuralDrafter(Drafter):
    """A drafter that embeds tokens and scores the next ones."""

    def __init__(
        self,
        vocab: VocabConfig,
        hidden: int,
        target_hidden: int | None = None,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike,
    ):
        self.made_for = vocab.size, target_hidden or hidden
        columns = vocab.draft_size or vocab.size
        self.embed_tokens = (
            Embedding(vocab.size, hidden, rngs=rngs, dtype=dtype) if vocab.own_embedding else None
        )
        self.lm_head = Linear(hidden, columns, rngs=rngs, dtype=dtype) if vocab.own_head else None
        self.d2t = Offsets(jnp.zeros(columns, jnp.int32)) if columns < vocab.size else None

    def check(self, target: Target) -> None:
        super().check(target)
        if self.made_for != (found := (target.config.vocab_size, target.config.hidden)):
            raise SpecdecError(
                "the drafter is for another target: it expects a vocabulary and a width of "
                f"{self.made_for}, and this one has {found}"
            )

    def prepared(self, target: Target) -> Self:
        """Gathering a reduced head's borrowed rows costs more than using them."""
        if self.lm_head is not None or self.d2t is None:
            return self
        drafter = copy.copy(self)
        drafter.lm_head = nnx.data(Linear.of(jax.jit(NeuralDrafter.head)(self, target)))
        return drafter

    @property
    def vocab(self) -> Int[Array, "columns"] | None:
        """The target id of each column of the head, if they differ."""
        return None if self.d2t is None else jnp.arange(self.d2t.shape[0]) + self.d2t[...]

    def embed(self, target: Target, tokens: Int[Array, "..."]) -> Float[Array, "... hidden"]:
        return (target.embed_tokens if self.embed_tokens is None else self.embed_tokens)(tokens)

    def head(self, target: Target) -> Float[Array, "columns hidden"]:
        if self.lm_head is not None:
            return self.lm_head.weight[...]
        return target.head if self.d2t is None else target.head[self.vocab]

    def logits(
        self, target: Target, state: Float[Array, "... hidden"]
    ) -> Float[Array, "... columns"]:
        return project(state, self.head(target), jnp.float32)

    def target_ids(self, columns: Int[Array, "..."]) -> Int[Array, "..."]:
        return columns if self.d2t is None else columns + self.d2t[...][columns]

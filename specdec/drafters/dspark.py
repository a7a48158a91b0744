"""DSpark: DFlash's block, with each slot corrected for the token drafted just before it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specdec.drafters.base import Context
from specdec.drafters.blockwise import Following, Slots
from specdec.drafters.candidates import Candidates
from specdec.drafters.dflash import DFlash, DFlashConfig
from specdec.families.target import Target
from specdec.layers.linear import Embedding, Linear, project
from specdec.policy.draft import Draft


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(DFlashConfig):
    markov_rank: int
    confidence_head: bool = True
    confidence_with_markov: bool = True
    min_survival: float = 0.0
    """Drafts are not verified once the running product of their confidences falls below this."""


class MarkovHead(nnx.Module):
    """A low-rank table of which token follows which."""

    def __init__(self, config: DSparkConfig, *, rngs: nnx.Rngs, dtype: DTypeLike):
        vocab, rank = config.vocab, config.markov_rank
        self.markov_w1 = Embedding(vocab.size, rank, rngs=rngs, dtype=dtype)
        self.markov_w2 = Linear(rank, vocab.draft_size or vocab.size, rngs=rngs, dtype=dtype)

    def __call__(self, previous: Int[Array, "..."]) -> Float[Array, "... columns"]:
        return project(self.markov_w1(previous), self.markov_w2.weight[...], jnp.float32)


class ConfidenceHead(nnx.Module):
    def __init__(self, config: DSparkConfig, *, rngs: nnx.Rngs, dtype: DTypeLike):
        inputs = config.layers[0].hidden + config.markov_rank * config.confidence_with_markov
        self.proj = Linear(inputs, 1, bias=True, rngs=rngs, dtype=dtype)


class DSpark(DFlash):
    config: DSparkConfig

    def __init__(self, config: DSparkConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32):
        super().__init__(config, rngs=rngs, dtype=dtype)
        self.markov_head = MarkovHead(config, rngs=rngs, dtype=dtype)
        if config.confidence_head:
            self.confidence_head = ConfidenceHead(config, rngs=rngs, dtype=dtype)

    def confidence(
        self, slots: Float[Array, "... hidden"], previous: Int[Array, "..."]
    ) -> Float[Array, "..."]:
        """The logit of a slot's chance to be accepted, if all before it are."""
        if self.config.confidence_with_markov:
            slots = jnp.concatenate([slots, self.markov_head.markov_w1(previous)], axis=-1)
        return self.confidence_head.proj(slots)[..., 0].astype(jnp.float32)

    def following(self, target: Target, slots: Slots) -> Following:
        logits = self.logits(target, slots)
        return lambda index, previous: Candidates(
            logits[:, index, None] + self.markov_head(previous), self.vocab
        )

    def draft(self, target: Target, slots: Slots, context: Context) -> Draft:
        draft = super().draft(target, slots, context)
        if not (self.config.confidence_head and self.config.min_survival):
            return draft
        # A slot's validity ignores the token drawn for it, which keeps sampling exact.
        previous = jnp.concatenate([context.anchor[:, None], draft.tokens[:, :-1]], axis=1)
        confidence = jax.nn.sigmoid(self.confidence(slots, previous))
        return draft.replace(valid=jnp.cumprod(confidence, axis=1) >= self.config.min_survival)

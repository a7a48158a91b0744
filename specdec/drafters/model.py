"""A small language model as the drafter of a larger one with the same tokenizer."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specdec.drafters.base import Carry, Choice, Committed, Context, Draft, Drafter
from specdec.models.transformer import Transformer
from specdec.models.view import LayerSpec, Pools


class ModelDrafter(Drafter):
    def __init__(self, model: Transformer):
        self.model = model

    @property
    def cache_spec(self) -> tuple[LayerSpec, ...]:
        return self.model.cache_spec

    def extend(self, target: Transformer, pools: Pools, rows: Committed) -> tuple[Carry, Pools]:
        return None, self.model(rows.tokens, rows.view, pools)[1]

    def propose(
        self, target: Transformer, pools: Pools, carry: Carry, context: Context
    ) -> tuple[Draft, Pools]:
        # Sizes of one family pad the same vocabulary to different lengths.
        shared = min(self.model.config.vocab_size, target.config.vocab_size)

        def draft_one(newest: Any, index: Array) -> tuple[Any, Choice]:
            out, pools = self.model(newest[0][:, None], context.view(index, 1), newest[1])
            choice = context.choose(self.model.logits(out.hidden[:, 0])[:, :shared], index)
            return (choice[0], pools), choice

        indices = jnp.arange(context.draft_tokens)
        (_, pools), choices = jax.lax.scan(draft_one, (context.anchor, pools), indices)
        vocab = jnp.arange(shared) if shared < target.config.vocab_size else None
        return Draft.chain(*choices, vocab), pools

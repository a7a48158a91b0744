"""Gemma 4's assistant: a few layers of queries alone, which attend to the target's own cache."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.products import einsum
from specdec.drafters.base import Carry, Committed
from specdec.drafters.stepwise import Stepwise
from specdec.errors import SpecdecError
from specdec.families.gemma4_text import Block, GemmaConfig
from specdec.families.target import FINAL, Target, TargetConfig
from specdec.layers.linear import Embedding, Linear, project
from specdec.layers.norms import RMSNorm
from specdec.memory.kind import Caches
from specdec.memory.view import View


@dataclass(frozen=True, kw_only=True)
class AssistantConfig:
    """What the assistant is made of.

    Attributes:
        model: Its layers, none of which stores anything.
        clusters: How many groups its vocabulary is cut into, or 0 if every token is scored.
        best_clusters: How many of those are scored.
    """

    model: GemmaConfig
    target_hidden: int
    clusters: int = 0
    best_clusters: int = 0

    def sources(self, target: TargetConfig) -> list[int]:
        """For each of its layers, the target's last that stores keys of the same kind."""
        sizes = self.model.vocab_size, self.target_hidden
        if not isinstance(target, GemmaConfig) or sizes != (target.vocab_size, target.hidden):
            raise SpecdecError(
                "the drafter is for another target: a Gemma 4 whose vocabulary and width are "
                f"{sizes}, not a {target.family} with {target.vocab_size, target.hidden}"
            )
        stored = {
            (one.window, one.head_dim): layer
            for layer, one in enumerate(target.attentions[: target.storing])
        }
        wanted = [(one.window, one.head_dim) for one in self.model.attentions]
        if missing := [kind for kind in wanted if kind not in stored]:
            raise SpecdecError(
                "the drafter is for another target: it reads keys whose window and width are "
                f"{missing[0]}, and this one has {list(stored)}"
            )
        return [stored[kind] for kind in wanted]


class Ordering(nnx.Variable):
    """The token ids, cluster after cluster. Not a trained parameter."""


class Clusters(nnx.Module):
    """Scores only the tokens of the likeliest clusters, so that few rows of the head are read."""

    def __init__(self, config: AssistantConfig, *, rngs: nnx.Rngs, dtype: DTypeLike):
        self.count, self.best = config.clusters, config.best_clusters
        self.centroids = Linear(config.model.hidden, self.count, rngs=rngs, dtype=dtype)
        self.token_ordering = Ordering(jnp.arange(config.model.vocab_size))

    def __call__(self, x: Float[Array, "... hidden"], head: Embedding) -> Float[Array, "... vocab"]:
        ordering, (_, best) = self.token_ordering[...], jax.lax.top_k(self.centroids(x), self.best)
        ids = ordering.reshape(self.count, -1)[best].reshape(*x.shape[:-1], -1)
        scores = einsum("...h,...th->...t", x, head(ids), jnp.float32)
        unscored = jnp.full((*x.shape[:-1], len(ordering)), -jnp.inf)
        return jnp.put_along_axis(unscored, ids, scores, axis=-1, inplace=False)


class Assistant(Stepwise):
    """It has no cache, and never sees its own drafts' keys. Its state is what it last put out."""

    taps, reads_target = (FINAL,), True

    def __init__(self, config: AssistantConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32):
        self.config, model, wide = config, config.model, config.target_hidden
        built: dict[str, Any] = {"rngs": rngs, "dtype": dtype}
        self.pre_projection = Linear(2 * wide, model.hidden, **built)
        self.layers = nnx.List(Block(model, layer, **built) for layer in range(model.depth))
        self.norm = RMSNorm(model.hidden, model.norm_eps, dtype=dtype)
        self.post_projection = Linear(model.hidden, wide, **built)
        self.lm_head = Embedding(model.vocab_size, model.hidden, **built)
        self.masked_embedding = Clusters(config, **built) if config.clusters else None

    def check(self, target: Target) -> None:
        self.config.sources(target.config)

    def init_carry(self, target: Target, batch: int) -> Carry:
        return jnp.zeros((batch, self.config.target_hidden), target.dtype)

    def extend(self, target: Target, caches: Caches, rows: Committed) -> tuple[Carry, Caches]:
        return rows.at_last(rows.features[0]), caches

    def start(self, target: Target, carry: Carry, batch: int) -> Float[Array, "batch state"]:
        """A state is what stands for the target's, followed by what the head reads."""
        return jnp.pad(carry, ((0, 0), (0, self.config.model.hidden)))

    def advance(
        self, target: Target, state: Array, tokens: Int[Array, "..."], view: View, caches: Caches
    ) -> tuple[Array, Caches]:
        wide = self.config.target_hidden
        embedded = target.embed_tokens(tokens) * wide**0.5
        x = self.pre_projection(jnp.concatenate([embedded, state[..., :wide]], axis=-1))
        # The anchor has no key yet, so a window ends just before it.
        view = dataclasses.replace(view, window_ends=view.positions - 1)  # type: ignore[type-var]
        for layer, source in zip(self.layers, self.config.sources(target.config), strict=True):
            x, _ = layer(x, None, view, caches[source])
        x = self.norm(x)
        return jnp.concatenate([self.post_projection(x), x], axis=-1), caches

    def logits(self, target: Target, state: Array) -> Array:
        x = state[..., self.config.target_hidden :]
        if self.masked_embedding is None:
            return project(x, self.lm_head.weight[...], jnp.float32)
        return self.masked_embedding(x, self.lm_head)

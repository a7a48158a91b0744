"""Training a drafter on an engine's own traffic, between its calls."""

import copy
import itertools
import math
import zlib
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array

from specdec.drafters.base import Drafter
from specdec.drafters.wrapper import Wrapper
from specdec.engine import Engine, Result
from specdec.engine.metrics import acceptance_length
from specdec.errors import whole_number
from specdec.families.target import Target
from specdec.policy.params import SamplingParams
from specdec.train.batches import Example, batches
from specdec.train.losses import Loss, default_loss
from specdec.train.recipe import MOST, Recipe
from specdec.train.step import TrainState, cast, compiled_step

_ONE_IN = 8
"""The share of prompts that are held back."""
_PATIENCE = 3
"""How many times running the copy may lose before it starts again."""


class Update(NamedTuple):
    """What one `Online.update` found.

    Attributes:
        loss: The mean over its steps.
        current: The held-back acceptance length of the drafter that the engine had.
        trained: That of the copy; NaN if its loss or its weights were not finite.

    >>> Update(loss=1.9, current=2.4, trained=float("nan")).swapped
    False
    """

    loss: float
    current: float
    trained: float

    @property
    def swapped(self) -> bool:
        """Whether the engine now has the copy."""
        return self.trained > self.current


class Online:
    """Trains a copy of an engine's drafter on finished requests, and swaps it in if it is better.

    Args:
        recipe: Its batch, length, anchors, drafts, rate, loss and seed apply.
        loss: As in `fit`, and so is `optimizer`. The default keeps its rate constant.
        buffer_tokens: The most that are kept to train on. The oldest requests go first.
        held_back: How many prompts are kept to measure on. They are never trained on.
        params: How those are decoded; by default greedily, for up to 128 tokens.

    >>> from specdec import testing
    >>> target = testing.tiny_target()
    >>> online = Online(Engine(target, testing.tiny_drafter("eagle", target)))
    >>> print(online.update())  # until `add` has given it something to learn and to measure on
    None
    """

    def __init__(
        self,
        engine: Engine,
        recipe: Recipe | None = None,
        *,
        loss: Loss | None = None,
        optimizer: optax.GradientTransformation | None = None,
        buffer_tokens: int = 1 << 20,
        held_back: int = 32,
        params: SamplingParams | None = None,
    ):
        self.engine, self._recipe = engine, recipe or Recipe()
        recipe, drafter = self._recipe, _innermost(engine.drafter)
        self._loss = loss or default_loss(drafter, recipe)
        self._optimizer = optimizer or _steady_optimizer(recipe.learning_rate or 2e-4)
        self._state, self._steps, self._defeats = TrainState.create(drafter, self._optimizer), 0, 0

        self._length = min(recipe.length, engine.options.max_length or engine.config.max_length)
        self._most = whole_number("buffer_tokens", buffer_tokens, self._length)
        self._examples, self.tokens = deque[Example](), 0
        self._prompts = deque[list[int]](maxlen=whole_number("held_back", held_back, most=1024))
        params = params or SamplingParams(max_new_tokens=128)
        plain = replace(params, top_logprobs=0, sampled_logprobs=False, prompt_logprobs=False)
        self._params = replace(plain, seed=params.seed or 0)  # so that both meet the same luck
        self._trial: Engine | None = None

    def add(self, results: Iterable[Result]) -> None:
        """Keeps finished requests. A prompt decides by its hash, so its repeats go the same way."""
        for result in results:
            prompt = result.prompt_token_ids
            example = Example.of(prompt, result.token_ids).cut(self._length)
            if result.error or not example.teaches:
                continue
            if zlib.crc32(np.array(prompt, "<i4")) % _ONE_IN:
                self._examples.append(example)
                self.tokens += len(example.tokens)
            elif prompt not in self._prompts:
                self._prompts.append(prompt)
            while self.tokens > self._most:
                self.tokens -= len(self._examples.popleft().tokens)

    def update(self, steps: int = 100) -> Update | None:
        """Trains the copy against the engine's present target, then compares the two drafters."""
        steps = whole_number("steps", steps, most=MOST["steps"])
        if not (self._examples and self._prompts):
            return None
        target, current = self.engine.target, self.engine.drafter
        loss = self._train(target, steps)
        trained = _around(current, cast(self._state.drafter, target.dtype))
        finite = math.isfinite(loss) and bool(_is_finite(trained))
        accepted = self._measure(target, trained) if finite else math.nan
        update = Update(loss, self._measure(target, current), accepted)

        if update.swapped:
            self.engine.update_weights(drafter=trained)
        self._defeats = 0 if update.trained >= update.current else self._defeats + 1
        if not finite or self._defeats == _PATIENCE:
            self._state, self._defeats = TrainState.create(_innermost(current), self._optimizer), 0
        return update

    def _train(self, target: Target, steps: int) -> float:
        recipe, advance, losses = self._recipe, compiled_step(jax.default_backend()), []
        self._steps += steps
        stream = batches(
            list(self._examples),
            batch_size=recipe.batch_size,
            length=recipe.length,
            anchors=recipe.anchors_a_row,
            seed=(recipe.seed + self._steps) % MOST["seed"],
        )
        for batch in itertools.islice(stream, steps):
            self._state, metrics = advance(
                self._state, target, batch, loss=self._loss, optimizer=self._optimizer
            )
            losses.append(float(metrics.loss))
        return sum(losses) / steps

    def _measure(self, target: Target, drafter: Drafter) -> float:
        """By real decoding, in an engine of its own, so that no user's request meets the copy."""
        if self._trial is None:
            shards = self.engine.options.layout.size("dp")
            self._trial = self.engine.replace(
                draft_tokens=self.engine.draft_tokens,
                batch_size=-(-(self._prompts.maxlen or 1) // shards) * shards,
                max_length=self._length,
                copy_weights=False,
                memory_budget=None,
                cache_pages=None,
                microbatches=1,
                draft_logits=False,
            )
            # Or it would compile again as more prompts are held back.
            self._trial.warm_up(self._prompts.maxlen, grammars=bool(self._params.constraint))
        self._trial.update_weights(target, drafter)
        results = self._trial.generate(list(self._prompts), self._params, progress=False)
        return acceptance_length(one for result in results for one in result.trace)


def _innermost(drafter: Drafter) -> Drafter:
    return _innermost(drafter.inner) if isinstance(drafter, Wrapper) else drafter


def _around(drafter: Drafter, inner: Drafter) -> Drafter:
    """`inner` within the wrappers of `drafter`, such as a tree."""
    if not isinstance(drafter, Wrapper):
        return inner
    wrapper = copy.copy(drafter)
    wrapper.inner = _around(drafter.inner, inner)
    return wrapper


@jax.jit
def _is_finite(drafter: Drafter) -> Array:
    weights = jax.tree.leaves(nnx.state(drafter, nnx.Param))
    return jnp.stack([jnp.isfinite(x).all() for x in weights]).all()


@cache  # the same object, so that a second run traces nothing again
def _steady_optimizer(rate: float) -> optax.GradientTransformation:
    """`fit`'s, but with no end for its rate to fall towards."""
    muon = optax.contrib.muon(rate, consistent_rms=0.2)
    return optax.chain(optax.clip_by_global_norm(1.0), muon)

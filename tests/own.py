"""Targets, drafters and policies as users write them, from public names alone."""

import jax
import jax.numpy as jnp
from flax import nnx

import specdec
from specdec.testing.tiny import randomized

WIDTH, WINDOW = 16, 6


def decaying(state, inputs):
    decay, x = inputs
    state = decay * state + x
    return state, jnp.tanh(state)


class Hybrid(specdec.Target):
    """A layer of each kind of memory: a recurrent state, a window, and every token."""

    def __init__(self, rngs, vocab_size=67):
        sizes = {"vocab_size": vocab_size, "hidden": WIDTH, "depth": 3, "max_length": 256}
        super().__init__(
            specdec.TargetConfig(family="hybrid", **sizes),
            [
                specdec.Recurrent((WIDTH,), decaying),
                specdec.Window(WINDOW, heads=2, width=8),
                {"keys": (2, 8), "values": (2, 8)},
            ],
        )
        self.embed_tokens = nnx.Embed(vocab_size, WIDTH, rngs=rngs)
        self.places = nnx.Embed(256, WIDTH, rngs=rngs)
        self.mix = nnx.List(nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs) for _ in range(3))
        self.out = nnx.Embed(vocab_size, WIDTH, rngs=rngs)

    @property
    def head(self):
        return self.out.embedding[...]

    def forward(self, tokens, view, caches):
        states, written = [self.embed_tokens(tokens) + self.places(view.positions)], []
        for index, (mix, cache) in enumerate(zip(self.mix, caches, strict=True)):
            x = states[-1]
            a, b, c = jnp.split(jnp.sin(3 * mix(x)), 3, axis=-1)
            if index == 0:
                y, cache = view.recur(cache, (0.8 + 0.15 * a, b))
            else:
                q, keys, values = (part.reshape(*x.shape[:2], 2, 8) for part in (a, b, c))
                cache = view.write(cache, {"keys": keys, "values": values})
                y = view.gqa(q, cache, 1.0).reshape(x.shape)
            states.append(x + y)
            written.append(cache)
        return [*states, 2 * states[-1]], written


def hybrid(seed=0, **sizes):
    return randomized(lambda rngs: Hybrid(rngs, **sizes), seed)


class NoRepeats(specdec.Policy):
    """Never outputs a token twice. Its state is the set of those that it has output."""

    def __init__(self, vocab_size):
        self.vocab_size = vocab_size

    def init_state(self, batch):
        return jnp.zeros((batch, self.vocab_size), bool)

    def process(self, trial, logits):
        drafts = jax.nn.one_hot(trial.draft.tokens, self.vocab_size)
        drafted = trial.draft.ancestry()[..., 1:] @ drafts > 0
        return jnp.where(trial.state[:, None] | drafted, -jnp.inf, logits)

    def update(self, trial, tokens, added):
        real = jnp.arange(tokens.shape[1]) < added[:, None]
        return trial.state | (jax.nn.one_hot(tokens, self.vocab_size) * real[..., None]).any(axis=1)

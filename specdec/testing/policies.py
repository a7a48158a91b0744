"""The check of a policy: the joint law of several tokens over several rounds.

A test of the first token misses real biases, such as that of randomness which a rejected draft has
already used.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from scipy import stats

from specdec.drafters.base import Carry, Context, Drafter, Plain
from specdec.drafters.stepwise import Stepwise
from specdec.drafters.tree import Tree
from specdec.drafters.wrapper import Wrapper
from specdec.families.target import Hidden, Target, TargetConfig
from specdec.memory.kind import Caches
from specdec.memory.view import View
from specdec.parallel.layout import Layout
from specdec.policy.base import Policy
from specdec.policy.draft import Draft
from specdec.policy.params import SamplingParams
from specdec.round.start import init
from specdec.round.state import State
from specdec.round.step import decode

_TOKENS, _DRAFTS, _CHANCE = 5, 3, 1e-6
_SETTINGS: dict[str, dict[str, Any]] = {
    "at temperature 1": {"temperature": 1},
    "under top-k": {"temperature": 0.8, "top_k": 2},
    "when greedy": {},
}


class Markov(Target):
    """A target whose logits depend on the last token alone."""

    def __init__(self, table: Float[np.ndarray, "vocab vocab"]):
        size = len(table)
        config = TargetConfig(family="markov", vocab_size=size, hidden=size, depth=0, max_length=64)
        super().__init__(config, ())
        self.table = nnx.Param(jnp.asarray(table, jnp.float32))

    def embed_tokens(self, tokens: Int[Array, "..."]) -> Array:
        return self.table[...][tokens]

    @property
    def head(self) -> Array:
        return jnp.eye(self.config.vocab_size)

    def logits(self, hidden: Array) -> Array:
        return hidden

    def forward(self, tokens: Array, view: View, caches: Caches) -> tuple[list[Hidden], Caches]:
        return [self.embed_tokens(tokens)] * 2, caches


class _Guessing(Stepwise):
    def __init__(self, model: Markov):
        self.model = model

    def advance(
        self, target: Target, state: Array, tokens: Array, view: View, caches: Caches
    ) -> tuple[Array, Caches]:
        return self.model.embed_tokens(tokens), caches

    def logits(self, target: Target, state: Array) -> Array:
        return state


class _Uneven(Wrapper):
    """Now and then has fewer drafts than were asked for. If not `drawn`, it reports no logits."""

    def __init__(self, inner: Drafter, *, drawn: bool):
        super().__init__(inner)
        self.drawn = drawn

    def propose(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        draft, caches = self.inner.propose(target, caches, carry, context)
        count = jnp.array([3, 3, 2, 3, 1, 0])[(context.lengths + context.anchor) % 6]
        draft = draft.replace(valid=jnp.arange(_DRAFTS) < count[:, None])
        return draft if self.drawn else draft.replace(logits=None), caches


def check_policy(policy: Policy, *, vocab_size: int = 3, draws: int = 60_000) -> None:
    """Checks that under a policy, speculation has the distribution of plain decoding.

    It decodes a small Markov chain `draws` times, and compares the joint law of five tokens: with
    drafts that were drawn, with ones that were not, and with a tree if the policy judges those. A
    sound policy fails about once in 50,000 calls, but alike in every run.

    >>> class Credulous(Policy):
    ...     def accept(self, trial, odds):
    ...         return (odds.ratio > 0).sum(axis=1), odds.p
    >>> check_policy(Credulous(), draws=2000)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: the policy is biased at temperature 1, with drawn drafts: ...
    """
    rng = np.random.default_rng(1)
    target, model = (Markov(rng.normal(0, 0.7, (vocab_size, vocab_size))) for _ in range(2))
    drafters: dict[str, Drafter] = {
        "drawn drafts": _Uneven(_Guessing(model), drawn=True),
        "drafts that have no logits": _Uneven(_Guessing(model), drawn=False),
    }
    if policy.judges_trees or not policy.has_own("accept"):
        drafters["a tree"] = Tree(_Guessing(model), width=2, nodes=5)

    def outputs(drafter: Drafter, settings: dict[str, Any]) -> np.ndarray:
        params = SamplingParams(max_new_tokens=_TOKENS + 1, **settings)
        options: dict[str, Any] = {"draft_tokens": _DRAFTS, "layout": Layout(page_size=4)}
        state = init(target, Plain(), [[0]], params, policy=policy, **options)
        state = state.replace(draft_tokens=0 if isinstance(drafter, Plain) else _DRAFTS)
        keys = rng.integers(2**32, size=(draws, 2), dtype=np.uint32)
        return np.asarray(_decoded(target, drafter, state, keys))

    for when, settings in _SETTINGS.items():
        expected = outputs(Plain(), settings)
        for how, drafter in drafters.items():
            found = outputs(drafter, settings)
            chances = [_chance(found[:, :n], expected[:, :n]) for n in range(1, _TOKENS + 1)]
            wrong = [n for n, chance in enumerate(chances, 1) if chance < _CHANCE / 2]
            assert not wrong, (
                f"the policy is biased {when}, with {how}: the law of the output differs from "
                f"plain decoding's from token {wrong[0]} on (p = {min(chances):.1g})"
            )


@jax.jit
def _decoded(target: Target, drafter: Drafter, state: State, keys: Array) -> Array:
    """The tokens after the first, of one request repeated under each key."""
    requests = jax.tree.map(lambda x: jnp.repeat(x, len(keys), axis=0), state.requests)
    requests = requests.replace(settings=requests.settings.replace(key=keys))
    state, _ = decode(target, drafter, state.replace(requests=requests), _TOKENS)
    return state.requests.tokens[:, 2 : 2 + _TOKENS]


def _chance(found: np.ndarray, expected: np.ndarray) -> float:
    """Of two samples of texts differing so much, if they have one law."""
    texts = np.concatenate([found, expected]).astype(np.int64)
    numbers = texts @ (texts.max() + 1) ** np.arange(texts.shape[1])
    kinds, each = np.unique(numbers, return_inverse=True)
    counts = np.array([np.bincount(half, minlength=len(kinds)) for half in np.split(each, 2)])
    # Rare texts count together, as the test needs.
    rare = counts.sum(axis=0) < 20
    counts = np.column_stack([counts[:, ~rare], counts[:, rare].sum(axis=1)])
    return float(stats.chi2_contingency(counts[:, counts.any(axis=0)]).pvalue)

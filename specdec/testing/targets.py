"""The check of a target: that all it knows of other tokens comes through its view."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from specdec.drafters.base import Carry, Context, Drafter
from specdec.engine import Engine, Result
from specdec.families.target import Target
from specdec.memory.dense import DenseView
from specdec.memory.kind import Caches
from specdec.memory.recurrent import Stateful
from specdec.parallel.layout import Layout, make_mesh
from specdec.policy.draft import Draft

_PROMPT, _ROWS = 19, 32
_OUTSIDE = "the target keeps state outside its declared memory"


def check_target(target: Target, *, positional: bool = True, atol: float = 1e-3) -> None:
    """Checks that a target keeps the protocol. Give it float32 weights.

    With no cache: its shapes; that it changes nothing in itself; that no row depends on a later
    one, or on any other except through the view; and that it takes positions from the view. Then,
    against that: chunked prefill, a tree, a prefix hit, and a hand-off to an engine that drafts
    chains, on two ranks if JAX has two devices.

    Args:
        positional: False for a model that by design knows no positions, and keeps no state.

    >>> from specdec.testing import tiny_target
    >>> blind = tiny_target("gpt2", layers=1)
    >>> blind.wpe.weight[...] *= 0
    >>> check_target(blind)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: the target ignores positions: ...
    """
    config = target.config
    assert config.max_length >= _ROWS, f"the check needs a max_length of {_ROWS} or more"
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(2, _ROWS), dtype=np.int32)
    with jax.default_matmul_precision("highest"):
        _check_shapes(target, tokens)
        _check_rows(target, tokens, atol, positional)
        _check_engines(target, tokens[0, :_PROMPT].tolist(), atol)


def _dense(positions: Any = None, mask: Any = None) -> DenseView:
    view = DenseView.over(_ROWS)
    positions = view.positions if positions is None else jnp.asarray(positions, jnp.int32)[None]
    mask = view.mask if mask is None else jnp.asarray(mask)[None]
    return DenseView(positions, positions, mask, Layout(implementation="xla"))


def _forward(target: Target, tokens: Array, view: DenseView) -> tuple[Array, list[Array], Caches]:
    taps = range(target.config.depth + 1)
    out, caches = target(tokens, view, target.empty_caches(), taps)
    return jax.nn.log_softmax(target.logits(out.hidden)), [*out.features, out.hidden], caches


@jax.jit
def _logprobs(target: Target, tokens: Array, view: DenseView) -> Array:
    return _forward(target, tokens, view)[0]


def _check_shapes(target: Target, tokens: Any) -> None:
    def traced(target: Target, tokens: Array) -> Any:
        before: Any = jax.tree.flatten(target)
        results = _forward(target, tokens, _dense())
        after = jax.tree.flatten(target)
        same = before[1] == after[1] and list(map(id, before[0])) == list(map(id, after[0]))
        assert same, f"{_OUTSIDE}: forward changes the module's own attributes"
        return results

    config = target.config
    logprobs, states, caches = jax.eval_shape(traced, target, tokens)
    chex.assert_shape(target.head, (config.vocab_size, config.hidden))
    chex.assert_shape([*states, target.embed_tokens(tokens)], (*tokens.shape, config.hidden))
    chex.assert_shape(logprobs, (*tokens.shape, config.vocab_size))
    for index, (memory, cache) in enumerate(zip(target.memories, caches, strict=True)):
        declared = {n: page.shape[-1:] for n, page in memory.pages(Layout(), jnp.float32).items()}
        written = getattr(cache, "stored", {})
        assert declared.keys() == written.keys(), (
            f"{_OUTSIDE}: layer {index} declares {sorted(declared)}, "
            f"but forward returns a cache that holds {sorted(written)}"
        )
        for name, size in getattr(memory, "entries", ()):
            assert written[name].shape[2:] == size, (
                f"layer {index} declares {name} as {tuple(size)}, "
                f"but writes {written[name].shape[2:]}"
            )


def _check_rows(target: Target, tokens: Any, atol: float, positional: bool) -> None:
    def run(tokens: Any, *view: Any) -> np.ndarray:
        return np.asarray(_logprobs(target, tokens, _dense(*view)))

    def same(a: np.ndarray, b: np.ndarray) -> bool:
        return np.allclose(a, b, rtol=0, atol=atol)

    other, rows, whole = (tokens + 1) % target.config.vocab_size, np.arange(_ROWS), run(tokens)
    assert not np.isnan(whole).any(), "the target's logits hold NaN"
    again = jax.jit(lambda *given: _forward(*given)[0])(target, tokens, _dense())
    assert same(whole, again), f"{_OUTSIDE}: a second pass over the same tokens gives other logits"
    for cut in 1, _ROWS // 2, _ROWS - 1:
        assert same(whole[:, :cut], run(np.where(rows < cut, tokens, other))[:, :cut]), (
            f"the target looks ahead: its logits before row {cut} change with the tokens from there"
        )

    # Each row is now a text of its own, one token long.
    apart, watched = (0 * rows, np.eye(_ROWS, dtype=bool)), (rows % 3 == 2) & [[True], [False]]
    assert same(*(run(np.where(watched, tokens, x), *apart)[watched] for x in (tokens, other))), (
        f"{_OUTSIDE}: a row depends on other rows, which the view hides from it"
    )
    alike = run(0 * tokens, *apart)
    assert same(alike, alike[:1, :1]), (
        "the target ignores positions: it goes by a row's index, not by view.positions"
    )
    if positional and not any(isinstance(memory, Stateful) for memory in target.memories):
        assert not same(whole, run(tokens, np.where(rows < 4, rows, rows[::-1] + 4) % _ROWS)), (
            "the target ignores positions: its logits do not change with view.positions"
        )


class _Knowing(Drafter):
    """Drafts a known text, of which rounds keep none, some and all. A tree has a decoy first."""

    def __init__(self, text: Sequence[int], *, tree: bool):
        self.text, self.tree = nnx.data(jnp.asarray(text)), tree

    def propose(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        lengths, ahead = context.lengths[:, None], jnp.arange(3)
        right = self.text.at[lengths + 1 + ahead].get(mode="clip")
        tokens, parents = right + (ahead >= jnp.array([3, 3, 3, 0, 1, 2])[lengths % 6]), None
        if self.tree:
            tokens = jnp.concatenate([right + 2, tokens], axis=1)
            parents = jnp.broadcast_to(jnp.array([-1, 0, 1, -1, 3, 4]), tokens.shape)
        valid = jnp.ones(tokens.shape, bool)
        return Draft(tokens % target.config.vocab_size, valid, parents=parents), caches


def _check_engines(target: Target, prompt: list[int], atol: float) -> None:
    def logprobs(text: list[int]) -> np.ndarray:
        tokens = np.tile(np.pad(np.int32(text), (0, _ROWS - len(text))), (2, 1))
        return np.asarray(_logprobs(target, tokens, _dense()))[0]

    def assert_greedy(result: Result, how: str) -> None:
        assert not result.error, f"{how}: {result.error}"
        expected = logprobs(prompt + result.token_ids)[len(prompt) - 1 : -1]
        own = expected[np.arange(len(expected)), result.token_ids]
        errors = np.maximum(abs(result.logprobs - own), expected.max(axis=1) - own)
        assert errors.max() <= atol, (
            f"{how}: output token {(errors > atol).argmax()} is off by {errors.max():.3g} "
            "from a pass with no cache"
        )

    text = list(prompt)
    while len(text) < _ROWS:
        text.append(int(logprobs(text)[len(text) - 1].argmax()))
    options: dict[str, Any] = {"page_size": 4, "max_length": _ROWS, "prefill_tokens": 8}
    options |= {"draft_tokens": 3, "batch_size": 1, "greedy_only": True, "copy_weights": False}
    trees = Engine(target, _Knowing(text, tree=True), **options)
    mesh = make_mesh(cp=2) if jax.device_count() > 1 else None
    chains = trees.replace(drafter=_Knowing(text, tree=False), mesh=mesh)
    for engine, how in (
        (trees, "with a tree"),
        (trees, "after a prefix hit"),
        (chains, "with a chain"),
    ):
        assert_greedy(engine.submit(prompt, ignore_eos=True).result(), how)
    assert_greedy(
        chains.submit(trees.prefill(prompt, ignore_eos=True)).result(), "after a hand-off"
    )

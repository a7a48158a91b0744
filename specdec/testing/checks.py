"""Assertions for a drafter. Verification hides a drafter's faults, so they look at its drafts."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import numpy as np

from specdec.drafters.base import Drafter
from specdec.engine import Engine, Result
from specdec.engine.intake import Prompt
from specdec.families.target import Target
from specdec.parallel.layout import make_mesh
from specdec.policy.params import SamplingParams
from specdec.round.start import resolve_draft_tokens
from specdec.testing.reference import reference_draft, reference_logits

_DRAWS = 400


def assert_lossless(engine: Engine, prompts: Sequence[Prompt], max_new_tokens: int = 32) -> None:
    """Asserts that greedy output is the same with and without the engine's drafter.

    A failure names the first divergence and the target's margin between the two tokens there. In
    bfloat16 a margin near rounding error is a tie, not a fault.

    >>> from specdec import NGram, testing
    >>> engine = Engine(testing.tiny_target(), NGram(), batch_size=1, greedy_only=True)
    >>> assert_lossless(engine, [[1, 2, 3]], max_new_tokens=8)
    """
    expected = engine.replace(drafter=None).generate(prompts, max_new_tokens=max_new_tokens)
    found = engine.generate(prompts, max_new_tokens=max_new_tokens)
    for index, (plain, result) in enumerate(zip(expected, found, strict=True)):
        assert not (error := plain.error or result.error), f"prompt {index} failed: {error}"
        for position, (a, b) in enumerate(zip(plain.token_ids, result.token_ids, strict=False)):
            if a != b:
                before = plain.prompt_token_ids + plain.token_ids[:position]
                logits = reference_logits(engine.target, before)[-1]
                raise AssertionError(
                    f"prompt {index} diverges at output token {position}: plain decoding gave {a}, "
                    f"speculation {b}, and the margin between them is {logits[a] - logits[b]:.3g}"
                )
        assert plain.token_ids == result.token_ids, f"prompt {index}: the outputs differ in length"


def assert_drafts_match_reference(
    target: Target, drafter: Drafter, results: Sequence[Result], draft_tokens: int, atol: float
) -> None:
    """Asserts that every greedy round drafted what a pass over its whole history drafts."""
    for index, result in enumerate(results):
        for one in result.trace:
            history = result.prompt_token_ids + result.token_ids[: one.emitted]
            draft = jax.device_get(reference_draft(target, drafter, history, draft_tokens))
            where = f"prompt {index}, after {one.emitted} tokens: cached against cache-free"
            if draft.logits is None:
                assert one.drafted == draft.tokens[draft.valid].tolist(), where
            else:
                _assert_close(one.draft_logits, draft.logits[0], atol, where)


def assert_same_rounds(found: Sequence[Result], expected: Sequence[Result], atol: float) -> None:
    """Asserts equal outputs, drafts and acceptance, and draft logits if the engines kept them."""
    for index, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert a.token_ids == b.token_ids, f"prompt {index}: {a.token_ids} != {b.token_ids}"
        assert a.trace == b.trace, f"prompt {index}: the rounds differ: {a.trace} != {b.trace}"
        for x, y in zip(a.trace, b.trace, strict=True):
            if y.draft_logits is not None:
                where = f"prompt {index}, after {y.emitted} tokens"
                _assert_close(x.draft_logits, y.draft_logits, atol, where)


def _assert_close(found: Any, expected: Any, atol: float, where: str) -> None:
    np.testing.assert_allclose(found, expected, atol=atol, equal_nan=False, err_msg=where)


def _assert_drawn_as_reported(target: Target, drafter: Drafter, draft_tokens: int) -> None:
    """Drafts that follow their logits are, on average, as surprising as those logits' entropy."""
    excess = variance = 0.0
    for seed in range(_DRAWS):
        params = SamplingParams(temperature=0.5, seed=seed)
        draft = jax.device_get(reference_draft(target, drafter, [0, 1, 0], draft_tokens, params))
        logits, tokens = draft.logits[draft.valid].astype(float), draft.tokens[draft.valid]
        ids = np.arange(logits.shape[-1]) if draft.vocab is None else draft.vocab
        surprise = np.minimum(np.logaddexp.reduce(logits, axis=-1, keepdims=True) - logits, 1e3)
        entropy = (np.exp(-surprise) * surprise).sum(axis=-1, keepdims=True)
        excess += (surprise - entropy)[ids == tokens[:, None]].sum()
        variance += (np.exp(-surprise) * (surprise - entropy) ** 2).sum()
    assert abs(excess) <= 5 * variance**0.5 + 1e-3, (
        "sampled drafts do not follow Draft.logits, which biases the output: "
        "give the logits that Context.choose returned, or None"
    )


def check_drafter(
    target: Target, drafter: Drafter, *, draft_tokens: int | None = None, atol: float = 1e-4
) -> None:
    """Checks that a chain drafter keeps the protocol. Give it float32 models.

    In order: the shapes of its carry and drafts under jit; sampled drafts against their logits;
    lossless output; drafts from the paged cache against cache-free ones; a prefix hit against none;
    and, if JAX has two devices, context parallelism against one device.

    >>> from specdec import NGram, testing
    >>> class Forgetful(NGram):
    ...     def init_carry(self, target, batch):
    ...         return np.zeros(8)  # it lacks the batch axis
    >>> check_drafter(testing.tiny_target(), Forgetful())  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    AssertionError: ...
    """
    count, vocab = resolve_draft_tokens(drafter, draft_tokens), target.config.vocab_size
    chex.assert_tree_shape_prefix(drafter.init_carry(target, 3), (3,))
    draft = reference_draft(target, drafter, [0, 1, 0], count)
    chex.assert_shape([draft.tokens, draft.valid], (1, count))
    if draft.logits is not None:
        columns = vocab if draft.vocab is None else len(draft.vocab)
        chex.assert_shape(draft.logits, (1, count, columns))
        _assert_drawn_as_reported(target, drafter, count)

    # The last two share two pages and differ right after them, where a wrong `lookahead` shows.
    text = np.random.default_rng(0).integers(vocab, size=19).tolist()
    prompts = [text[-1:], text, [*text[:16], (text[16] + 1) % vocab]]
    options: dict[str, Any] = {"page_size": 8, "max_length": 64, "prefill_tokens": 8}
    options |= {"draft_tokens": draft_tokens, "batch_size": 4, "draft_logits": True}
    engine = Engine(target, drafter, prefix_cache=False, greedy_only=True, **options)
    assert_lossless(engine, prompts, max_new_tokens=12)
    expected = engine.generate(prompts, max_new_tokens=12)
    assert_drafts_match_reference(target, drafter, expected, count, atol)

    others = [engine.replace(prefix_cache=True)]
    if jax.device_count() > 1:
        others.append(engine.replace(mesh=make_mesh(cp=2)))
    for other in others:
        assert_same_rounds(other.generate(prompts, max_new_tokens=12), expected, atol)

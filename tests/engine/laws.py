"""The joint law of an engine's output, on a target so small that every text can be counted."""

import itertools

import numpy as np
from scipy import stats

from specdec import Engine
from specdec.testing.policies import Markov, _Guessing
from tests.helpers import accepted_counts

TOKENS = 5


def markov_engine(vocab, tokenizer=None, **options):
    """With its target's logits after each token."""
    table, guesses = np.random.default_rng(0).normal(0, 0.7, (2, vocab, vocab))
    # Each call takes a whole batch to its end, so that one shape of chunk is compiled.
    options |= {"batch_size": 250, "prefill_tokens": 64 * 250, "rounds_per_call": TOKENS}
    options |= {"overlap": False, "page_size": 8, "max_length": 8}
    return Engine(Markov(table), _Guessing(Markov(guesses)), tokenizer, **options), table


def assert_joint_law(engine, params, logprobs_after, alphabet=3):
    """`logprobs_after(output)` is the law of the next token, after the prompt [0] and `output`."""
    results = engine.generate([[0]], params, n=2000, progress=False)
    assert accepted_counts(results) >= {0, 1, 2}
    texts = np.array(list(itertools.product(range(alphabet), repeat=TOKENS)))
    chances = [sum(logprobs_after(text[:i])[x] for i, x in enumerate(text)) for text in texts]
    expected = len(results) * np.exp(chances)
    codes = np.ravel_multi_index(np.transpose([r.token_ids for r in results]), (alphabet,) * TOKENS)
    found = np.bincount(codes, minlength=len(texts))
    assert (expected == 0).any()
    assert not found[expected == 0].any()
    bins = np.where(expected < 10, expected.argmax(), np.arange(len(texts)))  # rare ones are pooled
    found, expected = np.bincount(bins, found), np.bincount(bins, expected)
    assert stats.chisquare(found[expected > 0], expected[expected > 0]).pvalue > 1e-3

import numpy as np
import pytest
from scipy import stats

from specdec.bench.acceptance import ratio_interval


def test_with_equal_rounds_it_is_students_interval_of_a_mean():
    lengths = np.array([2.0, 3.5, 1.25, 2.75])
    expected = stats.ttest_1samp(lengths, 0).confidence_interval()
    assert ratio_interval(8 * lengths, np.full(4, 8)) == pytest.approx(expected)
    assert ratio_interval(np.array([5, 0]), np.array([2, 0])) is None


def test_it_covers_the_true_length_19_times_in_20_where_prompts_differ():
    rng = np.random.default_rng(0)

    def draw(count):
        chance = rng.uniform(0.1, 0.9, count)
        rounds = rng.poisson(40 * (1.1 - chance)) + 1  # easy prompts take fewer rounds
        return rounds + rng.binomial(4 * rounds, chance), rounds

    tokens, rounds = draw(1_000_000)
    intervals = [ratio_interval(*draw(60)) for _ in range(2000)]
    covered = np.mean([low < tokens.sum() / rounds.sum() < high for low, high in intervals])
    assert 0.93 < covered < 0.97

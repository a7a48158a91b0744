"""The choice of a draft length, on simulated costs and acceptance."""

import numpy as np
import pytest

from specdec import NGram, Plain, testing
from specdec.engine.tuner import Tuner, draft_lengths

ROUNDS = 8
COSTS = {
    "rows are nearly free": lambda n: 1 + 0.1 * (n > 0) + 0.07 * n,
    "rows cost a third": lambda n: 1 + 0.3 * n,
    "rows cost all": lambda n: 1 + 1.0 * n,
    "a block costs the same however short": lambda n: 1 + 1.1 * (n > 0) + 0.02 * n,
}


def simulate(tuner, cost, chance, calls, rows=1):
    """The lengths that it chose, and the tokens a second that they are worth."""
    rng, chosen = np.random.default_rng(0), []
    for _ in range(calls):
        length, timed = tuner.plan(rows, [None] * rows)
        kept = np.cumprod(rng.random((rows, ROUNDS, length)) < chance, axis=-1).sum(axis=-1)
        if timed:  # noise only ever slows a call, and compiling slows the first
            first = 1 if length in chosen else 500
            load = 1 + min(len(chosen), 60) / 20  # as the batch fills and its contexts grow
            seconds = first * load * cost(length) * (1 + rng.exponential(0.02))
            tuner.note_time(rows, seconds, ROUNDS)
        tuner.note_output(length, 1 + kept, queued=False)
        chosen.append(length)
    return chosen, rate(chosen, cost, chance)


def rate(lengths, cost, chance):
    return sum(chance**j for n in lengths for j in range(n + 1)) / sum(map(cost, lengths))


@pytest.mark.slow
@pytest.mark.parametrize(("chance", "rows"), [(0.0, 1), (0.5, 64), (0.65, 1), (0.9, 8)])
@pytest.mark.parametrize("cost", COSTS.values(), ids=COSTS)
def test_it_comes_close_to_the_best_fixed_length(cost, chance, rows):
    _, found = simulate(Tuner(NGram(), "auto"), cost, chance, calls=1500, rows=rows)
    assert found > (0.97 if chance else 0.95) * max(rate([n], cost, chance) for n in range(8))


def test_quick_calls_are_tried_less_often_since_timing_them_loses_more():
    def trials(unit):
        tuner = Tuner(NGram(), "auto")
        chosen, _ = simulate(tuner, lambda n: unit * (1 + n / 20), 0.0, calls=1000)
        return np.count_nonzero(chosen[100:])

    assert 0 < 5 * trials(2e-4) < trials(1)


def test_it_follows_a_drafter_that_becomes_useless_and_recovers():
    tuner, cost = Tuner(NGram(), "auto"), COSTS["rows cost a third"]
    phases = [simulate(tuner, cost, chance, calls=400)[0] for chance in (0.9, 0.0, 0.9)]
    usual = [np.bincount(chosen[-100:]).argmax() for chosen in phases]
    assert min(usual[0], usual[2]) >= 5
    assert usual[1] == 0


def test_a_length_that_cannot_win_is_never_compiled():
    chosen, _ = simulate(Tuner(NGram(), "auto"), COSTS["rows cost all"], 0.3, calls=300)
    assert 7 not in chosen


def test_a_call_is_as_long_as_any_of_its_requests_asks():
    tuner = Tuner(NGram(), "auto")
    simulate(tuner, COSTS["rows cost all"], 0.0, calls=40)
    assert tuner.plan(1, [None]).length == 0
    assert [tuner.plan(1, asked).length for asked in ([2], [0, 4], [1, None])] == [2, 5, 1]


def test_the_lengths_end_at_the_drafters_limit():
    dflash = testing.tiny_drafter("dflash", testing.tiny_target(), block_size=10)
    assert draft_lengths(dflash, "auto") == (0, 1, 2, 3, 5, 7, 9)
    assert draft_lengths(dflash, 4) == (4,)
    assert draft_lengths(Plain(), "auto") == (0,)

"""The length functions against dealing out the positions one by one."""

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specdec import SpecdecError, local_seq_lens, local_slot, owner
from specdec.parallel.lengths import global_position
from specdec.parallel.prefill import row_order

SIZE = 100


def dealt(length, ranks, interleave):
    hands = [[] for _ in range(ranks)]
    for turn, start in enumerate(range(0, length, interleave)):
        hands[turn % ranks] += range(start, min(start + interleave, length))
    return hands


class TestLengths(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_against_brute_force(self):
        lengths_of = self.variant(local_seq_lens, static_argnums=(1, 3))
        owner_of, slot_of = (self.variant(f, static_argnums=(1, 2)) for f in (owner, local_slot))

        @settings(max_examples=20, deadline=None, derandomize=True, database=None)
        @given(st.integers(1, 8), st.sampled_from([1, 2, 3, 4, 16, 64]))
        def check(ranks, interleave):
            everything = jnp.arange(SIZE)
            owners, slots = (
                np.asarray(f(everything, ranks, interleave)) for f in (owner_of, slot_of)
            )
            for rank, hand in enumerate(dealt(SIZE, ranks, interleave)):
                expected = [len(dealt(n, ranks, interleave)[rank]) for n in range(SIZE)]
                assert (
                    lengths_of(everything, ranks, jnp.int32(rank), interleave).tolist() == expected
                )
                assert np.flatnonzero(owners == rank).tolist() == hand
                assert slots[hand].tolist() == list(range(len(hand)))
                back = global_position(everything, ranks, rank, interleave)
                assert back.tolist()[: len(hand)] == hand

        check()


def test_lengths_may_be_a_list_and_reach_a_billion():
    assert local_seq_lens([0, 10, 2**30 + 3], 4, 1, 2).tolist() == [0, 2, 2**28 + 1]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint32", "uint64"])
def test_lengths_and_ranks_may_be_of_any_integer_type(dtype):
    length, ranks = np.array(10, dtype), np.arange(4, dtype=dtype)
    assert local_seq_lens(length, 4, ranks, 2).tolist() == [4, 2, 2, 2]


@pytest.mark.parametrize("arguments", [(0, 0, 1), (2, np.int64(2), 1), (2, -1, 1), (2, 0, 0)])
def test_an_impossible_layout_is_refused(arguments):
    with pytest.raises(SpecdecError):
        local_seq_lens(5, *arguments)


def test_prefill_rows_are_dealt_in_zigzag_or_in_turn():
    zigzag = [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]
    assert row_order(12, 3, "zigzag").reshape(3, -1).tolist() == zigzag
    assert row_order(6, 3, "round_robin").reshape(3, -1).tolist() == [[0, 3], [1, 4], [2, 5]]

"""How the GPU kernels divide their work."""

import jax
import numpy as np
import pytest

from pallas_kernels.gpu import splits
from pallas_kernels.mla.plan import make_plan
from tests.kernels.backends import pretend_device

plan_for = jax.jit(make_plan, static_argnums=(1, 2))


def segments(lengths, shares):
    """Each share's (item, pages) pairs, read from the plan as the kernel reads them."""
    plan = jax.tree.map(np.asarray, plan_for(np.array(lengths, np.int32), 64, shares))
    pages, quota = np.maximum(-(-plan.key_ends // 64), 1), plan.quota[0]
    return [
        [
            (item, range(pages[item])[max(offset, 0) : max(offset + quota, 0)])
            for item in range(plan.first_items[share], plan.stop_items[share])
            for offset in [share * quota - plan.begins[item]]
        ]
        for share in range(shares)
    ]


@pytest.mark.parametrize(("items", "shares"), [(1, 66), (5, 1), (7, 33), (64, 132), (300, 22)])
def test_every_page_is_read_once_and_shares_are_even(items, shares):
    rng = np.random.default_rng(0)
    for _ in range(30):
        lengths = rng.lognormal(rng.uniform(2, 9), rng.uniform(0, 1.5), items).astype(int)
        lengths *= rng.random(items) < 0.9
        work = segments(lengths, shares)
        read = [(item, page) for share in work for item, pages in share for page in pages]
        counts = np.maximum(-(-lengths // 64), 1)
        assert read == [(item, page) for item in range(items) for page in range(counts[item])]
        assert all(len(pages) for share in work for _, pages in share)
        busiest = max(sum(len(pages) for _, pages in share) for share in work)
        assert busiest <= (counts.sum() + 2 * items) / shares + 4


def test_items_are_not_cut_to_save_a_few_pages():
    work = segments([8192] * 32, 33)
    assert work == [[(item, range(128))] for item in range(32)] + [[]]


@pytest.mark.parametrize(("batch", "slots"), [(1, 264), (5, 2), (16, 33), (300, 99)])
def test_every_split_has_one_block_and_every_part_its_own_slot(batch, slots):
    rng, plan_splits = np.random.default_rng(0), jax.jit(splits.make_plan, static_argnums=(1, 2))
    for _ in range(30):
        pages = rng.lognormal(rng.uniform(0, 5), rng.uniform(0, 2), batch).astype(np.int32)
        plan = plan_splits(pages, 1, slots)
        blocks, firsts = (np.asarray(x).T.tolist() for x in (plan.splits, plan.firsts))
        counts = np.array([count for _, _, count, _ in blocks[:batch]])
        busy = [splits.Split(*block) for block in blocks[: counts.sum()]]
        assert all(request == -1 for request, *_ in blocks[len(busy) :])
        wanted = [(b, index, count) for b, count in enumerate(counts) for index in range(count)]
        assert sorted(split[:3] for split in busy) == wanted
        parts = sorted(split for split in busy if split.total > 1)
        assert [part.slot for part in parts] == list(range(slots))[: len(parts)]
        assert [first for first in firsts if first[2]] == [[*x] for x in parts if x.nth == 0]
        assert (pages / counts).max() <= 2 * max(pages.sum() / slots, 2)


@pytest.mark.parametrize(
    ("batch", "lanes", "max_pages", "even_splits"),
    [(1, 3, 128, 16), (1, 8, 2048, 32), (16, 8, 32, 2), (1, 1, 1024, 128), (64, 8, 1024, None)],
)
def test_only_work_that_could_be_uneven_is_planned(batch, lanes, max_pages, even_splits):
    def divide(limits):
        return splits.divide_keys(None, limits, max_pages=max_pages, lanes=lanes, blocks=264)

    with pretend_device():
        division = jax.eval_shape(divide, np.zeros((batch, 1), np.int32))
    assert getattr(division, "count", None) == even_splits


def test_a_plan_counts_only_the_pages_in_a_window():
    limits = np.array([[65_536], [65_536]], np.int32)
    starts = np.array([[65_536 - 128], [0]], np.int32)
    plan = splits.divide_keys(starts, limits, max_pages=1024, lanes=8, blocks=264)
    assert plan.splits[2, :2].tolist() == [1, 32]

"""The MLA kernel's division of work."""

import jax
import numpy as np
import pytest

from pallas_kernels.mla.plan import make_plan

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

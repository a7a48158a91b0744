"""The XLA reference is the production path off Hopper, so its cost is part of its contract."""

import functools

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import online_softmax, paged_gqa, paged_mla

attend_gqa = functools.partial(paged_gqa, scale=1.0, implementation="xla")
attend_mla = functools.partial(paged_mla, scale=1.0, value_width=32, implementation="xla")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("attend", "pools"), [(attend_mla, 1), (attend_gqa, 2)], ids=["mla", "gqa"]
)
def test_memory_follows_neither_the_pool_nor_the_table(attend, pools, dtype):
    """The pool here is past 4 GiB, and the table has room for a million keys."""
    shaped = jax.ShapeDtypeStruct
    pool = shaped((2**20, 64, 64), dtype)
    paging = shaped((2, 2**14), jnp.int32), shaped((2, 4), jnp.int32)
    compiled = (
        jax.jit(attend).lower(shaped((2, 4, 8, 64), dtype), *[pool] * pools, *paging).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 2**21


@pytest.mark.parametrize(
    ("start", "limit", "blocks"), [(0, 0, 0), (0, 100, 1), (0, 300, 3), (9000, 9100, 1)]
)
def test_only_the_blocks_in_use_are_read(start, limit, blocks):
    reads = []

    def read(pages):
        jax.debug.callback(reads.append, pages)
        return (jnp.ones((1, 128, 1, 4)),) * 2

    bounds = jnp.array([[start]]), jnp.array([[limit]])
    table = jnp.arange(1000)[None]
    online_softmax.attend_pages(
        jnp.ones((1, 1, 1, 1, 4)), read, table, *bounds, page_size=16, scale=1.0
    )
    jax.effects_barrier()
    assert len(reads) == blocks

"""Calls of the kernels at real shapes: a kernel's name, a function, and abstract arguments."""

from functools import partial

import jax
import jax.numpy as jnp

import pallas_kernels

PAGES = 10_007  # A prime, so that no other array has a pool's size.
TOP_K = 2048


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


integers = partial(array, dtype=jnp.int32)
paged_mla = partial(pallas_kernels.paged_mla, scale=0.1, value_width=512)


def mla(heads, batch, queries, *, length=163_840, page=64, dtype=jnp.bfloat16, cache=None):
    q = array(batch, queries, heads, 640, dtype=dtype)
    pool = array(PAGES, page, 640, dtype=cache or dtype)
    return (
        "paged_mla",
        paged_mla,
        q,
        pool,
        integers(batch, length // page),
        integers(batch, queries),
    )


def sparse(heads, batch, queries, **options):
    function = partial(pallas_kernels.sparse_mla, scale=0.1, value_width=512)
    arguments = mla(heads, batch, queries, **options)[2:5]
    return "sparse_mla", function, *arguments, integers(batch, queries, TOP_K)


def expanded(heads, queries, **options):
    def function(q, pool, *paging):
        up = jnp.ones((heads, 256, 512), q.dtype)
        arguments = q[..., :192], up, pool, *paging
        return pallas_kernels.expanded_mla(*arguments, scale=0.1, value_width=128)

    return "expanded_mla", function, *mla(heads, 1, queries, **options)[2:]


def scores(heads, batch, queries, *, length=163_840, cache=jnp.bfloat16):
    def function(q, pool, *paging):
        return pallas_kernels.paged_index_scores(q, q[..., 0], pool, *paging)

    q, pool = array(batch, queries, heads, 128), array(PAGES, 64, 128, dtype=cache)
    paging = integers(batch, length // 64), integers(batch, queries)
    return "paged_index_scores", function, q, pool, *paging


def gqa(heads, kv_heads, width, batch, queries, *, dtype=jnp.bfloat16):
    def function(q, keys, values, table, limits):
        starts = limits - 4096
        return pallas_kernels.paged_gqa(
            q, keys, values, table, limits, scale=0.1, key_starts=starts
        )

    q = array(batch, queries, heads, width, dtype=dtype)
    pool = array(PAGES // 10, 64, kv_heads * width, dtype=dtype)
    return "paged_gqa", function, q, pool, pool, integers(batch, 512), integers(batch, queries)


def experts(rows, outputs, inputs, dtype=jnp.bfloat16):
    arguments = array(rows, inputs, dtype=dtype), array(64, outputs, inputs, dtype=dtype)
    return "grouped_matmul", pallas_kernels.grouped_matmul, *arguments, integers(64)


# DeepSeek-V3.2 adds the indexer to DeepSeek-V3's attention.
MODELS = {
    "deepseek_v3-mla": mla(128, 64, 4),
    "deepseek_v3-index_scores": scores(64, 64, 4),
    "deepseek_v3-sparse_mla": sparse(128, 64, 4),
    "deepseek_v3-experts": experts(2048, 2048, 7168),
    "glm_5.2-mla": mla(64, 1, 6, length=2**20),
    "glm_5.2-index_scores": scores(32, 1, 6, length=2**20),
    "glm_5.2-sparse_mla": sparse(64, 1, 6, length=2**20),
    "glm_5.2-experts": experts(48, 6144, 2048),
    "qwen3_8b-gqa": gqa(32, 8, 128, 8, 6),
    "llama_1b-gqa": gqa(32, 8, 64, 1, 1),
}

# Prefill, and the corners of what the kernels say that they support.
CORNERS = {
    "prefill-mla": mla(128, 32, 64),
    "prefill-expanded_mla": expanded(128, 4096),
    "prefill-index_scores": scores(64, 32, 64),
    "prefill-sparse_mla": sparse(128, 32, 64),
    "prefill-gqa": gqa(32, 8, 128, 32, 64),
    "decode-small_pages": mla(20, 3, 1, page=16),
    "short_table": scores(8, 3, 11, length=320),
    "float32-mla": mla(16, 2, 17, page=256, dtype=jnp.float32),
    "float32-sparse_mla": sparse(20, 1, 1, dtype=jnp.float32),
    "float32-experts": experts(6, 1408, 8192, dtype=jnp.float32),
    "fp8-mla": mla(16, 2, 4, page=32, cache=jnp.float8_e4m3fn),
    "fp8-sparse_mla": sparse(64, 1, 6, cache=jnp.float8_e4m3fn),
    "fp8-index_scores": scores(32, 2, 4, cache=jnp.float8_e4m3fn),
    "widest_slot": gqa(16, 16, 256, 1, 64),
}

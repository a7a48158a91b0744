"""Each kernel is the one chosen on a TPU, compiles there, and reads its pool where it lies."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels
from tests.tpu.compiler import (
    TOPOLOGIES,
    compile_for,
    copies_of,
    four_chips,
    kernels_in,
    needs_libtpu,
)

pytestmark = needs_libtpu
each_generation = pytest.mark.parametrize("generation", TOPOLOGIES)

PAGES = 10_007  # A prime, so that no other array has a pool's size.
TOP_K = 2048


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


integers = partial(array, dtype=jnp.int32)
paged_mla = partial(pallas_kernels.paged_mla, scale=0.1, value_width=512)


def mla(heads, batch, queries, *, length=163_840, page=64, dtype=jnp.bfloat16):
    q, pool = array(batch, queries, heads, 640, dtype=dtype), array(PAGES, page, 640, dtype=dtype)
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


def scores(heads, batch, queries, *, length=163_840, dtype=jnp.bfloat16):
    def function(q, pool, *paging):
        return pallas_kernels.paged_index_scores(q, q[..., 0], pool, *paging)

    q, pool = array(batch, queries, heads, 128, dtype=dtype), array(PAGES, 64, 128, dtype=dtype)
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


def check(generation, name, function, first, pool, *rest):
    program = compile_for(generation, function, first, pool, *rest)
    assert kernels_in(program) == [name]
    assert not copies_of(pool.shape, program)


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


@each_generation
@pytest.mark.parametrize("case", MODELS)
def test_real_shapes(generation, case):
    check(generation, *MODELS[case])


# Prefill, and the corners of what the kernels say that they support.
CORNERS = {
    "prefill-mla": mla(128, 32, 64),
    "prefill-index_scores": scores(64, 32, 64),
    "prefill-sparse_mla": sparse(128, 32, 64),
    "prefill-gqa": gqa(32, 8, 128, 32, 64),
    "decode-small_pages": mla(20, 3, 1, page=16),
    "short_table": scores(8, 3, 11, length=320),
    "float32-mla": mla(16, 2, 17, page=256, dtype=jnp.float32),
    "float32-sparse_mla": sparse(20, 1, 1, dtype=jnp.float32),
    "float32-experts": experts(6, 1408, 8192, dtype=jnp.float32),
    "widest_slot": gqa(16, 16, 256, 1, 64),
}


@pytest.mark.parametrize(("generation", "case"), [*zip(itertools.cycle(TOPOLOGIES), CORNERS)])
def test_corners(generation, case):
    check(generation, *CORNERS[case])


def test_an_unpadded_pool_is_copied_unless_it_is_row_major():
    """The reason for `stored_width`, and the proof that `copies_of` can see a copy."""
    q, pool, paging = array(2, 4, 16, 576), array(PAGES, 64, 576), (integers(2, 99), integers(2, 4))
    assert copies_of(pool.shape, compile_for("v6e", paged_mla, q, pool, *paging))
    assert not copies_of(
        pool.shape, compile_for("v6e", paged_mla, q, pool, *paging, row_major=pool)
    )


def test_inside_shard_map_and_while_loop():
    mesh = jax.sharding.Mesh(four_chips("v5p"), ("rank",))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("rank")), out_specs=jax.P("rank"))
    def run(others, pool):
        attend = partial(paged_mla, others[0], pool, *others[1:])
        # The carry has the reference's type, so a kernel's result must vary over ranks as well.
        return jax.lax.while_loop(
            lambda result: result[1].max() < 0, lambda _: attend(), attend(implementation="xla")
        )

    q, _, *paging = mla(16, 2, 2, length=512)[2:]
    everywhere = jax.NamedSharding(mesh, jax.P())
    lowered = jax.jit(run, in_shardings=everywhere).lower((q, *paging), array(64, 64, 640))
    assert kernels_in(lowered.compile().as_text()) == ["paged_mla"]

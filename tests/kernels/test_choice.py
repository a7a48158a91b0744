"""Which back end runs, and what bad arguments are told."""

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import gqa_implementation, mla_implementation, paged_gqa
from tests.kernels.backends import pretend_device


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def mla(width=576, page_size=64, dtype=jnp.bfloat16, **options):
    q, pool = shaped(2, 4, 16, width, dtype=dtype), shaped(9, page_size, width, dtype=dtype)
    return mla_implementation(q, pool, value_width=width - 64, **options)


def gqa(width=64, **options):
    return gqa_implementation(shaped(2, 4, 9, width), shaped(9, 64, 3 * width), **options)


@pytest.mark.parametrize("card", ["NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA GH200 480GB"])
@pytest.mark.parametrize("choose", [mla, gqa])
def test_hopper_runs_the_kernel_unless_told_otherwise(card, choose):
    with pretend_device(card):
        assert str(choose()) == "mosaic_gpu"
        assert str(choose(implementation="xla")) == "xla"


@pytest.mark.parametrize(
    ("card", "choose", "options", "reason"),
    [
        ("NVIDIA A100-SXM4-80GB", mla, {}, "Hopper.*A100"),
        ("NVIDIA B200", gqa, {}, "Hopper.*B200"),
        ("NVIDIA H100", mla, {"dtype": jnp.float32}, "bfloat16.*float32"),
        ("NVIDIA H100", mla, {"page_size": 16}, "pages of 64.*16"),
        ("NVIDIA H100", mla, {"width": 320}, "576.*320"),
        ("NVIDIA H100", mla, {"key_starts": shaped(2, 4, dtype=jnp.int32)}, "window"),
        ("NVIDIA H100", gqa, {"width": 96}, "64 or 128.*96"),
    ],
)
def test_a_kernel_that_cannot_run_says_why(card, choose, options, reason):
    with pretend_device(card):
        choice = choose(**options)
        assert choice.name == "xla"
        with pytest.raises(ValueError, match=reason) as error:
            choose(**options, implementation="mosaic_gpu")
    assert choice.declined["mosaic_gpu"] in str(error.value)
    assert choice.declined["mosaic_gpu"] in str(choice)


def test_unknown_implementation():
    with pytest.raises(ValueError, match="triton"):
        gqa(implementation="triton")


@pytest.mark.parametrize(
    "wrong",
    [
        {"q": jnp.zeros((2, 1, 4, 8))},
        {"v_pool": jnp.zeros((5, 4, 8))},
        {"page_table": jnp.zeros((3, 2), jnp.int32)},
        {"key_limits": jnp.zeros(2, jnp.int32)},
        {"key_limits": jnp.zeros((2, 1))},
        {"key_starts": jnp.zeros((1, 1), jnp.int32)},
        {"scale": -1.0},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_bad_arguments_are_refused(wrong):
    arguments = {
        "q": jnp.zeros((2, 1, 6, 8)),
        "k_pool": jnp.zeros((5, 4, 24)),
        "v_pool": jnp.zeros((5, 4, 24)),
        "page_table": jnp.zeros((2, 2), jnp.int32),
        "key_limits": jnp.zeros((2, 1), jnp.int32),
        "scale": 1.0,
    }
    paged_gqa(**arguments)
    with pytest.raises(AssertionError):
        paged_gqa(**arguments | wrong)

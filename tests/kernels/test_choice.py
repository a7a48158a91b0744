"""Which back end runs, and what bad arguments are told."""

import types

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import gqa_implementation, mla_implementation, paged_gqa
from pallas_kernels.gpu import trial
from pallas_kernels.gqa import mma, reference
from tests.kernels.backends import pretend_device
from tests.kernels.problems import FP8


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def mla(width=576, page_size=64, dtype=jnp.bfloat16, cache=None, **options):
    q = shaped(2, 4, 16, width, dtype=dtype)
    pool = shaped(9, page_size, width, dtype=cache or dtype)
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
    ("card", "choose", "options", "chosen", "reason"),
    [
        ("NVIDIA A100-SXM4-80GB", mla, {}, "mosaic_mma", "Hopper.*A100"),
        ("NVIDIA B200", gqa, {}, "mosaic_mma", "Hopper.*B200"),
        ("NVIDIA L4", mla, {"cache": FP8}, "mosaic_mma", "Hopper.*L4"),
        ("NVIDIA H100", mla, {"width": 320}, "mosaic_mma", "576.*320"),
        ("NVIDIA H100", mla, {"key_starts": shaped(2, 4)}, "mosaic_mma", "window"),
        ("NVIDIA H100", gqa, {"width": 512}, "mosaic_mma", "128 or 256.*512"),
        ("NVIDIA H100", mla, {"dtype": jnp.float32}, "xla", "bfloat16.*float32"),
        ("NVIDIA H100", mla, {"cache": jnp.float8_e5m2}, "xla", "e4m3fn, not float8_e5m2"),
        ("NVIDIA H100", mla, {"page_size": 16}, "xla", "pages of 64.*16"),
        ("NVIDIA H100", gqa, {"width": 96}, "xla", "multiple of 64.*96"),
        ("NVIDIA A100-SXM4-80GB", mla, {"cache": FP8}, "xla", "8.9 or more"),
        ("Tesla T4", gqa, {}, "xla", "8.0 or more.*T4"),
    ],
)
def test_a_kernel_that_cannot_run_says_why(card, choose, options, chosen, reason):
    passed_over = "mosaic_mma" if chosen == "xla" else "mosaic_gpu"
    with pretend_device(card):
        choice = choose(**options)
        assert choice.name == chosen
        with pytest.raises(ValueError, match=reason) as error:
            choose(**options, implementation=passed_over)
    assert choice.declined[passed_over] in str(error.value)
    assert choice.declined[passed_over] in str(choice)


@pytest.mark.parametrize(("capability", "chosen"), [("9.0", "mosaic_gpu"), ("gfx942", "xla")])
def test_a_card_that_is_present_goes_by_its_capability(capability, chosen, monkeypatch):
    card = types.SimpleNamespace(device_kind="A100", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    with pretend_device("A100"):
        assert gqa().name == chosen


def crashing(out, lse):
    raise RuntimeError("no such instruction\nand a long trace")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda out, lse: (out, lse), None),
        (lambda out, lse: (out.at[1, 0].set(0), lse), "a relative error of 0."),
        (lambda out, lse: (out, lse.at[0, 0, 0].set(jnp.nan)), "a relative error of nan"),
        (crashing, "RuntimeError: no such instruction"),
    ],
    ids=["right", "wrong", "nan", "crash"],
)
def test_on_an_unproven_card_the_kernel_is_tried_once(fault, reason, monkeypatch):
    calls, choices = [], []

    def kernel(*args, **options):
        calls.append(args)
        return fault(*reference.paged_gqa(*args, **options))

    monkeypatch.setattr(mma, "paged_gqa", kernel)
    monkeypatch.setattr(trial, "present_card", lambda: jax.devices()[0])
    with pretend_device("NVIDIA GeForce RTX 4090"):
        jax.eval_shape(lambda: choices.extend([gqa(), gqa()]))
    assert len(calls) == 1
    assert [choice.name for choice in choices] == ["xla" if reason else "mosaic_mma"] * 2
    assert not reason or reason in choices[1].declined["mosaic_mma"]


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

"""The benchmark of whole steps runs, and its own checks pass, at a size that a CPU can take."""

import contextlib

import pytest

from benchmarks import rounds, steps
from pallas_kernels import Choice


@pytest.mark.slow
def test_a_tiny_quantised_model_passes_the_checks(monkeypatch):
    on_a_card = [("gqa", Choice("mosaic_gpu"))]
    monkeypatch.setattr(rounds, "record_choices", lambda: contextlib.nullcontext(on_a_card))
    monkeypatch.setattr(rounds, "seconds", lambda call: 1.0)
    monkeypatch.setattr(steps, "CONTEXT", 16)
    monkeypatch.setattr(steps, "SAMPLED", steps.GREEDY)
    config = steps.dense("llama", 256, 4, 128, 64, heads=2, kv_heads=1, head_dim=16)
    figures = steps.time_steps(config, scheme="int4")()
    over = [figures[f"{kind}_over_floor"] for kind in ("round", "fp8_drafter_round", "plain")]
    assert over == sorted(set(over))  # In the same time, each has fewer bytes to read.

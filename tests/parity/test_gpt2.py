"""A real target and a real drafter, downloaded and run through the engine, against transformers."""

import json

import pytest

from specdec import Engine
from tests.hub import DISTILGPT2, GPT2
from tests.parity.recordings import FIXTURES

ROWS = json.loads((FIXTURES / "gpt2_greedy.json").read_text())["rows"]


@pytest.mark.slow
@pytest.mark.usefixtures("optimized", "gpt2")
def test_greedy_text_with_distilgpt2_as_the_drafter():
    engine = Engine.from_pretrained(GPT2, DISTILGPT2, dtype="float32", greedy_only=True)
    results = engine.generate([row["prompt"] for row in ROWS], max_new_tokens=24)
    assert [(r.token_ids, r.text) for r in results] == [(r["token_ids"], r["text"]) for r in ROWS]
    assert min(result.acceptance_length for result in results) > 1.5

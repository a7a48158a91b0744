"""The drafter that ships for the default model."""

import numpy as np
import pytest

from specdec import Engine
from specdec.engine.loading import BUNDLED_DRAFTER
from specdec.engine.metrics import acceptance_length
from tests.parity.recordings import FIXTURES


def test_it_is_at_most_twelve_mebibytes():
    assert 0 < sum(path.stat().st_size for path in BUNDLED_DRAFTER.iterdir()) <= 12 * 2**20


@pytest.mark.slow
def test_it_drafts_as_in_speculators_and_is_accepted(smollm2):
    # From a folder, which "auto" must recognise by its weights.
    engine = Engine.from_pretrained(smollm2, dtype="float32", draft_logits=True, greedy_only=True)
    recorded = np.load(FIXTURES / "bundled.npz")
    prompts = [
        recorded["prompt"].tolist(),
        "A tank holds 48 litres and loses 6 an hour. When is it empty?",
        "Write a Python function that reverses a string.",
        "Why do leaves change colour in autumn?",
    ]
    results = engine.generate(prompts, max_new_tokens=32)
    # That library has no lookup head. Here it points to none of the recorded tokens.
    logits = results[0].trace[0].draft_logits[:3, np.asarray(engine.drafter.vocab)[::16]]
    np.testing.assert_allclose(logits, recorded["logits"], atol=2e-3)
    assert acceptance_length(one for result in results for one in result.trace) > 2

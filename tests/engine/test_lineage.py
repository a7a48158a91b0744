"""What commit ef66758 stored with its bundled drafter is still accepted.

That commit wrote the names and the file below, for the target of `stand_in`. Keep them as they are.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from specdec import Engine, Handoff, SpecdecError, load_drafter
from specdec.engine.lineage import first_fingerprint
from specdec.engine.loading import BUNDLED_DRAFTER
from specdec.families.decoder import DecoderConfig, Transformer
from specdec.layers.config import GQAConfig, LayerConfig, MLPConfig
from specdec.testing.tiny import randomized
from specdec.train import Example, Recipe, fit
from tests.helpers import assert_same

NAMES = {
    "float32": "054a3619b7485945",
    "bfloat16": "8f724174fb6d8db6",
    "float16": "1ba88931e244ed01",
}
HANDOFF = Path(__file__).with_name("handoff-v1-bundled.safetensors")


def stand_in(dtype="float32"):
    """Random weights with the default target's depth, width and vocabulary, and the drafter."""
    attention = GQAConfig(heads=1, kv_heads=1, head_dim=8)
    layers = (LayerConfig(hidden=576, attention=attention, mlp=MLPConfig(width=8)),) * 30
    config = DecoderConfig(
        family="llama", vocab_size=49152, layers=layers, max_length=64, tied=True
    )
    target = randomized(lambda rngs: Transformer(config, rngs=rngs, dtype=jnp.dtype(dtype)))
    drafter, _ = load_drafter(BUNDLED_DRAFTER, target)
    return target, drafter


@pytest.mark.parametrize("dtype", NAMES)
def test_the_bundled_drafter_answers_to_its_first_name(dtype):
    assert first_fingerprint(stand_in(dtype)[1]) == NAMES[dtype]


@pytest.mark.slow
def test_a_stored_hand_off_decodes_with_the_present_drafters_entries():
    engine = Engine(*stand_in(), batch_size=1, greedy_only=True, draft_logits=True)
    stored = Handoff.from_bytes(HANDOFF.read_bytes())
    (result,) = engine.generate([stored])
    assert result.token_ids == [34123, 7789, 7789, 41301, 5694, 40260, 12178, 12178]
    assert_same([result], engine.generate([stored.prompt_token_ids], max_new_tokens=8))


@pytest.mark.slow
@pytest.mark.parametrize("changed", [0, 1], ids=["target", "drafter"])
def test_other_weights_still_refuse_it(changed):
    models = stand_in()
    models[changed].norm.weight[...] *= 2
    with pytest.raises(SpecdecError, match="another model or other weights"):
        Engine(*models, batch_size=1).submit(Handoff.from_bytes(HANDOFF.read_bytes()))


@pytest.mark.slow
def test_a_run_from_the_bundled_drafter_keeps_its_origin(tmp_path):
    target, drafter = stand_in()
    recipe = Recipe(steps=1, batch_size=1, length=16, draft_tokens=1)
    examples = [Example.of([5, 6], [7, 8, 9, 10])]
    fit(target, examples, recipe, drafter=drafter, folder=tmp_path, devices=jax.devices()[:1])
    notes = json.loads((tmp_path / "1/notes/metadata").read_text())
    assert notes["run"]["drafter"] == NAMES["float32"]

import dataclasses
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from specdec import Handoff, SamplingParams, SpecdecError
from specdec.drafters.mtp import without_index_share
from specdec.engine import handoff as format_
from tests.helpers import assert_no_page_is_held, assert_same, engine_for, greedy, pair, prompts_of

MODELS = pair("eagle3")
(PROMPT,) = prompts_of(17)
VERSION_1 = Path(__file__).with_name("handoff-v1.safetensors")


@pytest.fixture
def engine():
    return engine_for(*MODELS)


@pytest.mark.slow
def test_sampling_settings_and_random_state_travel():
    settings = {"max_new_tokens": 12, "temperature": 0.8, "top_k": 9, "frequency_penalty": 0.5}
    prefiller, decoder, alone = (engine_for(*MODELS, seed=s, greedy_only=False) for s in (4, 0, 4))
    handoff = Handoff.from_bytes(prefiller.prefill(PROMPT, **settings).to_bytes())
    assert_same(decoder.generate([handoff]), alone.generate([PROMPT], **settings))


def test_a_request_that_ends_on_its_first_token_needs_no_decoding(engine):
    first = greedy(MODELS[0], PROMPT, 1)
    (result,) = engine.generate([engine.prefill(PROMPT, stop_token_ids=first)])
    assert (result.token_ids, result.finish_reason) == (first, "stop")
    assert_no_page_is_held(engine)


def test_a_hand_off_can_be_retried(engine):
    handoff = engine.prefill(PROMPT, max_new_tokens=20)
    job = engine.submit(handoff)
    engine.step()
    job.cancel()
    expected = engine_for(*MODELS).generate([PROMPT], max_new_tokens=20)
    assert_same(engine.generate([handoff]), expected)


def test_bfloat16_survives_as_bytes(engine):
    handoff = engine.prefill(PROMPT)
    narrow = {name: x.astype(jnp.bfloat16) for name, x in handoff.entries.items()}
    back = Handoff.from_bytes(dataclasses.replace(handoff, entries=narrow).to_bytes())
    for name, x in narrow.items():
        assert back.entries[name].dtype == jnp.bfloat16
        assert (back.entries[name] == x).all()


def test_a_stored_hand_off_of_format_version_1_still_decodes(engine):
    """The file is `engine.prefill(PROMPT, max_new_tokens=12).to_bytes()`. Never write it again."""
    stored = Handoff.from_bytes(VERSION_1.read_bytes())
    assert_same(engine.generate([stored]), engine.generate([PROMPT], max_new_tokens=12))


@pytest.mark.slow
def test_a_hand_off_with_no_seed_arrives_with_the_sentinel():
    target, sharing = pair("glm_moe_dsa/mtp")
    prefiller, decoder = (
        engine_for(target, without_index_share(sharing)),
        engine_for(target, sharing),
    )
    assert "seed" in decoder.prefill(PROMPT).carry
    handoff = prefiller.prefill(PROMPT, max_new_tokens=8)
    assert "seed" not in handoff.carry
    (found,), (unshared,) = decoder.generate([handoff]), prefiller.generate([handoff])
    assert found.token_ids == unshared.token_ids
    assert [one.fell_back for one in found.trace[:2]] == [True, False]
    # With no seed the first later step runs the indexer, as it does without sharing.
    first = found.trace[0].draft_logits, unshared.trace[0].draft_logits
    np.testing.assert_allclose(first[0][:2], first[1][:2], atol=1e-4)


def test_damaged_bytes_are_refused_with_the_reason(engine, monkeypatch):
    handoff = engine.prefill(PROMPT)
    data = handoff.to_bytes()
    flipped = data[:-900] + bytes([data[-900] ^ 1]) + data[-899:]
    with monkeypatch.context() as patch:
        patch.setattr(format_, "FORMAT_VERSION", 99)
        newer = dataclasses.replace(handoff, params=SamplingParams(min_p=0.5)).to_bytes()
    for damaged, cause in [
        (b"", "truncated"),
        (data[:-1], "truncated"),
        (data[:20], "truncated"),
        (flipped, "checksum"),
        (newer, "format version 99"),
    ]:
        with pytest.raises(SpecdecError, match=cause):
            Handoff.from_bytes(damaged)


def test_prefill_needs_only_the_prompts_pages(engine):
    handoff = engine_for(*MODELS, cache_pages=3).prefill(PROMPT)
    assert engine.generate([handoff])[0].token_ids == greedy(MODELS[0], PROMPT, 47)


def changed(how):
    target, drafter = pair("eagle3")
    keys = target.layers[0].self_attn.k_proj.weight
    if how == "settings":
        layers = (dataclasses.replace(x, norm_eps=0.1) for x in target.config.layers)
        target.config = dataclasses.replace(target.config, layers=tuple(layers))
    elif how == "signs":
        keys[...] = -keys[...]
    elif how == "order":
        keys[...] = keys[...][::-1]
    return target, None if how == "drafter" else drafter


@pytest.mark.parametrize("how", ["settings", "signs", "order", "drafter"])
def test_a_hand_off_from_another_model_is_refused_and_costs_no_pages(engine, how):
    stranger = engine_for(*changed(how))
    with pytest.raises(SpecdecError, match="another model or other weights"):
        stranger.submit(engine.prefill(PROMPT))
    assert_no_page_is_held(stranger)
    assert not stranger.step()


def test_a_hand_off_with_entries_of_another_width_is_refused(engine):
    handoff = engine.prefill(PROMPT)
    handoff.entries["draft.0.keys"] = handoff.entries["draft.0.keys"][:, 1:]
    with pytest.raises(SpecdecError, match=r"draft\.0\.keys, 24 wide"):
        engine.submit(handoff)
    assert_no_page_is_held(engine)


def test_settings_cannot_be_changed_on_the_way(engine):
    with pytest.raises(SpecdecError, match="its own settings"):
        engine.generate([engine.prefill(PROMPT)], temperature=1)

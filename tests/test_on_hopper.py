"""The loop on a real Hopper card, through the Mosaic GPU kernels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from pallas_kernels import merge, paged_gqa, paged_mla
from specdec import Layout, local_seq_lens, make_mesh
from specdec.drafters.head import VocabConfig
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.families.decoder import DecoderConfig, Transformer
from specdec.layers.config import (
    DeltaNetConfig,
    GQAConfig,
    IndexerConfig,
    LayerConfig,
    MLAConfig,
    MLPConfig,
    MoEConfig,
)
from specdec.memory.kind import FOREVER, LayerCache
from specdec.memory.kv_cache import KVCache
from specdec.memory.tokens import Tokens
from specdec.testing.reference import reference_draft, reference_logits
from specdec.testing.tiny import randomized
from tests.helpers import engine_for, prompts_of
from tests.overflows import HUGE, VOCAB, Insisting, make_overflow

pytestmark = pytest.mark.skipif(
    getattr(jax.devices()[0], "compute_capability", None) != "9.0", reason="needs a Hopper GPU"
)

MLA = MLAConfig(heads=16, q_rank=256, kv_rank=512, nope_dim=128, rope_dim=64, value_dim=128)
INDEXER = IndexerConfig(heads=8, head_dim=128, top_k=64, rope_dim=64)
ATTENTIONS = {
    "gqa": GQAConfig(heads=8, kv_heads=2, head_dim=64),
    "mla": MLA,
    "sparse_mla": dataclasses.replace(MLA, indexer=INDEXER),
}
SIZES = {"page_size": 64, "max_length": 512, "prefill_tokens": 256}


def relative_error(found, expected):
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("kind", "mesh"), [("mla", False), ("mla", True), ("gqa", False)])
def test_a_model_with_experts_and_mtp_runs_through_the_kernels(kind, mesh):
    dense = LayerConfig(hidden=512, attention=ATTENTIONS[kind], mlp=MLPConfig(width=512))
    # Every expert is chosen, or rounding would now and then route a token otherwise.
    experts = MoEConfig(width=128, experts=4, experts_per_token=4, shared_experts=1)
    routed = LayerConfig(hidden=512, attention=ATTENTIONS[kind], mlp=experts)
    config = DecoderConfig(
        family="deepseek_v3", vocab_size=16, layers=(dense, routed), max_length=512
    )
    head = MTPConfig(layer=routed, vocab=VocabConfig(size=16))
    target = randomized(lambda rngs: Transformer(config, rngs=rngs, dtype=jnp.bfloat16))
    mtp = randomized(lambda rngs: MTP(head, rngs=rngs, dtype=jnp.bfloat16))

    engine = engine_for(target, mtp, mesh=make_mesh() if mesh else None, greedy_only=False, **SIZES)
    assert f"{kind}: mosaic_gpu" in engine.report()
    assert "xla" not in engine.report()
    results = engine.generate(prompts_of(130, 135, 150, vocab=16), max_new_tokens=40)
    assert any(one.accepted for result in results for one in result.trace)

    wide = jax.tree.map(lambda x: np.asarray(x, np.float32), (target, mtp))
    with jax.default_device(jax.devices("cpu")[0]):
        for result in results:
            prompt, output = result.prompt_token_ids, result.token_ids
            logits = reference_logits(wide[0], prompt + output)[len(prompt) - 1 : -1]
            assert (logits.max(axis=1) - logits[np.arange(40), output]).max() < 0.1
            for one in result.trace:
                draft = reference_draft(*wide, prompt + output[: one.emitted], 1)
                assert relative_error(one.draft_logits[0], draft.logits[0, 0]) < 0.06


@pytest.mark.parametrize(("tree", "dtype"), [(False, "bfloat16"), (True, "float16")])
def test_a_hybrid_runs_through_the_kernels_cold_and_warm(tree, dtype):
    deltas = (DeltaNetConfig(key_heads=2, value_heads=6, key_dim=n, value_dim=n) for n in (128, 64))
    layers = tuple(
        LayerConfig(hidden=512, attention=kind, mlp=MLPConfig(width=512))
        for kind in (*deltas, ATTENTIONS["gqa"])
    )
    config = DecoderConfig(family="test", vocab_size=16, layers=layers, max_length=512)
    target = randomized(lambda rngs: Transformer(config, rngs=rngs, dtype=jnp.dtype(dtype)))
    drafter = specdec.ModelDrafter(target)
    drafter = specdec.Tree(drafter, width=2, nodes=10) if tree else drafter

    engine = engine_for(target, drafter, **SIZES)
    assert "gated_delta: mosaic_gpu" in engine.report()
    assert "gated_delta: xla" not in engine.report()
    (text,) = prompts_of(310, vocab=16)
    results = engine.generate([text[:250], text[:200], text, text[:3]], max_new_tokens=40)
    assert any(result.cached_tokens for result in results)
    assert any(one.accepted > 1 for result in results for one in result.trace)

    wide = jax.tree.map(lambda x: np.asarray(x, np.float32), target)
    with jax.default_device(jax.devices("cpu")[0]):
        for result in results:
            prompt, output = result.prompt_token_ids, result.token_ids
            logits = reference_logits(wide, prompt + output)[len(prompt) - 1 : -1]
            expected = jax.nn.log_softmax(logits)[np.arange(40), np.array(output)]
            np.testing.assert_allclose(result.logprobs, expected, atol=0.1)


@pytest.mark.parametrize("interleave", [1, 64])
@pytest.mark.parametrize("kind", ["mla", "gqa"])
def test_eight_ranks_shards_run_in_turn_and_merged_equal_the_whole(kind, interleave):
    rng, width, length = np.random.default_rng(0), 576 if kind == "mla" else 256, 4096
    q = jnp.asarray(rng.normal(size=(3, 6, 16, 576 if kind == "mla" else 128)), jnp.bfloat16)
    entries = rng.normal(size=(2, length, width)).astype(jnp.bfloat16)
    limits = np.array([[4085], [0], [-7]]) + np.arange(1, 7)  # long; mostly empty ranks; padding

    @jax.jit
    @jax.shard_map(mesh=make_mesh(), in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def attend(entries, limits):
        keys, values = entries.reshape(2, -1, 64, width)
        table = jnp.tile(jnp.arange(len(keys)), (3, 1))
        shared = {"scale": q.shape[-1] ** -0.5, "implementation": "mosaic_gpu"}
        if kind == "mla":
            return paged_mla(q, keys, table, limits, value_width=512, **shared)
        return paged_gqa(q, keys, values, table, limits, **shared)

    limits, owners = limits.clip(0), np.asarray(specdec.owner(np.arange(length), 8, interleave))
    parts = [
        attend(entries[:, owners == rank], local_seq_lens(limits, 8, rank, interleave))
        for rank in range(8)
    ]
    (out, lse), whole = merge(*map(jnp.stack, zip(*parts, strict=True))), attend(entries, limits)
    for request in range(2):
        assert relative_error(out[request], whole[0][request]) < 5e-3
    np.testing.assert_allclose(lse, whole[1], atol=2e-3, equal_nan=False)
    assert not np.asarray(out[2], float).any()


@pytest.mark.parametrize("tree", [False, True], ids=["chain", "tree"])
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_a_float16_overflow_spoils_only_the_tokens_that_attend_to_it(kind, tree):
    layer = LayerConfig(hidden=512, attention=ATTENTIONS[kind], mlp=MLPConfig(width=512))
    config = DecoderConfig(family="test", vocab_size=VOCAB, layers=(layer,) * 3, max_length=512)

    def overflowing(token):
        target = randomized(lambda rngs: Transformer(config, rngs=rngs, dtype=jnp.float16))
        return make_overflow(target, token)

    engine = engine_for(overflowing(HUGE), Insisting(HUGE, tree), **SIZES)
    assert f"{kind}: mosaic_gpu" in engine.report()
    (prefix,) = prompts_of(140, vocab=HUGE - 1)
    spoilt, sound = engine.generate([[*prefix, HUGE, *prefix], prefix], max_new_tokens=8)
    assert (spoilt.token_ids, spoilt.finish_reason) == ([], "error")
    assert (sound.finish_reason, sound.cached_tokens) == ("length", 128)

    # The same programs, so no rounding differs, but now the drafts are harmless.
    engine.update_weights(overflowing(HUGE - 1))
    assert sound.token_ids == engine.generate([prefix], max_new_tokens=8)[0].token_ids


def test_a_write_past_4_gib_lands_in_its_slot():
    cache = KVCache((), {FOREVER: jnp.array([[58_300]])}, Layout())
    view = cache.view(jnp.array([5]), jnp.array([1]), jnp.arange(1))
    stored = {"latents": jnp.zeros((58_400, 64, 576), jnp.bfloat16)}
    layer = LayerCache(Tokens.of({"latents": (1, 576)}), stored)
    written = jax.jit(view.write, donate_argnums=0)(layer, {"latents": jnp.ones((1, 1, 1, 576))})
    assert np.argwhere(written.stored["latents"][..., 0]).tolist() == [[58_300, 5]]

"""Qwen's hybrids: their checkpoints, their state over a long run, and their real sizes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import specdec
from specdec import Layout, NGram, SamplingParams
from specdec.checkpoints import check_configs, has_mtp, load_mtp, load_target, save_target
from specdec.checkpoints.tensors import tensor_names
from specdec.drafters.head import VocabConfig
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.engine.options import Options
from specdec.engine.sizes import Sizes
from specdec.families.decoder import Transformer
from specdec.families.keys.json_config import JsonConfig
from specdec.families.registry import read_target
from specdec.memory.kv_cache import KVCache
from specdec.testing import tiny_target
from tests.checkpoints.helpers import ABSENT, assert_same_weights, refused, write
from tests.parity import loaded
from tests.parity.recordings import Recording

pytestmark = pytest.mark.filterwarnings("error")

MOE = Recording.load("qwen3_5_moe")
LAYERS = "model.language_model.layers"
MIB = 2**20


def load_both(folder):
    target = load_target(folder, dtype="float32")
    return target, load_mtp(folder, target)[0]


def stacked(layer):
    """The changes that stack one layer's experts."""
    stored, prefix = MOE.tensors(), f"{layer}.mlp.experts."
    gate, up, down = (
        np.stack([stored[f"{prefix}{expert}.{matrix}_proj.weight"] for expert in range(8)])
        for matrix in ("gate", "up", "down")
    )
    both = {f"{prefix}gate_up_proj": np.concatenate([gate, up], axis=1), f"{prefix}down_proj": down}
    return {name: ABSENT for name in stored if name.startswith(prefix)} | both


def test_experts_may_be_stacked_in_any_layer_and_later_mtp_layers_are_skipped(tmp_path):
    changes = stacked(f"{LAYERS}.0") | stacked("mtp.layers.0")
    changes["mtp.layers.1.input_layernorm.weight"] = np.ones(32, "f")
    found = load_both(write(tmp_path, MOE.name, changes))
    for pair in zip(found, loaded.pair(MOE.name), strict=True):
        assert_same_weights(*pair)


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5", "qwen3_5_moe"])
def test_an_mtp_layer_is_saved_under_the_published_names(name, tmp_path):
    target, mtp = loaded.pair(name)
    names = tensor_names(save_target(target, tmp_path, mtp=mtp))
    published = Recording.load(name).shapes
    assert {x for x in names if "mtp" in x} == {x for x in published if "mtp" in x}
    assert_same_weights(load_both(tmp_path)[1], mtp)
    assert not has_mtp(save_target(target, tmp_path))


def test_in_another_family_those_names_are_no_mtp_layer(tmp_path):
    assert not has_mtp(write(tmp_path, "qwen3", {"mtp.fc.weight": np.ones((32, 64), "f")}))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (f"{LAYERS}.0.linear_attn.A_log", ABSENT),
        (f"{LAYERS}.0.linear_attn.conv1d.bias", np.ones(92, "f")),
        (f"{LAYERS}.2.linear_attn.conv1d.weight", np.ones((92, 4), "f")),
        (f"{LAYERS}.1.self_attn.q_proj.weight", np.ones((64, 32), "f")),  # with no gates
        ("mtp.fc.weight", ABSENT),
        ("mtp.layers.0.linear_attn.A_log", np.ones(6, "f")),
        ("mtp.pre_fc_norm_hidden.weight", np.ones(31, "f")),
    ],
)
def test_a_missing_extra_or_misshapen_tensor_is_named(name, value, tmp_path):
    with refused(name):
        load_both(write(tmp_path, MOE.name, {name: value}))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("mtp_use_dedicated_embeddings", True),
        ("linear_num_key_heads", 4),
        ("layer_types", ["linear_attention"] * 3),
        ("layer_types", ["sliding_attention"] * 3),
        ("model_type", "qwen4_exp_text"),
    ],
)
def test_an_unsupported_option_is_named(key, value, tmp_path):
    with refused(key):
        check_configs(
            write(tmp_path, MOE.name, text_config=MOE.config["text_config"] | {key: value})
        )


def test_flash_next_is_another_architecture(tmp_path):
    with refused("qwen4_exp", "docs/targets.md"):
        check_configs(write(tmp_path, MOE.name, model_type="qwen4_exp"))


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_after_5000_rounds_the_state_is_that_of_plain_decoding():
    """The text is sampled: a greedy one falls into a loop, where every draft is accepted."""
    target, drafter = tiny_target("qwen3_5", vocab_size=3, max_length=12_000), NGram()
    params = SamplingParams(max_new_tokens=11_000, temperature=2)
    options = {"draft_tokens": 3, "layout": Layout(page_size=256)}
    state = specdec.init(target, drafter, [[0, 1]], params, **options)
    state, info = jax.jit(specdec.decode, static_argnums=3)(target, drafter, state, 5000)
    assert state.requests.live.all()
    assert (np.bincount(np.ravel(info.accepted)) > 50).tolist() == [True] * 4

    @jax.jit
    def states(target, cache, tokens, lengths):
        def one_token(position, layers):
            view = cache.view(position[None], jnp.ones(1, int), jnp.arange(1))
            return target(tokens[:, position, None], view, layers)[1]

        zeros = jax.tree.map(jnp.zeros_like, cache.layers)
        plain = jax.lax.fori_loop(0, lengths[0], one_token, zeros)
        view = cache.view(0 * lengths, lengths, jnp.arange(1))
        return [x[0].memory.export(view, x[0]).per_request for x in (cache.layers, plain)]

    found, expected = states(target, state.caches[0], state.requests.tokens, state.requests.lengths)
    for name, values in expected.items():
        assert abs(values).max() > 0.1
        np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def real():
    """Qwen3.5-27B and its MTP layer, as shapes."""
    keys = {
        **{"model_type": "qwen3_5_text", "vocab_size": 248320, "max_position_embeddings": 262144},
        **{"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64},
        **{"num_attention_heads": 24, "num_key_value_heads": 4},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 48},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    }
    config = read_target(JsonConfig(keys), tied=False, eos_ids=())
    mtp = MTPConfig(layer=config.mtp_layer, vocab=VocabConfig(size=config.vocab_size))

    def build():
        options = {"rngs": nnx.Rngs(0), "dtype": jnp.bfloat16}
        return Transformer(config, **options), MTP(mtp, **options)

    return jax.eval_shape(build)


def size(tree):
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def allocated(model, pages):
    return KVCache.allocate(model.memories, pages, Layout(), jnp.bfloat16)


def test_verifying_16_rows_of_the_27b_model_stages_under_32_mib(real):
    def staged(target):
        cache, one = allocated(target, lambda _: 2).dealt(1, 2), jnp.ones(1, int)
        view = cache.tree(one, one > 0, jnp.tri(16, dtype=bool)[None], 16)
        return [layer.staged for layer in target(jnp.ones((1, 16), int), view, cache.layers)[1]]

    assert 16 * MIB < size(jax.eval_shape(staged, real[0])) <= 32 * MIB


def test_the_27b_models_snapshots_are_few_and_within_the_budget(real):
    budget = 12 * 1024 * MIB
    options = Options(memory_budget=budget, draft_tokens=3, rounds_per_call=8, prefill_tokens=4096)

    def caches(*models):
        sizes = Sizes.of(*models, options)
        pages = {pool.retention: pool.pages for pool in sizes.pools}
        assert pages[models[0].memories[0].retention] <= 4 * sizes.slots
        assert sizes.pages * sizes.page_tokens > 32_768
        return [allocated(model, pages.get) for model in models]

    assert budget - 32 * MIB < size(jax.eval_shape(caches, *real)) <= budget

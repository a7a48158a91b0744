"""Gemma 4's switches, and what its real sizes come to."""

import math

import numpy as np
import pytest
from flax import nnx

from specdec import Layout
from specdec.checkpoints import check_configs, load_target
from specdec.checkpoints.target import read_target_config
from specdec.families.gemma4_text import Gemma
from tests.checkpoints.helpers import ABSENT, assert_same_weights, refused, write
from tests.parity import loaded
from tests.parity.recordings import Recording, write_checkpoint

pytestmark = pytest.mark.filterwarnings("error")

LAYERS = "model.language_model.layers"


def test_keys_and_values_are_skipped_only_in_the_layers_that_share_them(tmp_path):
    spare = {
        f"{LAYERS}.3.self_attn.{name}.weight": np.ones(3, "f") for name in ("k_norm", "v_proj")
    }
    assert_same_weights(load_target(write(tmp_path, "gemma4", spare)), loaded.target("gemma4"))
    assert len(loaded.target("gemma4").cache_spec) == 3
    with refused(stored := f"{LAYERS}.2.self_attn.v_proj.weight"):
        load_target(write(tmp_path, "gemma4", {stored: ABSENT}))


@pytest.mark.parametrize(
    ("key", "value", "word"),
    [
        ("use_bidirectional_attention", "all", None),
        ("hidden_activation", "silu", None),
        ("attn_logit_softcapping", 50.0, None),
        ("num_kv_shared_layers", 4, None),
        ("num_kv_shared_layers", 9, None),
        ("top_k_experts", 9, None),
        ("per_layer_config", {"1": {"head_dim": 8}}, None),
        ("rope_parameters", {"sliding_attention": {"rope_type": "linear"}}, "linear"),
        ("rope_parameters", {"rope_type": "default", "rope_theta": 500.0}, "sliding_attention"),
    ],
)
def test_an_unsupported_option_is_named(key, value, word, tmp_path):
    text = Recording.load("gemma4").config["text_config"] | {key: value}
    with refused(word or key):
        check_configs(write(tmp_path, "gemma4", text_config=text))


def test_the_31b_model_holds_under_4_gib_for_32768_tokens(tmp_path):
    text = {
        **{"model_type": "gemma4_text", "vocab_size": 262144, "max_position_embeddings": 262144},
        **{"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60},
        **{"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 256},
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 4, "global_head_dim": 512},
        **{"sliding_window": 1024, "hidden_size_per_layer_input": 0},
    }
    config = {"model_type": "gemma4", "text_config": text}
    config, layout = read_target_config(write_checkpoint(tmp_path, config, {})), Layout()
    model, held = nnx.eval_shape(lambda: Gemma(config, rngs=nnx.Rngs(0), dtype="bfloat16")), 0
    for memory in model.memories:
        first = memory.retention.first_page(32768, layout.page_tokens)
        pages = (32768 + 512) // layout.page_tokens - first  # with a chunk ahead
        held += sum(
            2 * pages * math.prod(x.shape) for x in memory.pages(layout, "bfloat16").values()
        )
    assert 3.3 < held / 2**30 < 4

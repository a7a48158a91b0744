"""gpt-oss's configs, and what is wrong with a checkpoint of it."""

import math

import numpy as np
import pytest

from specdec.checkpoints import check_configs, load_target
from specdec.checkpoints.target import read_target_config
from specdec.layers.config import RopeConfig
from tests.checkpoints.helpers import ABSENT, refused, write

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("unstated", [ABSENT, None])
def test_rope_and_the_order_of_layers_default_to_the_published_ones(unstated, tmp_path):
    keys = dict.fromkeys(("rope_theta", "rope_scaling", "layer_types"), unstated)
    layers = read_target_config(write(tmp_path, "gpt_oss", **keys)).layers
    assert [layer.attention.window for layer in layers] == [7, None, 7]
    yarn = {"factor": 32, "original_length": 4096, "amplitude": 1 + 0.1 * math.log(32)}
    assert layers[0].attention.rope == RopeConfig(kind="yarn", theta=15e4, truncate=False, **yarn)


@pytest.mark.parametrize(
    ("key", "value"), [("swiglu_alpha", 1.0), ("experts_per_token", 2), ("num_experts_per_tok", 9)]
)
def test_an_unsupported_option_is_named(key, value, tmp_path):
    with refused(key):
        check_configs(write(tmp_path, "gpt_oss", **{key: value}))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("self_attn.sinks", ABSENT),
        ("mlp.experts.down_proj_bias", ABSENT),
        ("self_attn.q_norm.weight", np.ones(12, "f")),
        ("mlp.experts.gate_up_proj", np.ones((8, 64, 32), "f")),  # as other families stack it
    ],
)
def test_a_missing_extra_or_misshapen_tensor_is_named(name, value, tmp_path):
    with refused(name := f"model.layers.1.{name}"):
        load_target(write(tmp_path, "gpt_oss", {name: value}))

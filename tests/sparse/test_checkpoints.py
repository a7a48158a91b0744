"""How configs spell indexers and IndexShare."""

import pytest

from specdec import Engine, load_drafter, load_mtp, load_target, save_drafter
from specdec.checkpoints import save_target
from specdec.families.keys.json_config import JsonConfig
from specdec.families.registry import read_layers
from specdec.testing import tiny_drafter, tiny_target
from tests.checkpoints.helpers import ABSENT, assert_same_weights, changed, refused, write
from tests.parity.recordings import Recording

SHARE = "index_share_for_mtp_iteration"


def layers_of(**changes):
    config = changed(Recording.load("glm_moe_dsa").config, {"num_hidden_layers": 8} | changes)
    return read_layers(JsonConfig(config), "glm_moe_dsa")


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ({"index_topk_freq": ABSENT, "index_skip_topk_offset": ABSENT}, "FFFFFFFF"),
        ({"index_topk_freq": 3, "index_skip_topk_offset": ABSENT}, "FFSSFSSF"),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, "FFFSSSFS"),
        ({"index_topk_pattern": "FSSFFSFS"}, "FSSFFSFS"),
        ({"index_topk_pattern": "FSSFFSFS", "indexer_types": ["full", "shared"] * 4}, "FSFSFSFS"),
    ],
)
def test_which_layers_have_an_indexer(keys, pattern):
    assert "".join("F" if x.attention.indexer else "S" for x in layers_of(**keys)) == pattern


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"index_topk": 0}, "index_topk"),
        ({"index_n_heads": ABSENT}, "index_n_heads"),
        ({"index_head_dim": 4}, "index_head_dim"),
        ({"q_lora_rank": None}, "q_lora_rank"),
        ({"index_topk_pattern": "SFFFFFFF"}, "first layer"),
        ({"index_topk_pattern": "FS"}, "2 entries for 8 layers"),
        ({"index_topk_pattern": "FSFSFSFX"}, "index_topk_pattern"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave"),
    ],
)
def test_a_bad_indexer_is_refused_by_name(keys, named):
    with refused(named):
        layers_of(**keys)


@pytest.mark.parametrize(
    ("stated", "options", "seed_size"),
    [(True, {}, 6), (True, {"index_share": False}, 0), (False, {}, 0), (ABSENT, {}, 0)],
)
def test_index_share_needs_both_the_checkpoint_and_the_switch(tmp_path, stated, options, seed_size):
    folder = write(tmp_path, "glm_moe_dsa", **{SHARE: stated})
    assert Engine.from_pretrained(folder, **options).drafter.config.seed_size == seed_size


def test_a_dense_mtp_layer_has_nothing_to_share(tmp_path):
    folder = write(tmp_path, "deepseek_v3", **{SHARE: True})
    assert load_mtp(folder, load_target(folder))[0].config.seed_size == 0


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_saving_keeps_indexers_and_index_share(tmp_path, family):
    target = tiny_target(family)
    mtp = tiny_drafter("mtp", target)
    inside = save_target(target, tmp_path / "target", mtp=mtp)
    assert load_target(inside).config == target.config
    alone = save_drafter(mtp, target, tmp_path / "mtp")
    for read, _ in load_mtp(inside, target), load_drafter(alone, target):
        assert read.config == mtp.config
        assert_same_weights(read, mtp)

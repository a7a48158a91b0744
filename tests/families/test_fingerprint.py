"""Hand-offs and training runs store a model's fingerprint, so no refactoring may change it."""

import pytest

from specdec.families.fingerprint import fingerprint
from specdec.testing import tiny_drafter, tiny_target
from tests.helpers import slow_unless

# Commit ef66758 gave these. With 11 layers, the order of numbers is not that of their digits.
NAMES = {"qwen2": "ff5cdf1994c442f4", "deepseek_v2": "aee0bd9644ca83aa"}
NAMES |= {"qwen3": "092ecb6fba4db53b", "glm_moe_dsa": "0e0b9d6bd41ba98e"}


@pytest.mark.parametrize("family", slow_unless(["qwen2"], NAMES))
def test_a_model_keeps_its_name(family):
    target = tiny_target(family, layers=11)
    assert fingerprint(target, tiny_drafter("mtp", target)) == NAMES[family]

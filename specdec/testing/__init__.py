"""Tiny models and assertions, for testing your own target, drafter or policy."""

from specdec.testing.checks import assert_lossless, check_drafter
from specdec.testing.policies import check_policy
from specdec.testing.targets import check_target
from specdec.testing.tiny import FAMILIES, METHODS, tiny_drafter, tiny_target

__all__ = [
    "FAMILIES",
    "METHODS",
    "assert_lossless",
    "check_drafter",
    "check_policy",
    "check_target",
    "tiny_drafter",
    "tiny_target",
]

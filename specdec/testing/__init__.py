"""Tiny models and assertions, for testing your own drafter."""

from specdec.testing.checks import assert_lossless, check_drafter
from specdec.testing.tiny import FAMILIES, METHODS, tiny_drafter, tiny_target

__all__ = ["FAMILIES", "METHODS", "assert_lossless", "check_drafter", "tiny_drafter", "tiny_target"]

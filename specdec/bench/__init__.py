"""Measurements of a drafter on real prompts."""

from specdec.bench.comparison import Comparison, compare
from specdec.bench.warm_cold import Arm, probe

__all__ = ["Arm", "Comparison", "compare", "probe"]

"""Measurements of a drafter on real prompts."""

from specdec.bench.acceptance import Acceptance
from specdec.bench.comparison import Comparison, compare
from specdec.bench.warm_cold import Arm, probe
from specdec.text.prompts import read_prompts

__all__ = ["Acceptance", "Arm", "Comparison", "compare", "probe", "read_prompts"]

"""Paged attention for JAX: XLA references for every platform, Pallas kernels where they fit."""

from pallas_kernels.backends import Choice, Implementation
from pallas_kernels.gqa.api import gqa_implementation, paged_gqa
from pallas_kernels.grouped_matmul.api import grouped_matmul
from pallas_kernels.merge import merge
from pallas_kernels.mla.api import mla_implementation, paged_mla

__all__ = [
    "Choice",
    "Implementation",
    "gqa_implementation",
    "grouped_matmul",
    "merge",
    "mla_implementation",
    "paged_gqa",
    "paged_mla",
]

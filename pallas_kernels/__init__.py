"""Attention and matmuls for JAX: XLA references everywhere, Pallas kernels where they fit."""

from pallas_kernels.backends import Choice, Implementation, record_choices
from pallas_kernels.dequantize.api import dequantize
from pallas_kernels.expanded_mla.api import expanded_mla, expanded_mla_implementation
from pallas_kernels.gated_delta.api import delta_prefill, delta_replay, delta_verify
from pallas_kernels.gqa.api import gqa_implementation, paged_gqa
from pallas_kernels.grouped_matmul.api import grouped_matmul
from pallas_kernels.index_scores.api import index_scores_implementation, paged_index_scores
from pallas_kernels.merge import merge
from pallas_kernels.mla.api import mla_implementation, paged_mla
from pallas_kernels.quantized import QuantizedMatrix
from pallas_kernels.rotary.api import rotary_implementation, rotate_and_store
from pallas_kernels.rotary.operands import HeadNorms, Turns
from pallas_kernels.rounding import quantize
from pallas_kernels.sparse_mla.api import sparse_mla, sparse_mla_implementation
from pallas_kernels.thin_experts.api import thin_experts, thin_experts_implementation
from pallas_kernels.thin_matmul.api import thin_matmul, thin_matmul_implementation
from pallas_kernels.top_k.api import top_k_implementation, top_k_positions
from pallas_kernels.tpu.chip import stored_width

__all__ = [
    "Choice",
    "HeadNorms",
    "Implementation",
    "QuantizedMatrix",
    "Turns",
    "delta_prefill",
    "delta_replay",
    "delta_verify",
    "dequantize",
    "expanded_mla",
    "expanded_mla_implementation",
    "gqa_implementation",
    "grouped_matmul",
    "index_scores_implementation",
    "merge",
    "mla_implementation",
    "paged_gqa",
    "paged_index_scores",
    "paged_mla",
    "quantize",
    "record_choices",
    "rotary_implementation",
    "rotate_and_store",
    "sparse_mla",
    "sparse_mla_implementation",
    "stored_width",
    "thin_experts",
    "thin_experts_implementation",
    "thin_matmul",
    "thin_matmul_implementation",
    "top_k_implementation",
    "top_k_positions",
]

"""The options with which XLA compiles rounds and training steps."""

import functools
from collections.abc import Callable
from typing import Any

from pallas_kernels.backends import only_xla

_UNTUNED = {
    # cuBLAS's own choices serve what the Pallas kernels leave. Tuning would take minutes.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}

GPU_OPTIONS = _UNTUNED | {
    # With its loops and branches inside, a call is one CUDA graph. Otherwise the host waits for
    # every predicate, which both slows the rounds and keeps it from working ahead.
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
    ),
    "xla_gpu_graph_min_graph_size": 1,
    # Kernels that do not depend on each other overlap, and most of a round's are small.
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    # Merging two projections of one input would copy their weights in every call.
    "xla_gpu_dot_merger_threshold_mb": 0,
}

# A CPU checks and ignores those. The pass takes a drafter's loop for a small one, and makes it a
# single kernel that runs on one core.
CPU_OPTIONS = GPU_OPTIONS | {"xla_disable_hlo_passes": "small-while-loop-hoisting"}


def with_its_kernels[F: Callable](run: F) -> F:
    """Makes a state's `implementation="xla"` bind the layers that see no view, such as the head."""

    @functools.wraps(run)
    def bound(target: Any, drafter: Any, state: Any, *args: Any, **keywords: Any) -> Any:
        with only_xla(state.cache.layout.implementation == "xla"):
            return run(target, drafter, state, *args, **keywords)

    return bound  # type: ignore[return-value]


def training_options(platform: str) -> dict[str, Any] | None:
    return _UNTUNED if platform == "gpu" else None

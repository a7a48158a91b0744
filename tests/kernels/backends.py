"""The ways to run an operation. The suite runs over `BACKENDS`; a new back end adds a row."""

import contextlib
import dataclasses
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

import pallas_kernels
from pallas_kernels.backends import compute_capability


def pretend_device(kind="NVIDIA H100 80GB HBM3", cores=132, platform="gpu"):
    """Traces code as if for another device."""
    device = AbstractDevice(kind, cores, platform)
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


# It runs kernels one after the other, so none has to wait for another.
_UNKNOWN_TO_THE_INTERPRETER = {
    "mma": lambda acc, a, b: acc + jnp.dot(a, b, preferred_element_type=acc.dtype),
    "griddepcontrol_launch_dependents": lambda: None,
    "griddepcontrol_wait": lambda: None,
}


@contextlib.contextmanager
def gpu_interpreter(cores=6):
    """A small Hopper card on the CPU: uninitialised memory is NaN, and a data race is an error."""
    # The kernels' inline code is only fences within a warpgroup, which is one thread here.
    params = plgpu.InterpretGPUParams(detect_races=True, inline_mgpu="ignore")
    with (
        pretend_device(cores=cores),
        plgpu.force_gpu_interpret_mode(params),
        mock.patch.multiple(plgpu, **_UNKNOWN_TO_THE_INTERPRETER),
    ):
        yield


@contextlib.contextmanager
def tpu_interpreter():
    """A two-core TPU on the CPU: a copy lands only when it is awaited, in memory that was NaN."""
    params = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)
    with pretend_device("TPU v5p", 2, "tpu"), pltpu.force_tpu_interpret_mode(params):
        yield


@dataclasses.dataclass(frozen=True)
class Backend:
    implementation: pallas_kernels.Implementation
    dtype: type
    tolerance: float  # Of the relative error against float64.
    context: Callable = contextlib.nullcontext
    interpreted: bool = False
    missing: Callable[[], str | None] = lambda: None


def _no_hopper():
    return None if compute_capability() == (9, 0) else "needs a Hopper GPU"


def _no_ampere_or_later():
    return None if compute_capability() >= (8, 0) else "needs an NVIDIA GPU"


def _no_gpu_interpreter():
    if jax.default_backend() != "cpu":
        return "the interpreter stands in for an absent card"
    return None if jax.__version_info__ >= (0, 12) else "needs the GPU interpreter of JAX 0.12"


def _no_tpu():
    return None if jax.default_backend() == "tpu" else "needs a TPU"


def _no_tpu_interpreter():
    return None if jax.default_backend() == "cpu" else "the interpreter stands in for an absent TPU"


BACKENDS = {
    "xla-float32": Backend("xla", jnp.float32, 1e-5),
    "xla-bfloat16": Backend("xla", jnp.bfloat16, 5e-3),
    "gpu": Backend("mosaic_gpu", jnp.bfloat16, 5e-3, missing=_no_hopper),
    "gpu-interpreter": Backend(
        "mosaic_gpu", jnp.bfloat16, 5e-3, gpu_interpreter, True, _no_gpu_interpreter
    ),
    "tpu": Backend("mosaic_tpu", jnp.bfloat16, 5e-3, missing=_no_tpu),
    "tpu-interpreter": Backend(
        "mosaic_tpu", jnp.bfloat16, 5e-3, tpu_interpreter, True, _no_tpu_interpreter
    ),
}
# Dense attention alone has these too.
DENSE_BACKENDS = BACKENDS | {
    "mma": Backend("mosaic_mma", jnp.bfloat16, 5e-3, missing=_no_ampere_or_later),
    "mma-interpreter": Backend(
        "mosaic_mma", jnp.bfloat16, 5e-3, gpu_interpreter, True, _no_gpu_interpreter
    ),
}


def each_backend(**filters):
    """Parametrises `backend`."""
    return pytest.mark.parametrize("backend", rows_of(**filters))


def rows_of(*, among=BACKENDS, slow=lambda backend: False, only=lambda backend: True):
    """The back ends that `only` picks. Those that `slow` picks are left out of the default run."""
    return [
        pytest.param(
            backend,
            id=name,
            marks=[
                pytest.mark.skipif(bool(backend.missing()), reason=backend.missing() or ""),
                *([pytest.mark.slow] if slow(backend) else []),
            ],
        )
        for name, backend in among.items()
        if only(backend)
    ]

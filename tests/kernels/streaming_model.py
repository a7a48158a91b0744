"""Stand-ins for the streaming kernel's PTX, which the GPU interpreter cannot run."""

import contextlib
from unittest import mock

import jax.numpy as jnp

from pallas_kernels.quantized import code_values
from pallas_kernels.streaming import kernel, tiling, unpacking
from pallas_kernels.streaming.team import Team


def unpack(codes, element):
    bias = unpacking.INT4_BIAS if element == "int4" else 0
    return (code_values(codes[...], element) + bias).astype(jnp.bfloat16)


def choose_tiling(*args, **kwargs):
    """A cluster's warpgroups all go into one block."""
    team, ring = tiling.choose_tiling(*args, **kwargs)
    return Team(1, team.size), ring


@contextlib.contextmanager
def running(backend):
    with contextlib.ExitStack() as stack:
        stack.enter_context(backend.context())
        if backend.interpreted:
            stack.enter_context(mock.patch.object(unpacking, "unpack", unpack))
            stack.enter_context(mock.patch.object(kernel, "choose_tiling", choose_tiling))
        yield

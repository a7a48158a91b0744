"""The static description of how a cache is paged and spread over devices."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from specdec.errors import SpecdecError, whole_number

AXES = ("dp", "cp", "tp")
"""A mesh splits requests, positions and weights."""


def make_mesh(
    *, dp: int = 1, cp: int = 1, tp: int = 1, devices: Sequence[jax.Device] | None = None
) -> Mesh:
    """A mesh of the first `dp * cp * tp` devices, for data, context and tensor parallelism."""
    shape = list(map(whole_number, AXES, (dp, cp, tp)))
    devices = jax.devices() if devices is None else devices
    if (count := math.prod(shape)) > len(devices):
        raise SpecdecError(f"dp × cp × tp needs {count} devices, but there are {len(devices)}")
    return Mesh(np.array(devices[:count]).reshape(shape), AXES)


def _with_all_axes(mesh: Mesh) -> Mesh:
    """A caller's mesh may omit axes, order them otherwise, or mark them explicit."""
    if not isinstance(mesh, Mesh):
        raise SpecdecError(f"mesh must be a Mesh, such as make_mesh gives, got {mesh!r}")
    if unknown := set(mesh.axis_names) - set(AXES):
        raise SpecdecError(f"mesh axes must be among {AXES}, got {sorted(unknown)}")
    order = [mesh.axis_names.index(axis) for axis in AXES if axis in mesh.axis_names]
    shape = [mesh.shape.get(axis, 1) for axis in AXES]
    return Mesh(mesh.devices.transpose(order).reshape(shape), AXES)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a cache is paged and sharded, and which kernels read it.

    Attributes:
        page_size: Tokens a page on each context-parallel rank.
        mesh: Axes among "dp", "cp" and "tp"; None for one device.
        interleave: Consecutive positions that one rank holds; divides `page_size`.
        prefill_split: How a prompt's rows are dealt to the context-parallel ranks.
        implementation: The attention back end; None picks the best that fits.
    """

    page_size: int = 64
    mesh: Mesh | None = None
    interleave: int = 1
    prefill_split: Literal["zigzag", "round_robin"] | None = "zigzag"
    implementation: Any = None

    def __post_init__(self) -> None:
        if self.page_size < 1:
            raise SpecdecError(f"page_size must be at least 1, got {self.page_size}")
        if self.interleave < 1 or self.page_size % self.interleave:
            raise SpecdecError(
                f"the interleave must divide the page size {self.page_size}, got {self.interleave}"
            )
        if self.prefill_split not in ("zigzag", "round_robin", None):
            raise SpecdecError(
                f"prefill_split must be 'zigzag', 'round_robin' or None, got {self.prefill_split!r}"
            )
        if self.mesh is not None:
            object.__setattr__(self, "mesh", _with_all_axes(self.mesh))

    def size(self, axis: str) -> int:
        return 1 if self.mesh is None else self.mesh.shape[axis]

    def axis(self, name: str, *, dividing: int = 0) -> str | None:
        """`name`, if that axis has several ranks and they can share `dividing` things evenly."""
        return name if self.size(name) > 1 and dividing % self.size(name) == 0 else None

    @property
    def page_tokens(self) -> int:
        """Tokens that one page id spans, over all ranks."""
        return self.page_size * self.size("cp")

    @property
    def rows(self) -> P:
        """The sharding of a pass's `[batch, rows, ...]` activations."""
        return P("dp", None)

    @property
    def other_kernels(self) -> Any:
        """Asking for XLA rules out every kernel; naming a kernel binds attention alone."""
        return "xla" if self.implementation == "xla" else None

    def sharding(self, spec: P) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, spec)

    def constrain[T](self, tree: T, spec: P) -> T:
        sharding = self.sharding(spec)
        return tree if sharding is None else jax.lax.with_sharding_constraint(tree, sharding)

    def shard_map(self, local: Callable, in_specs: Any, out_specs: Any) -> Callable:
        """Runs `local` on each device's shards; with no mesh, on the whole arrays."""
        if self.mesh is None:
            return local
        return jax.shard_map(
            local, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

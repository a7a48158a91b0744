"""The static description of how a cache is paged and spread over devices."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import InitVar, dataclass
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from specdec.errors import SpecdecError, whole_number

AXES = ("dp", "cp", "tp")
"""A mesh splits requests; positions and weights; and weights alone."""
MAX_DEVICES = 1024

type Axes = str | tuple[str, ...] | None
"""The mesh axes that split one axis of an array, as a `PartitionSpec` names them."""

_ROLES = dict.fromkeys(("dp", "data", "batch", "replica", "fsdp"), "dp") | dict.fromkeys(
    ("cp", "context", "sequence", "seq", "sp"), "cp"
)


def make_mesh(
    *, dp: int = 1, cp: int = 1, tp: int = 1, devices: Sequence[jax.Device] | None = None
) -> Mesh:
    """A mesh of the first `dp * cp * tp` devices, for data, context and tensor parallelism.

    >>> dict(make_mesh(tp=1).shape)
    {'dp': 1, 'cp': 1, 'tp': 1}
    """
    shape = list(map(whole_number, AXES, (dp, cp, tp)))
    devices = jax.devices() if devices is None else devices
    if (count := math.prod(shape)) > len(devices):
        raise SpecdecError(f"dp × cp × tp needs {count} devices, but there are {len(devices)}")
    return Mesh(np.array(devices[:count]).reshape(shape), AXES)


@contextmanager
def outside_any_mesh() -> Iterator[None]:
    """Leaves a caller's `jax.set_mesh`, which would clash with a layout's own devices."""
    with nullcontext() if jax.sharding.get_mesh().empty else jax.set_mesh(None):
        yield


def _with_our_axes(mesh: Mesh, given: Mapping[str, str]) -> Mesh:
    """A caller's mesh may name its axes otherwise, omit, reorder or repeat them, or mark them."""
    if not isinstance(mesh, Mesh):
        raise SpecdecError(f"mesh must be a Mesh, such as make_mesh gives, got {mesh!r}")
    if not (given.keys() <= set(mesh.axis_names) and set(given.values()) <= set(AXES)):
        raise SpecdecError(
            f"the mesh's axes {mesh.axis_names} must each be mapped to one of {AXES}, got {given}"
        )
    roles = [given.get(name) or _ROLES.get(name, "tp") for name in mesh.axis_names]
    groups = [[index for index, role in enumerate(roles) if role == axis] for axis in AXES]
    shape = [math.prod(mesh.devices.shape[index] for index in group) for group in groups]
    return Mesh(mesh.devices.transpose(*itertools.chain(*groups)).reshape(shape), AXES)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a cache is paged and sharded, and which kernels read it.

    Attributes:
        page_size: Tokens a page on each context-parallel rank.
        cache_dtype: "fp8" keeps tokens' entries as `float8_e4m3fn`; None in the model's type.
        mesh: None for one device.
        axes: Maps the names of the mesh's axes to "dp", "cp" or "tp". Left out, the usual names
            for the first two mean those, and any other means "tp".
        interleave: Consecutive positions that one rank holds; divides `page_size`.
        prefill_split: How a prompt's rows are dealt to the context-parallel ranks, which then each
            need all the weights. With None those ranks split the weights instead.
        implementation: The attention back end; None picks the best that fits.

    >>> Layout(page_size=16).page_tokens
    16
    """

    page_size: int = 64
    cache_dtype: Literal["fp8"] | None = None
    mesh: Mesh | None = None
    axes: InitVar[Mapping[str, str] | None] = None
    interleave: int = 1
    prefill_split: Literal["zigzag", "round_robin"] | None = None
    implementation: Any = None

    def __post_init__(self, axes: Mapping[str, str] | None) -> None:
        if self.page_size < 1:
            raise SpecdecError(f"page_size must be at least 1, got {self.page_size}")
        if self.cache_dtype not in ("fp8", None):
            raise SpecdecError(f"cache_dtype must be 'fp8' or None, got {self.cache_dtype!r}")
        if self.interleave < 1 or self.page_size % self.interleave:
            raise SpecdecError(
                f"the interleave must divide the page size {self.page_size}, got {self.interleave}"
            )
        if self.prefill_split not in ("zigzag", "round_robin", None):
            raise SpecdecError(
                f"prefill_split must be 'zigzag', 'round_robin' or None, got {self.prefill_split!r}"
            )
        if self.mesh is not None:
            object.__setattr__(self, "mesh", _with_our_axes(self.mesh, axes or {}))

    def size(self, axes: Axes) -> int:
        if self.mesh is None or axes is None:
            return 1
        return self.mesh.shape[axes] if isinstance(axes, str) else math.prod(map(self.size, axes))

    def axis(self, name: str, *, dividing: int = 0) -> str | None:
        """`name`, if that axis has several ranks and they can share `dividing` things evenly."""
        return name if self.size(name) > 1 and dividing % self.size(name) == 0 else None

    def split(self, count: int) -> Axes:
        """As many of the axes that split weights as can share `count` things evenly.

        "tp" is the outer one, so the heads of one of its ranks are a run that "cp" splits again.
        """
        return self.with_cp(self.axis("tp", dividing=count), count)

    def with_cp(self, tp: str | None, count: int) -> Axes:
        """`tp`, and "cp" too if it splits weights and can share what `tp` leaves of `count`."""
        if self.prefill_split or not self.axis("cp", dividing=count // self.size(tp)):
            return tp
        return (tp, "cp") if tp else "cp"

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

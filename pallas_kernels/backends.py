"""Which back end runs an operation, and why a faster one does not."""

import contextlib
import dataclasses
import importlib
import re
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, Literal

import jax
from jax.sharding import AbstractDevice

type Implementation = Literal["xla", "mosaic_gpu", "mosaic_mma", "mosaic_tpu"]
type Shaped = jax.Array | jax.ShapeDtypeStruct

_FILES = {"xla": "reference", "mosaic_gpu": "gpu", "mosaic_mma": "mma", "mosaic_tpu": "tpu"}

# For a card that is described but not present, of which JAX knows only the name.
_CAPABILITIES = {
    r"A(100|800|30)": (8, 0),
    r"A(10G?|40)|RTX 30\d\d": (8, 6),
    r"L(4|40S?)|RTX 40\d\d": (8, 9),
    r"G?H(100|200|800|20)": (9, 0),
    r"G?B(200|300)": (10, 0),
    r"RTX 50\d\d": (12, 0),
}


@dataclasses.dataclass(frozen=True)
class Kernels:
    """An operation's folder, and the back ends that it has besides XLA, fastest first."""

    operation: str
    names: tuple[Implementation, ...]

    def module(self, name: Implementation) -> ModuleType:
        """Imported on first use, since Mosaic GPU alone takes half a second to import."""
        return importlib.import_module(f"pallas_kernels.{self.operation}.{_FILES[name]}")


@dataclasses.dataclass(frozen=True)
class Choice:
    """The back end that runs, and the reason each faster one was passed over."""

    name: Implementation
    declined: Mapping[Implementation, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        reasons = "; ".join(f"{name} {reason}" for name, reason in self.declined.items())
        return f"{self.name} ({reasons})" if reasons else self.name


# Part of every jit cache key, so that a recording sees inside functions that were traced before.
_recording = jax.make_user_context()


class _Recording:
    def __init__(self) -> None:
        self.choices: list[tuple[str, Choice]] = []


@contextlib.contextmanager
def record_choices() -> Iterator[list[tuple[str, Choice]]]:
    """Lists the operation and the back end of each call that is traced inside the block."""
    recording = _Recording()
    with _recording(recording):
        yield recording.choices


_only_xla = jax.make_user_context(False)


def only_xla(applies: bool = True) -> contextlib.AbstractContextManager:
    """Inside the block, a call that names no implementation takes XLA's."""
    return _only_xla(applies or _only_xla.value)


def target_device() -> AbstractDevice:
    """The device that the code being traced is meant for.

    That is the current mesh's device, so `jax.sharding.use_abstract_mesh` lets a machine without
    an accelerator lower or interpret that accelerator's kernels. With no mesh it is JAX's default.
    """
    if described := jax.sharding.get_abstract_mesh().abstract_device:
        return described
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    cores = getattr(device, "core_count", None) or getattr(device, "num_cores", None)
    return AbstractDevice(device.device_kind, cores, device.platform)


def present_card() -> Any | None:
    """One of this process's GPUs that is of the target's kind, if there is one."""
    target = target_device()
    if target.platform != "gpu":
        return None
    return next((x for x in jax.local_devices() if x.device_kind == target.device_kind), None)


def compute_capability() -> tuple[int, ...]:
    """The target's, or (0, 0) if it is no NVIDIA card."""
    if card := present_card():
        version = re.fullmatch(r"(\d+)\.(\d+)", card.compute_capability)
        return tuple(map(int, version.groups())) if version else (0, 0)
    kind = target_device().device_kind
    known = (x for name, x in _CAPABILITIES.items() if re.search(rf"\b({name})\b", kind))
    return next(known, (0, 0))


def choose(
    kernels: Kernels,
    implementation: Implementation | None,
    *args: Any,
    **kwargs: Any,
) -> Choice:
    """Picks the first of `kernels` that can serve a call, or else XLA.

    A kernel's module has a function `unsupported(*args, **kwargs)` that returns its objection to
    the call, or None. A named `implementation` is never replaced: if it cannot run, this raises.
    """
    implementation = implementation or ("xla" if _only_xla.value else None)
    choice = _first_that_fits(kernels, implementation, *args, **kwargs)
    if _recording.value:
        _recording.value.choices.append((kernels.operation, choice))
    return choice


def _first_that_fits(
    kernels: Kernels,
    implementation: Implementation | None,
    *args: Any,
    **kwargs: Any,
) -> Choice:
    known = ["xla", *kernels.names]
    if implementation not in (None, *known):
        raise ValueError(f"implementation must be None or one of {known}, not {implementation!r}")
    declined: dict[Implementation, str] = {}
    for name in kernels.names:
        if implementation not in (None, name):
            continue
        reason = _wrong_device(name) or kernels.module(name).unsupported(*args, **kwargs)
        if reason is None:
            return Choice(name, declined)
        if implementation == name:
            raise ValueError(f"implementation {name!r} {reason}")
        declined[name] = reason
    return Choice("xla", declined)


def _wrong_device(name: Implementation) -> str | None:
    device = target_device()
    if name == "mosaic_tpu" and device.platform != "tpu":
        return f"needs a TPU, not {device.device_kind}"
    if name == "mosaic_gpu" and compute_capability() != (9, 0):
        return f"needs a Hopper GPU (compute capability 9.0), not {device.device_kind}"
    if name == "mosaic_mma" and compute_capability() < (8, 0):
        return f"needs an NVIDIA GPU of compute capability 8.0 or more, not {device.device_kind}"
    return None

"""Moves weights between modules and named tensors.

A weight's path is its attributes joined by dots, such as `layers.0.mlp.up_proj.weight`. A format
says how it spells each path. Routed experts are one array here. On disk they are one tensor each,
or stacked with each gate above its up.
"""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from specdec.checkpoints.tensors import Half, Stacked, Tensor
from specdec.errors import CheckpointError
from specdec.layers.moe import PerExpert

type Place = Callable[[str, tuple[int, ...]], jax.sharding.Sharding | None]
"""Given a weight's path and shape, where it goes. None is the default device."""
type Spelling = Callable[[str], str]

_DERIVED = "rotary_emb.inv_freq"  # old checkpoints store this, though the config determines it


def weight_type(dtype: DTypeLike) -> np.dtype:
    supported = ("float32", "bfloat16", "float16")
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in supported:
        raise CheckpointError(f"dtype must be one of {', '.join(supported)}, not {name}")
    return jnp.dtype(name)


def fill[M: nnx.Module](
    build: Callable[..., M],
    tensors: Mapping[str, Tensor],
    *,
    where: object,
    place: Place | None,
    spelling: Spelling = str,
) -> M:
    """Builds `build(rngs=...)` from exactly these tensors, with no compilation.

    Every name and shape is checked before any data is read.
    """
    module = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    weights = _weights(module)
    stored = {path: _stored(spelling(path), weight, tensors) for path, weight in weights.items()}
    expected = {
        name: (stored[path].shape, weight.dtype)
        for path, weight in weights.items()
        for name in stored[path].names
    }
    check_tensors(tensors, expected, where)

    for path, weight in weights.items():
        tensor = stored[path].joined([tensors[name] for name in stored[path].names])
        sharding = None if place is None else place(path, tuple(weight.shape))
        weight.set_value(on_device(tensor, weight.dtype, sharding))
    return module


def check_tensors(
    tensors: Mapping[str, Tensor], expected: Mapping[str, tuple[Any, Any]], where: object
) -> None:
    """`expected` has each tensor's shape and type. Any floating type stands for any other."""
    unknown = {name for name in tensors.keys() - expected.keys() if not name.endswith(_DERIVED)}
    problems = {"missing": expected.keys() - tensors.keys(), "unknown": unknown}
    if found := [f"{kind} {listed(group)}" for kind, group in problems.items() if group]:
        raise CheckpointError(f"{where}: {'; '.join(found)}")
    for name, (shape, dtype) in expected.items():
        tensor = tensors[name]
        if tensor.shape != shape:
            raise CheckpointError(f"{where}: {name} has shape {tensor.shape}, but needs {shape}")
        if jnp.issubdtype(tensor.dtype, jnp.floating) != jnp.issubdtype(dtype, jnp.floating):
            raise CheckpointError(f"{where}: {name} has the unsupported type {tensor.dtype}")


def named_tensors(
    module: nnx.Module,
    dtype: DTypeLike | None = None,
    spelling: Spelling = str,
    stacked: bool = False,
) -> dict[str, np.ndarray]:
    """The reverse of `fill`. With weights on several hosts, every process must call it."""
    tensors: dict[str, np.ndarray] = {}
    for path, weight in _weights(module).items():
        is_router = ".mlp.gate." in path  # rounding it would change which experts run
        value = rounded(path, on_host(weight.get_value()), None if is_router else dtype)
        if stacked:
            tensors[spelling(path)] = value
        else:
            parts = value if isinstance(weight, PerExpert) else [value]
            tensors |= dict(zip(_names(spelling(path), weight), parts, strict=True))
    for experts in [x.removesuffix("gate_proj") for x in tensors if x.endswith(".gate_proj")]:
        halves = [tensors.pop(f"{experts}{half}_proj") for half in ("gate", "up")]
        tensors[f"{experts}gate_up_proj"] = np.concatenate(halves, axis=1)
    return tensors


def rounded(name: str, value: np.ndarray, dtype: DTypeLike | None) -> np.ndarray:
    """A floating tensor in another type, which must be able to hold it."""
    if dtype is None or not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    with np.errstate(over="ignore"):
        result = value.astype(weight_type(dtype))
    if (np.isinf(result) & np.isfinite(value)).any():
        raise CheckpointError(f"{name} has values too large for {result.dtype}")
    return result


def on_host(array: jax.Array | np.ndarray) -> np.ndarray:
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def _weights(module: nnx.Module) -> dict[str, Any]:
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable)
    }


def _names(name: str, weight: nnx.Variable) -> list[str]:
    if not isinstance(weight, PerExpert):
        return [name]
    experts, _, matrix = name.rpartition(".")
    return [f"{experts}.{index}.{matrix}.weight" for index in range(weight.shape[0])]


class _Stored(NamedTuple):
    """The tensors that hold a weight, the shape of each, and how it is made of them."""

    names: list[str]
    shape: tuple[int, ...]
    joined: Callable[[list[Tensor]], Tensor] = itemgetter(0)


def _stored(name: str, weight: nnx.Variable, tensors: Mapping[str, Tensor]) -> _Stored:
    if not isinstance(weight, PerExpert):
        return _Stored([name], tuple(weight.shape))
    (experts, _, matrix), (count, rows, columns) = name.rpartition("."), weight.shape
    gate_up, down = f"{experts}.gate_up_proj", f"{experts}.down_proj"
    if gate_up not in tensors and down not in tensors:
        return _Stored(_names(name, weight), (rows, columns), Stacked)
    if name == down:
        return _Stored([down], (count, rows, columns))
    is_up = matrix == "up_proj"
    return _Stored([gate_up], (count, 2 * rows, columns), lambda parts: Half(parts[0], is_up))


def listed(names: set[str], shown: int = 4) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return f"tensor{'s' * (len(names) > 1)} {', '.join(sorted(names)[:shown])}{more}"


def on_device(tensor: Tensor, dtype: np.dtype, sharding: jax.sharding.Sharding | None) -> Any:
    def read(index: Any) -> np.ndarray:
        # Always a copy: on CPU, JAX may adopt the buffer, and the file behind it can change.
        return np.array(tensor[index], dtype, order="C")

    if sharding is None:
        return jax.device_put(read((slice(None),) * len(tensor.shape)))
    return jax.make_array_from_callback(tensor.shape, sharding, read)

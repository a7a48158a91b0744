"""Moves weights between modules and named tensors.

A weight's path is its attributes joined by dots, such as `layers.0.mlp.up_proj.weight`. A format
says how it spells each path. Routed experts are one array here. On disk they are one tensor each,
or stacked with each gate above its up. A matrix that is stored quantised stays so.
"""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from pallas_kernels import QuantizedMatrix
from pallas_kernels.quantized import Element, Matrix
from pallas_kernels.rounding import Scheme, quantize
from specdec.checkpoints.quantized import ACTIVATION_SCALE, Quantized, joined
from specdec.checkpoints.tensors import Half, Stacked, Tensor, Transposed, whole
from specdec.errors import CheckpointError
from specdec.layers.moe import PerExpert, TurnedStack
from specdec.layers.quantization import is_worth_rounding, matrices, widen
from specdec.parallel.layout import outside_any_mesh
from specdec.parallel.matrices import divided, input_ranks, put_matrix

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


@outside_any_mesh()
def fill[M: nnx.Module](
    build: Callable[..., M],
    tensors: Mapping[str, Tensor],
    *,
    where: object,
    place: Place | None,
    spelling: Spelling = str,
    scheme: Scheme | None = None,
) -> M:
    """Builds `build(rngs=...)` from exactly these tensors. Only quantised ones compile anything.

    Every name and shape is checked before any data is read. With a `scheme`, the matrices that are
    not stored quantised are rounded to it, one at a time.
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

    multiplied = matrices(module)
    for path, weight in weights.items():
        tensor = joined([tensors[name] for name in stored[path].names], stored[path].join)
        sharding = None if place is None else place(path, tuple(weight.shape))
        if path in multiplied and isinstance(tensor, Quantized):
            value = _packed_on_device(tensor, sharding).astype(weight.dtype)
        else:
            value = on_device(tensor, weight.dtype, sharding)
            if scheme and path in multiplied and is_worth_rounding(value):
                value = jax.block_until_ready(put_matrix(quantize(value, scheme), sharding))
        weight.set_value(value)
    return module


def gathered(module: nnx.Module, tensors: Mapping[str, Any], spelling: Spelling) -> dict[str, Any]:
    """The weights that some arrays hold, by path. Those that make no weight keep their names."""
    found, used = {}, set[str]()
    for path, weight in _weights(module).items():
        stored = _stored(spelling(path), weight, tensors)
        if any(name in tensors for name in stored.names):
            given = {name: tensors[name] for name in stored.names if name in tensors}
            check_tensors(given, dict.fromkeys(stored.names, (stored.shape, weight.dtype)), path)
            found[path] = whole(stored.join(list(given.values())))
            used |= given.keys()
    return found | {name: x for name, x in tensors.items() if name not in used}


def check_tensors(
    tensors: Mapping[str, Tensor], expected: Mapping[str, tuple[Any, Any]], where: object
) -> None:
    """`expected` has each tensor's shape and type. Floats of 16 bits or more stand for any."""
    spare = (name for name in tensors.keys() - expected.keys() if not name.endswith(_DERIVED))
    unknown = {name for name in spare if not re.fullmatch(ACTIVATION_SCALE, name)}
    problems = {"missing": expected.keys() - tensors.keys(), "unknown": unknown}
    if found := [f"{kind} {listed(group)}" for kind, group in problems.items() if group]:
        raise CheckpointError(f"{where}: {'; '.join(found)}")
    for name, (shape, dtype) in expected.items():
        tensor = tensors[name]
        if tensor.shape != shape:
            raise CheckpointError(f"{where}: {name} has shape {tensor.shape}, but needs {shape}")
        is_float = jnp.issubdtype(tensor.dtype, jnp.floating)
        lacks_scale = is_float and tensor.dtype.itemsize == 1 and tensor.dtype != dtype
        if lacks_scale or is_float != jnp.issubdtype(dtype, jnp.floating):
            raise CheckpointError(f"{where}: {name} has the unsupported type {tensor.dtype}")


def named_tensors(
    module: nnx.Module,
    dtype: DTypeLike | None = None,
    spelling: Spelling = str,
    stacked: bool = False,
) -> dict[str, np.ndarray]:
    """The reverse of `fill`, but widened. With weights on several hosts, all must call it."""
    tensors: dict[str, np.ndarray] = {}
    for path, weight in _weights(module).items():
        # Rounding a router would change which experts run.
        is_router = ".mlp.gate." in path or ".mlp.router." in path
        value = rounded(path, on_host(weight.get_value()), None if is_router else dtype)
        if isinstance(weight, TurnedStack):
            tensors[spelling(path)] = value.swapaxes(1, 2)
        elif stacked:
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


def on_host(array: Matrix | np.ndarray) -> np.ndarray:
    array = widen(array) if isinstance(array, QuantizedMatrix) else array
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
    join: Callable[[list[Tensor]], Tensor] = itemgetter(0)


def _stored(name: str, weight: nnx.Variable, tensors: Mapping[str, Tensor]) -> _Stored:
    if not isinstance(weight, PerExpert):
        return _Stored([name], tuple(weight.shape))
    (experts, _, matrix), (count, rows, columns) = name.rpartition("."), weight.shape
    if isinstance(weight, TurnedStack):
        if isinstance(tensors.get(name), Quantized):
            return _Stored([name], (count, rows, columns))
        return _Stored([name], (count, columns, rows), lambda parts: Transposed(parts[0]))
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


def _packed_on_device(tensor: Quantized, sharding: jax.sharding.Sharding | None) -> Any:
    """Each rank reads its own codes and scales, and packs them as the kernels want them."""
    named = sharding if isinstance(sharding, NamedSharding) else None
    ndim, by_output = len(tensor.shape), sharding
    if named is not None:
        by_output = named.update(spec=jax.P(*named.spec[: ndim - 1]))
        if (ranks := input_ranks(named.mesh, named.spec, ndim)) > 1:
            tensor = tensor.in_groups_of(math.gcd(tensor.group, tensor.shape[-1] // ranks))
    parts = (tensor.codes, sharding), (tensor.scales, sharding), (tensor.output_scales, by_output)
    arrays = [None if x is None else on_device(x, x.dtype, where) for x, where in parts]
    # Waiting lets go of the unpacked codes before the next weight's are read.
    return jax.block_until_ready(_packed(arrays, tensor.element, tensor.group, named))


@partial(jax.jit, static_argnums=(1, 2, 3))
def _packed(arrays: list[Any], element: Element, group: int, named: NamedSharding | None) -> Any:
    def pack(codes: Any, scales: Any, output_scales: Any) -> QuantizedMatrix:
        return QuantizedMatrix.from_codes(element, codes, scales, group, None, output_scales)

    if named is None:
        return pack(*arrays)
    mesh, spec = named.mesh, named.spec
    whole = (None if x is None else jnp.zeros(x.shape, x.dtype) for x in arrays)
    specs = divided(pack(*whole), mesh, spec)[1]
    given = spec, spec, jax.P(*spec[: arrays[0].ndim - 1])
    return jax.shard_map(pack, mesh=mesh, in_specs=given, out_specs=specs)(*arrays)

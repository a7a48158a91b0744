"""A drafter of any class, as its arrays by name. A file never says what code to run."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specdec.checkpoints.reading import Reading
from specdec.checkpoints.tensors import whole
from specdec.checkpoints.weights import Place, check_tensors, on_device, on_host, rounded
from specdec.drafters.base import Drafter
from specdec.families.target import TargetConfig
from specdec.layers.quantization import dequantized

ARCHITECTURE = "SpecdecOwnDrafter"


def write(drafter: Drafter, target: TargetConfig) -> dict[str, Any]:
    return {
        "architectures": [ARCHITECTURE],
        "class_name": type(drafter).__name__,
        "taps": [int(tap) for tap in drafter.taps],
        "vocab_size": target.vocab_size,
        "target_hidden_size": target.hidden,
    }


def tensors(drafter: Drafter, dtype: DTypeLike | None) -> dict[str, np.ndarray]:
    """Every array, be it a parameter, another variable or a random key."""
    named = _named(dequantized(nnx.state(drafter)))
    return {name: rounded(name, on_host(_plain(x)), dtype) for name, x in named.items()}


def check(reading: Reading, like: Drafter | None) -> None:
    config = reading.config
    name = config.text("class_name")
    if like is None:
        raise config.error(
            f"this holds the weights of a class named {name!r}: "
            "pass one to load_drafter as like=, and give the result to the engine"
        )
    reading.expect("vocabulary size", config.size("vocab_size"), reading.target.vocab_size)
    reading.expect("hidden size", config.size("target_hidden_size"), reading.target.hidden)
    if (taps := config.counts("taps", least=-1)) != tuple(like.taps):
        raise config.error(f"the drafter was saved with taps {taps}, but like has {like.taps}")
    reading.notes.append(f"{type(like).__name__}, with the weights saved from {name!r}")


def filled[D: Drafter](like: D, reading: Reading, where: object, place: Place | None) -> D:
    """A copy of `like` that holds the stored arrays, in the types of its own."""
    graph, state = nnx.split(like)
    named = _named(state)
    shapes = {name: jax.eval_shape(_plain, x) for name, x in named.items()}
    check_tensors(reading.tensors, {n: (x.shape, x.dtype) for n, x in shapes.items()}, where)

    def read(name: str, old: Any) -> Any:
        tensor = reading.tensors[name]
        if isinstance(old, np.ndarray | np.generic):
            return np.array(whole(tensor), old.dtype)
        if isinstance(old, int | float):
            return whole(tensor).item()
        new = on_device(tensor, shapes[name].dtype, place(name, tensor.shape) if place else None)
        return jax.random.wrap_key_data(new, dtype=old.dtype) if _is_key(old) else new

    leaves = [read(name, old) for name, old in named.items()]
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), leaves))


def _named(state: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf

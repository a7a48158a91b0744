"""New weights, in the forms in which learners hold them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specdec.checkpoints.target import by_path
from specdec.checkpoints.weights import listed
from specdec.errors import SpecdecError
from specdec.families.target import Target
from specdec.parallel.matrices import is_quantized

type Update[M] = M | nnx.State | Mapping[str, Any]
"""A whole model, or some of its weights: by their paths, or by their published names."""


def updated[M](model: M, new: Update[M]) -> M:
    """A model with the weights that `new` has, and the rest of its own."""
    if not isinstance(new, Mapping):
        return new
    own, given = _named(model), _named(new)
    for name, x in given.items():
        if not (isinstance(x, jax.Array | np.ndarray) or is_quantized(x)):
            raise SpecdecError(f"{name} must be a JAX or NumPy array, got a {type(x).__name__}")
    if isinstance(model, Target) and not isinstance(new, nnx.State):
        given = by_path(model, given)
    if not given:
        raise SpecdecError("the update holds no weights")
    if unknown := given.keys() - own.keys():
        raise SpecdecError(f"{type(model).__name__} has no {listed(unknown)}")
    for name, x in given.items():
        if _kind(x) != _kind(own[name]):
            raise SpecdecError(f"{name} must be {_kind(own[name])}, got {_kind(x)}")
    return jax.tree.unflatten(jax.tree.structure(model, is_quantized), (own | given).values())


def _named(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): x
        for path, x in jax.tree.leaves_with_path(tree, is_quantized)
    }


def _kind(x: Any) -> str:
    """Any floating type stands for any other."""
    return f"{'float' if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype}{list(x.shape)}"

"""Which of a model's weights may be quantised, and whole models from one form to the other."""

from typing import Any

import jax
from flax import nnx

from pallas_kernels import QuantizedMatrix
from pallas_kernels.rounding import SCHEMES, Scheme, quantize, scheme_of
from specdec.errors import SpecdecError
from specdec.layers.linear import Linear
from specdec.layers.moe import PerExpert
from specdec.parallel.matrices import is_quantized

_NARROW = 32
"""A matrix with this many inputs for each output is left alone: it is small, and usually a gate."""


def check_scheme(scheme: Scheme | None, name: str = "quantize") -> None:
    if scheme not in (None, *SCHEMES):
        raise SpecdecError(f"{name} must be None or one of {', '.join(SCHEMES)}, got {scheme!r}")


def matrices(model: nnx.Module) -> dict[str, nnx.Variable]:
    """By path, the weights that are only ever multiplied by, and so can stay quantised.

    A router's is not among them, since rounding it changes which experts run.
    """
    found: dict[str, nnx.Variable] = {}
    for path, node in nnx.iter_graph(model):
        if isinstance(node, Linear) and "router" not in path:
            found[".".join(map(str, (*path, "weight")))] = node.weight
        elif isinstance(node, PerExpert):
            found[".".join(map(str, path))] = node
    return found


def schemes_in(model: nnx.Module) -> list[Scheme]:
    """The kinds of quantised weight that it holds."""
    return sorted({scheme_of(x) for x in jax.tree.leaves(model, is_quantized) if is_quantized(x)})


def is_worth_rounding(weight: Any) -> bool:
    *_, outputs, inputs = weight.shape
    return not is_quantized(weight) and _NARROW * outputs > inputs


def quantized[M: nnx.Module](model: M, scheme: Scheme) -> M:
    """A copy whose linear layers and experts are rounded to `scheme`, unless they are already.

    >>> from specdec.testing import tiny_target
    >>> quantized(tiny_target(), "int4").layers[0].mlp.up_proj.weight.element
    'int4'
    """
    check_scheme(scheme, "scheme")
    model = jax.tree.map(lambda x: x, model)
    for weight in matrices(model).values():
        if is_worth_rounding(value := weight.get_value()):
            weight.set_value(quantize(value, scheme))
    return model


def dequantized[M](model: M) -> M:
    """A copy with every quantised weight widened to the model's type, so that it can be trained.

    >>> from specdec.testing import tiny_target
    >>> dequantized(quantized(tiny_target(), "int4")).layers[0].mlp.up_proj.weight[0, 0].dtype
    dtype('float32')
    """
    return jax.tree.map(lambda x: widen(x) if is_quantized(x) else x, model, is_leaf=is_quantized)


@jax.jit
def widen(matrix: QuantizedMatrix) -> jax.Array:
    return matrix.dequantize(matrix.dtype)


def held_like(new: Any, old: Any) -> Any:
    """A new weight in the type of an old one, and quantised as that is."""
    if not is_quantized(old):
        return (widen(new) if is_quantized(new) else new).astype(old.dtype)
    return (new if is_quantized(new) else quantize(new.astype(old.dtype), old)).astype(old.dtype)

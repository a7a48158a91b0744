"""Checks the jaxtyping annotations of every function that the tests call, as JAX traces it.

Only arrays are checked, NumPy's as JAX's: the other types are mypy's business.
"""

import functools
import inspect
import typing

from jaxtyping import AbstractArray

PACKAGES = [
    f"specdec.{name}"
    for name in ("round", "policy", "drafters", "families", "layers", "memory", "parallel")
]


@functools.cache
def _for_any_array(annotation):
    return annotation.dtype[typing.Any, annotation.dim_str]


def _check(value, annotation, where):
    if isinstance(annotation, typing.TypeAliasType):
        _check(value, annotation.__value__, where)
    elif inspect.isclass(annotation) and issubclass(annotation, AbstractArray):
        if hasattr(value, "shape") and not isinstance(value, _for_any_array(annotation)):
            raise TypeError(f"{where} is {value.dtype}{list(value.shape)}, not {annotation}")
    elif typing.get_origin(annotation) is tuple and isinstance(value, tuple):
        parts = typing.get_args(annotation)
        for one, part in zip(
            value, parts[:1] * len(value) if ... in parts else parts, strict=False
        ):
            _check(one, part, where)


def checked(function):
    """A type checker for jaxtyping's import hook, which keeps each call's sizes by name."""
    if function.__name__ == "__init__":  # JAX rebuilds a pytree around stacks and single rows too
        return function
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args, **keywords):
        for name, value in signature.bind(*args, **keywords).arguments.items():
            _check(value, signature.parameters[name].annotation, name)
        result = function(*args, **keywords)
        _check(result, signature.return_annotation, "the result")
        return result

    return call

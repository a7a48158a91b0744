"""Matrices as checkpoints store them: `[out, in]`, under the name `weight`, perhaps quantised."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import QuantizedMatrix, dequantize, thin_matmul
from pallas_kernels.backends import target_device
from pallas_kernels.products import einsum
from pallas_kernels.quantized import Matrix
from pallas_kernels.rounding import Scheme, scheme_of
from pallas_kernels.widening import is_whole
from specdec.layers.norms import RMSNorm
from specdec.layers.thin import Split, by_kernel
from specdec.parallel.layout import Layout

_FEW_ROWS = 48


def project(
    x: Float[Array, "... inputs"],
    weight: Float[Array, "out inputs"] | QuantizedMatrix,
    dtype: DTypeLike | None = None,
) -> Float[Array, "... out"]:
    """`x @ weight.T`, in `dtype` or else the weight's."""
    x, count = x.astype(weight.dtype), math.prod(x.shape[:-1])
    if isinstance(weight, QuantizedMatrix) and is_whole(weight):
        return thin_matmul(x.reshape(count, -1), [weight], dtype=dtype).reshape(*x.shape[:-1], -1)
    x, weight = widened(x, weight)
    if count == 1 and dtype not in (None, x.dtype) and target_device().platform == "gpu":
        # For one row cuBLAS has no product with a wider result, so XLA would widen the weight.
        rows = jax.lax.optimization_barrier(jnp.tile(x.reshape(1, -1), (8, 1)))
        return einsum("ri,oi->ro", rows, weight, dtype)[0].reshape(*x.shape[:-1], -1)
    if count > _FEW_ROWS or target_device().platform != "cpu":
        return einsum("...i,oi->...o", x, weight, dtype)
    # A CPU repacks a product's right operand, which for a few rows costs more than the product.
    # So the weight goes on the left, against whole vectors of rows, and the barrier keeps it there.
    # Up to four rows are faster unpadded, but not in bfloat16, where one row widens the weight.
    spare = -count % 8 if count > 4 or x.dtype == jnp.bfloat16 else 0
    rows = jnp.pad(x.reshape(count, -1), ((0, spare), (0, 0)))
    out = jax.lax.optimization_barrier(einsum("oi,ri->or", weight, rows, dtype))
    return out.T[:count].reshape(*x.shape[:-1], -1)


def widened(x: Array, weight: Matrix) -> tuple[Array, Array]:
    """`x`, and the weight as an array for a product with it, which must use the `x` given back.

    Tying the two keeps XLA from widening every layer at once, or ahead of the decode loop.
    """
    if not isinstance(weight, QuantizedMatrix):
        return x, weight
    x, tied = jax.lax.optimization_barrier((x, weight))
    return x, dequantize(tied, weight.dtype)


def random_matrix(shape: tuple[int, ...], rngs: nnx.Rngs, dtype: DTypeLike) -> Array:
    return 0.02 * jax.random.normal(rngs.params(), shape, dtype)


class Linear(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = False, rngs: nnx.Rngs, dtype: DTypeLike
    ):
        self.weight = nnx.Param(random_matrix((outputs, inputs), rngs, dtype))
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    @classmethod
    def of(cls, weight: Matrix) -> Self:
        """A layer with this weight, and no bias."""
        linear = jax.eval_shape(lambda: cls(1, 1, rngs=nnx.Rngs(0), dtype=weight.dtype))
        linear.weight = nnx.Param(weight)
        return linear

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return self.biased(project(x, self.weight[...]))

    def biased(self, y: Float[Array, "... outputs"]) -> Float[Array, "... outputs"]:
        return y if self.bias is None else y + self.bias[...]


def project_each(
    x: Float[Array, "... inputs"],
    layout: Layout,
    *linears: Linear,
    norm: RMSNorm | None = None,
    ahead: Sequence[Linear] = (),
    split: Split = "outputs",
) -> list[Array]:
    """`linear(norm(x))` for each, in one launch for neighbours of one format where a kernel can.

    Here and below, `ahead` are the layers that run next, whose weights that kernel starts to fetch.
    """
    runs = [list(run) for _, run in itertools.groupby(linears, _scheme)]
    if len(runs) > 1:
        pairs = zip(runs, [*runs[1:], ahead], strict=True)
        each = partial(project_each, x, layout, norm=norm, split=split)
        return [y for run, then in pairs for y in each(*run, ahead=then)]
    products = by_kernel(x, layout, _weights(linears), split, _weights(ahead), norm=norm)
    if products is None:
        x = x if norm is None else norm(x)
        return [linear(x) for linear in linears]
    return [linear.biased(y) for linear, y in zip(linears, products, strict=True)]


def _scheme(linear: Linear) -> Scheme | None:
    return scheme_of(weight) if isinstance(weight := linear.weight[...], QuantizedMatrix) else None


def project_onto(
    residual: Array | None, x: Array, layout: Layout, linear: Linear, ahead: Sequence[Linear] = ()
) -> Array:
    """`residual + linear(x)`."""
    if out := by_kernel(
        x, layout, _weights([linear]), "inputs", _weights(ahead), residual=residual
    ):
        return linear.biased(out[0])
    return linear(x) if residual is None else residual + linear(x)


def swiglu(
    x: Float[Array, "... inputs"],
    layout: Layout,
    gate: Linear,
    up: Linear,
    norm: RMSNorm | None = None,
    ahead: Sequence[Linear] = (),
) -> Array:
    if gate.bias is None:
        both = _weights([gate, up])
        if out := by_kernel(x, layout, both, "outputs", _weights(ahead), norm=norm, gated=True):
            return out[0]
    x = x if norm is None else norm(x)
    return jax.nn.silu(gate(x)) * up(x)


def _weights(linears: Sequence[Linear]) -> list[Matrix]:
    return [linear.weight[...] for linear in linears]


class Embedding(nnx.Module):
    def __init__(self, vocab_size: int, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        self.weight = nnx.Param(random_matrix((vocab_size, hidden), rngs, dtype))

    def __call__(self, tokens: Int[Array, "..."]) -> Float[Array, "... hidden"]:
        return jnp.take(self.weight[...], tokens, axis=0, mode="clip")

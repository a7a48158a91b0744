"""Matrices as checkpoints store them: `[out, in]`, under the name `weight`, perhaps quantised."""

import itertools
import math
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import QuantizedMatrix, dequantize, thin_matmul, thin_matmul_implementation
from pallas_kernels.backends import target_device
from pallas_kernels.products import einsum
from pallas_kernels.quantized import Matrix
from pallas_kernels.rounding import Scheme, scheme_of
from pallas_kernels.widening import is_whole
from specdec.layers.norms import LayerNorm, RMSNorm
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
) -> list[Array]:
    """`linear(norm(x))` for each, in one launch for neighbours of one format where a kernel can.

    Here and below, `ahead` are the layers that run next, whose weights that kernel starts to fetch.
    """
    runs = [list(run) for _, run in itertools.groupby(linears, _scheme)]
    if len(runs) > 1:
        pairs = zip(runs, [*runs[1:], ahead], strict=True)
        return [
            y for run, then in pairs for y in project_each(x, layout, *run, norm=norm, ahead=then)
        ]
    joined = _by_kernel(x, layout, linears, ahead, norm=norm)
    if joined is None:
        x = x if norm is None else norm(x)
        return [linear(x) for linear in linears]
    ends = itertools.accumulate(linear.weight.shape[0] for linear in linears[:-1])
    parts = zip(linears, jnp.split(joined, list(ends), axis=-1), strict=True)
    return [linear.biased(part) for linear, part in parts]


def _scheme(linear: Linear) -> Scheme | None:
    return scheme_of(weight) if isinstance(weight := linear.weight[...], QuantizedMatrix) else None


def project_onto(
    residual: Array | None, x: Array, layout: Layout, linear: Linear, ahead: Sequence[Linear] = ()
) -> Array:
    """`residual + linear(x)`."""
    out = _by_kernel(x, layout, [linear], ahead, residual=residual)
    if out is not None:
        return linear.biased(out)
    return linear(x) if residual is None else residual + linear(x)


def swiglu(
    x: Float[Array, "... inputs"],
    layout: Layout,
    gate: Linear,
    up: Linear,
    norm: RMSNorm | None = None,
    ahead: Sequence[Linear] = (),
) -> Array:
    out = (
        None
        if gate.bias is not None
        else _by_kernel(x, layout, (gate, up), ahead, norm=norm, gated=True)
    )
    if out is not None:
        return out
    x = x if norm is None else norm(x)
    return jax.nn.silu(gate(x)) * up(x)


def _by_kernel(
    x: Array,
    layout: Layout,
    linears: Sequence[Linear],
    ahead: Sequence[Linear],
    *,
    norm: RMSNorm | None = None,
    gated: bool = False,
    residual: Array | None = None,
) -> Array | None:
    """None if no kernel fits. XLA does best with each product apart, in the shape of `x`."""
    matrices = [linear.weight[...] for linear in linears]
    rows = jax.ShapeDtypeStruct((math.prod(x.shape[:-1]), x.shape[-1]), matrices[0].dtype)
    choice = thin_matmul_implementation(rows, matrices, implementation=layout.other_kernels)
    if choice.name == "xla":
        return None
    if isinstance(norm, LayerNorm):
        x, norm = norm(x), None
    out = thin_matmul(
        x.astype(rows.dtype).reshape(rows.shape),
        matrices,
        norm=None if norm is None else (norm.weight[...], norm.eps),
        norm_offset=0.0 if norm is None else norm.offset,
        gated=gated,
        residual=None if residual is None else residual.reshape(rows.shape[0], -1),
        ahead=[linear.weight[...] for linear in ahead],
        dtype=None if residual is None else residual.dtype,
    )
    return out.reshape(*x.shape[:-1], -1)


class Embedding(nnx.Module):
    def __init__(self, vocab_size: int, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        self.weight = nnx.Param(random_matrix((vocab_size, hidden), rngs, dtype))

    def __call__(self, tokens: Int[Array, "..."]) -> Float[Array, "... hidden"]:
        return jnp.take(self.weight[...], tokens, axis=0, mode="clip")

"""Random checkpoint tensors in each quantised format, with the weights that they stand for."""

import jax.numpy as jnp
import numpy as np

from pallas_kernels import QuantizedMatrix

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = jnp.float8_e4m3fn
FORMATS = ["fp8 tensor", "fp8 channel", "fp8 block", "int4", "int4 zeros", "mxfp4", "nvfp4"]


def takes_quantized(backend):
    """The Hopper kernel, and XLA in float32, where it is exact."""
    return backend.implementation == "mosaic_gpu" or backend.dtype == jnp.float32


def random_matrix(name, shape, rng, dtype=None):
    """A `QuantizedMatrix` and its weights in float64, which are about as large as a layer's."""
    *stack, outputs, inputs = shape
    size = inputs**-0.5
    if name == "16 bits":  # Not quantised, but of `dtype`.
        return 2 * [(size * rng.normal(size=shape)).astype(dtype)]

    def scales(size, stored, *shape):
        return (size * rng.uniform(0.5, 2, (*stack, *shape))).astype(stored)

    def spread(grouped, group):
        return np.repeat(grouped.astype(float), group, axis=-1)[..., :inputs]

    if name.startswith("fp8"):
        codes = rng.integers(127, size=shape) + 128 * rng.integers(2, size=shape)  # All but NaN.
        weight = codes.astype(np.uint8).view(E4M3)
        if name == "fp8 block":
            scale = scales(size / 100, np.float32, -(-outputs // 128), -(-inputs // 128))
            each = np.repeat(spread(scale, 128), 128, axis=-2)[..., :outputs, :]
            return QuantizedMatrix.fp8(weight, scale, (128, 128)), weight.astype(float) * each
        scale = scales(size / 100, np.float32, outputs if name == "fp8 channel" else 1, 1)
        return QuantizedMatrix.fp8(weight, scale), weight.astype(float) * scale

    codes = rng.integers(16, size=shape, dtype=np.uint8)
    packed = codes[..., ::2] | codes[..., 1::2] << 4
    match name:
        case "int4":
            scale = scales(size / 5, jnp.bfloat16, outputs, -(-inputs // 128))
            return QuantizedMatrix.int4(packed, scale, 128), (codes - 8.0) * spread(scale, 128)
        case "int4 zeros":
            scale = scales(size / 5, np.float16, outputs, -(-inputs // 32))
            zeros = rng.integers(16, size=scale.shape, dtype=np.uint8)
            weights = (codes - spread(zeros, 32)) * spread(scale, 32)
            return QuantizedMatrix.int4(packed, scale, 32, zeros), weights
        case "mxfp4":
            powers = rng.integers(119, 123, (*stack, outputs, -(-inputs // 32)), np.uint8)
            weights = E2M1[codes] * 2 ** (spread(powers, 32) - 127)
            return QuantizedMatrix.mxfp4(packed, powers), weights
        case "nvfp4":
            scale = scales(100, E4M3, outputs, -(-inputs // 16))
            whole = scales(size / 300, np.float32, 1, 1)
            weights = E2M1[codes] * spread(scale, 16) * whole
            return QuantizedMatrix.nvfp4(packed, scale, whole), weights

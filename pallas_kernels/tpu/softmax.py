"""An online softmax whose state lives in vector memory."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float

from pallas_kernels.tpu.chip import Ref, matmul


class Softmax(NamedTuple):
    """Each row's highest score, sum of weights and weighted sum of values so far."""

    peak: Ref
    total: Ref
    acc: Ref

    @classmethod
    def scratch(cls, *rows: int, width: int) -> Self:
        return cls(*(pltpu.VMEM((*rows, columns), jnp.float32) for columns in (1, 1, width)))

    def head(self, index: int) -> "Softmax":
        return Softmax(*(ref.at[index] for ref in self))

    def reset(self) -> None:
        # The peak starts finite so that a row without keys never computes inf - inf.
        for ref, value in zip(self, (float(jnp.finfo(jnp.float32).min), 0, 0), strict=True):
            ref[...] = jnp.full(ref.shape, value, jnp.float32)

    def absorb(
        self,
        q: Float[Array, "rows width"],
        keys: Float[Array, "keys width"],
        values: Float[Array, "keys value_width"],
        seen: Bool[Array, "#rows keys"],
        scale: float,
    ) -> None:
        """Adds a block of keys. Those not `seen` may be NaN, but their values must be finite."""
        scores = jnp.where(seen, matmul(q, keys, transpose=True) * scale, -jnp.inf)
        old_peak = self.peak[...]
        peak = jnp.maximum(old_peak, scores.max(axis=1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        self.peak[...] = peak
        self.total[...] = decay * self.total[...] + weights.sum(axis=1, keepdims=True)
        self.acc[...] = decay * self.acc[...] + matmul(weights.astype(values.dtype), values)

    def finish(self, out: Ref, lse: Ref) -> None:
        """A row that saw no key gives 0 and -inf."""
        total = self.total[...]
        out[...] = (self.acc[...] * (1 / jnp.where(total == 0, 1, total))).astype(out.dtype)
        lse[...] = self.peak[...] + jnp.log(total)

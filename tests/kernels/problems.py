"""Untidy attention problems, and their answers in float64."""

import dataclasses

import jax.numpy as jnp
import numpy as np

import pallas_kernels


@dataclasses.dataclass(frozen=True)
class Heads:
    """MLA if `value_width` is given, else GQA."""

    heads: int
    kv_heads: int
    width: int
    value_width: int | None = None

    def __str__(self):
        return f"{'mla' if self.value_width else 'gqa'}-{self.heads}-{self.kv_heads}-{self.width}"


def mla(heads):
    return Heads(heads, 1, 576, 512)


FP8 = jnp.float8_e4m3fn
SMOLLM2 = Heads(9, 3, 64)
QWEN3 = Heads(32, 8, 128)


@dataclasses.dataclass
class Problem:
    shape: Heads
    q: np.ndarray
    pools: list[np.ndarray]
    table: np.ndarray
    limits: np.ndarray
    starts: np.ndarray | None

    @property
    def scale(self):
        return 2 * self.shape.width**-0.5

    def attend(self, q, pools, table, limits, starts, implementation=None):
        options = {"scale": self.scale, "key_starts": starts, "implementation": implementation}
        if width := self.shape.value_width:
            return pallas_kernels.paged_mla(q, *pools, table, limits, value_width=width, **options)
        return pallas_kernels.paged_gqa(q, *pools, table, limits, **options)

    @property
    def arguments(self):
        return self.q, self.pools, self.table, self.limits, self.starts

    def expected(self):
        """Row by row, reading nothing but the slots that the row may see."""
        shape, page_size = self.shape, self.pools[0].shape[1]
        width = shape.value_width or shape.width
        out, lse = np.zeros((*self.q.shape[:3], width)), np.full(self.q.shape[:3], -np.inf)
        for b, j in np.ndindex(self.limits.shape):
            seen = np.arange(0 if self.starts is None else self.starts[b, j], self.limits[b, j])
            if not len(seen):
                continue
            slots = self.table[b, seen // page_size], seen % page_size
            read = [pool[slots].astype(float) for pool in self.pools]
            read = [x.reshape(len(seen), shape.kv_heads, -1).swapaxes(0, 1) for x in read]
            q = self.q[b, j].astype(float).reshape(shape.kv_heads, -1, shape.width)
            scores = q @ read[0].swapaxes(1, 2) * self.scale
            total = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
            out[b, j] = (np.exp(scores - total) @ read[-1][..., :width]).reshape(-1, width)
            lse[b, j] = total.ravel()
        return out, lse

    def check(self, backend):
        with backend.context():
            result = self.attend(*self.arguments, backend.implementation)
        self.check_result(result, backend.tolerance)

    def check_result(self, result, tolerance):
        assert (result[0].dtype, result[1].dtype) == (self.q.dtype, jnp.float32)
        out, lse = (np.asarray(x).astype(float) for x in result)
        expected_out, expected_lse = self.expected()
        assert out.shape == expected_out.shape
        # Query by query, so that one wrong row cannot hide, and an empty one must be exactly 0.
        error = np.linalg.norm(out - expected_out, axis=(2, 3))
        allowed = tolerance * np.linalg.norm(expected_out, axis=(2, 3))
        assert (error <= allowed).all(), (error, allowed)
        np.testing.assert_allclose(lse, expected_lse, rtol=1e-5, atol=1e-4)


def make_problem(
    shape, limits, dtype, *, cache=None, starts=None, page_size=64, max_pages=8, pages=None
):
    """Shuffled pages, NaN in every slot outside a request's span, and junk in the table's tail.

    The first request ends in the pool's last page, which is also where a -1 would wrap to.
    """
    rng = np.random.default_rng(0)
    limits = np.array(limits, np.int32)
    starts = None if starts is None else np.array(starts, np.int32)
    batch = len(limits)
    pages = pages or batch * max_pages + 1
    unused = [*rng.permutation(pages - 1), pages - 1]
    table = rng.choice([-1, pages, 2**30], (batch, max_pages)).astype(np.int32)
    slot_width = shape.kv_heads * shape.width
    count = 1 if shape.value_width else 2
    pools = [np.full((pages, page_size, slot_width), np.nan, cache or dtype) for _ in range(count)]
    for b in range(batch):
        first = np.zeros_like(limits[b]) if starts is None else starts[b]
        if not (live := first < limits[b]).any():
            continue
        span = np.arange(first[live].min(), limits[b][live].max())
        for index in np.unique(span // page_size)[::-1]:
            table[b, index] = unused.pop()
        for pool in pools:
            slots = table[b, span // page_size], span % page_size
            pool[slots] = rng.standard_normal((len(span), slot_width), np.float32)
    q = rng.standard_normal((*limits.shape, shape.heads, shape.width)).astype(dtype)
    return Problem(shape, q, pools, table, limits, starts)


def causal(lengths, queries):
    """The limits of each request's last `queries` tokens."""
    return np.maximum(np.array(lengths)[:, None] - np.arange(queries)[::-1], 0)

"""The named shapes at which paged attention is timed."""

import dataclasses

import numpy as np

# An H100 SXM's measured ceilings: a large copy, and a large bfloat16 matmul on random data.
BYTES_PER_SECOND, FLOPS = 3.0e12, 798e12


@dataclasses.dataclass(frozen=True)
class Shape:
    """A causal batch. It is MLA unless it has `kv_heads`."""

    lengths: tuple[int, ...]
    queries: int
    heads: int
    kv_heads: int = 0
    width: int = 576
    calls: int = 16

    @property
    def value_width(self) -> int:
        return self.width if self.kv_heads else 512

    @property
    def scale(self) -> float:
        return (self.width if self.kv_heads else 192) ** -0.5

    def floor_us(self) -> float:
        """The longer of moving each byte once and doing the matmuls."""
        slot = 2 * self.kv_heads * self.width or self.width
        row = self.heads * (self.width + self.value_width)
        moved = 2 * (sum(self.lengths) * slot + len(self.lengths) * self.queries * row)
        flops = 2 * sum(self.lengths) * self.queries * row
        return 1e6 * max(moved / BYTES_PER_SECOND, flops / FLOPS)


_RAGGED = np.clip(np.random.default_rng(0).lognormal(8.3, 1.0, 64), 64, 65536).astype(np.int32)
MLA_SHAPES = {
    "decode": Shape((8192,) * 64, 1, 16),
    "verify": Shape((8192,) * 64, 4, 16),
    "wide": Shape((8192,) * 32, 2, 128),
    "long1": Shape((81920,), 6, 16),
    "long8": Shape((81920,) * 8, 6, 64),
    "ragged": Shape(tuple(_RAGGED.tolist()), 4, 16),
    "block": Shape((16384,) * 16, 16, 16),
}


def _drawn(seed: int) -> Shape:
    """A ragged MLA batch of some 30,000 to 500,000 keys, on which no kernel was tuned."""
    rng = np.random.default_rng(seed)
    shares = rng.lognormal(0, 0.5, round(2 ** rng.uniform(0, 7)))
    lengths = (2 ** rng.uniform(15, 19) * shares / shares.sum()).astype(int).clip(64)
    queries, heads = rng.choice([1, 2, 3, 4, 6, 8]), rng.choice([16, 32, 64, 128])
    return Shape(tuple(lengths.tolist()), int(queries), int(heads))


DRAWN_SHAPES = {f"drawn-{seed}": _drawn(seed) for seed in range(10)}
SHAPES = {
    **MLA_SHAPES,
    **DRAWN_SHAPES,
    **{
        f"qwen3-{batch}x{length}-q{queries}": Shape((length,) * batch, queries, 32, 8, 128)
        for batch, length in ((1, 32768), (64, 4096))
        for queries in (1, 6, 16)
    },
    "qwen3-uneven": Shape((512,) * 31 + (65536,) + (512,) * 32, 4, 32, 8, 128),
    "qwen3-ragged": Shape(tuple(_RAGGED.tolist()), 4, 32, 8, 128),
    "one-kv-head": Shape((65536,), 4, 8, 1, 128),
    "width-256": Shape((8192,) * 16, 4, 16, 4, 256),
    "width-512": Shape((8192,) * 16, 2, 16, 2, 512),
    "smollm2-1x300-q1": Shape((300,), 1, 9, 3, 64, calls=64),
    "smollm2-1x2000-q6": Shape((2000,), 6, 9, 3, 64, calls=64),
    "smollm2-1024x300-q1": Shape((300,) * 1024, 1, 9, 3, 64),
}

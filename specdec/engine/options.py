"""An engine's fixed settings."""

from dataclasses import dataclass
from typing import Literal

import jax
from jax.sharding import Mesh

from pallas_kernels import Implementation
from specdec.errors import SpecdecError, whole_number
from specdec.parallel.layout import Layout

DRAFT_CACHES = ("shared", "separate", "separate-blind")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `Engine`. docs/engine.md describes each."""

    draft_tokens: int | None = None
    batch_size: int = 8
    max_length: int | None = None
    seed: int = 0
    chat: bool = True
    greedy_only: bool = False

    memory_budget: int | None = None
    cache_pages: int | None = None
    page_size: int = 64
    prefix_cache: bool = True
    draft_cache: Literal["shared", "separate", "separate-blind"] | None = None

    prefill_tokens: int | None = None
    rounds_per_call: int | None = None
    overlap: bool = True
    microbatches: int = 1

    mesh: Mesh | None = None
    cp_interleave: int = 1
    prefill_split: Literal["zigzag", "round_robin"] | None = "zigzag"
    implementation: Implementation | None = None
    draft_logits: bool = False

    def __post_init__(self) -> None:
        required = ("batch_size", "page_size", "microbatches", "cp_interleave")
        optional = (
            "max_length",
            "memory_budget",
            "cache_pages",
            "prefill_tokens",
            "rounds_per_call",
        )
        for name in required + optional:
            if name in required or getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        object.__setattr__(self, "seed", whole_number("seed", self.seed, least=None))
        if self.draft_cache not in (None, *DRAFT_CACHES):
            raise SpecdecError(
                f"draft_cache must be one of {DRAFT_CACHES}, got {self.draft_cache!r}"
            )
        if self.memory_budget and self.cache_pages:
            raise SpecdecError("give memory_budget or cache_pages, not both")
        if self.batch_size % (shards := self.layout.size("dp")):
            raise SpecdecError(
                f"batch_size must be a multiple of dp, {shards}, got {self.batch_size}"
            )

    @property
    def layout(self) -> Layout:
        return Layout(
            page_size=self.page_size,
            mesh=self.mesh,
            interleave=self.cp_interleave,
            prefill_split=self.prefill_split,
            implementation=self.implementation,
        )

    # A CPU gains nothing from big calls, and streams more smoothly with small ones.
    @property
    def chunk_tokens(self) -> int:
        return self.prefill_tokens or (64 if jax.default_backend() == "cpu" else 4096)

    @property
    def rounds(self) -> int:
        return self.rounds_per_call or (2 if jax.default_backend() == "cpu" else 8)

"""An engine's fixed settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypedDict

import jax
from jax.sharding import Mesh

from pallas_kernels import Implementation
from pallas_kernels.rounding import Scheme
from specdec.drafters.base import Drafter
from specdec.drafters.rounded import gains_by_rounding
from specdec.errors import SpecdecError, whole_number
from specdec.families.target import Target
from specdec.layers.quantization import check_scheme
from specdec.parallel.layout import Layout
from specdec.policy.base import Policy
from specdec.round.start import MAX_DRAFT_TOKENS

type DraftCache = Literal["shared", "separate", "separate-blind"]
DRAFT_CACHES = ("shared", "separate", "separate-blind")

MOST = {
    "draft_tokens": MAX_DRAFT_TOKENS,
    "batch_size": 16_384,
    "max_length": 1 << 24,
    "memory_budget": None,  # which fails at once if it is too much
    "cache_pages": 1 << 24,
    "page_size": 4096,
    "prefill_tokens": 1 << 17,
    "rounds_per_call": 1024,
    "microbatches": 64,
    "cp_interleave": 4096,
}
"""Far above real use. Beyond these, compiling or allocating would take long to fail."""

_FEW_ROWS = 8
"""Up to this batch, all of a stepwise drafter's passes fit the kernel that reads FP8."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `Engine`. docs/engine.md describes each."""

    policy: Policy | None = None
    draft_tokens: int | Literal["auto"] | None = None
    batch_size: int = 8
    max_length: int | None = None
    seed: int = 0
    chat: bool = True
    greedy_only: bool = False
    copy_weights: bool | None = None
    quantize: Scheme | None = None
    quantize_drafter: Scheme | Literal["auto"] | None = "auto"

    memory_budget: int | None = None
    cache_pages: int | None = None
    cache_dtype: Literal["fp8"] | None = None
    page_size: int = 64
    prefix_cache: bool = True
    draft_cache: DraftCache | None = None

    prefill_tokens: int | None = None
    rounds_per_call: int | None = None
    overlap: bool = True
    microbatches: int = 1

    mesh: Mesh | None = None
    mesh_axes: Mapping[str, str] | None = None
    cp_interleave: int = 1
    prefill_split: Literal["zigzag", "round_robin"] | None = None
    implementation: Implementation | None = None
    draft_logits: bool = False

    def __post_init__(self) -> None:
        for name, most in MOST.items():
            value = getattr(self, name)
            if name == "draft_tokens" and isinstance(value, str) and value == "auto":
                continue
            if value is not None or getattr(Options, name) is not None:
                least = 0 if name == "draft_tokens" else 1
                object.__setattr__(self, name, whole_number(name, value, least, most))
        object.__setattr__(self, "seed", whole_number("seed", self.seed, least=None))
        check_scheme(self.quantize)
        if self.quantize_drafter != "auto":
            check_scheme(self.quantize_drafter, "quantize_drafter")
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
    def rule(self) -> Policy:
        return Policy() if self.policy is None else self.policy

    @property
    def layout(self) -> Layout:
        return Layout(
            page_size=self.page_size,
            cache_dtype=self.cache_dtype,
            mesh=self.mesh,
            axes=self.mesh_axes,
            interleave=self.cp_interleave,
            prefill_split=self.prefill_split,
            implementation=self.implementation,
        )

    def drafter_scheme(self, drafter: Drafter, target: Target) -> Scheme | None:
        """`quantize_drafter`, which by default is FP8 where that has been measured to win."""
        if self.quantize_drafter != "auto":
            return self.quantize_drafter
        fits = self.mesh is None and self.implementation != "xla" and self.batch_size <= _FEW_ROWS
        return "fp8" if fits and gains_by_rounding(drafter, target) else None

    # A CPU gains nothing from big calls, and streams more smoothly with small ones.
    @property
    def chunk_tokens(self) -> int:
        return self.prefill_tokens or (64 if jax.default_backend() == "cpu" else 4096)

    @property
    def rounds(self) -> int:
        return self.rounds_per_call or (2 if jax.default_backend() == "cpu" else 8)

    def draftless_rounds(self, rows: int) -> int:
        """A call that drafts nothing ends in a drafter's pass, which more rounds make cheaper.

        But on an accelerator, rows that stand idle to the end of a long call would cost more.
        """
        longer = not self.rounds_per_call and (rows == 1 or jax.default_backend() == "cpu")
        return self.rounds * (2 if longer else 1)


class OptionKeywords(TypedDict, total=False):
    """`Options`, for editors."""

    policy: Policy | None
    draft_tokens: int | Literal["auto"] | None
    batch_size: int
    max_length: int | None
    seed: int
    chat: bool
    greedy_only: bool
    copy_weights: bool | None
    quantize: Scheme | None
    quantize_drafter: Scheme | Literal["auto"] | None
    memory_budget: int | None
    cache_pages: int | None
    cache_dtype: Literal["fp8"] | None
    page_size: int
    prefix_cache: bool
    draft_cache: DraftCache | None
    prefill_tokens: int | None
    rounds_per_call: int | None
    overlap: bool
    microbatches: int
    mesh: Mesh | None
    mesh_axes: Mapping[str, str] | None
    cp_interleave: int
    prefill_split: Literal["zigzag", "round_robin"] | None
    implementation: Implementation | None
    draft_logits: bool

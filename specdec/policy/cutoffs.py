"""The lowest logit that top-k and top-p keep, found without sorting the vocabulary.

It is usually among a row's few best logits, which are cheap to list. A search finds the others.
"""

from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import top_k_implementation, top_k_positions
from pallas_kernels.backends import target_device
from pallas_kernels.widening import is_whole
from specdec.layers import loops
from specdec.policy.settings import Settings

type Logits = Float[Array, "batch rows vocab"]
type CutOffs = Float[Array, "batch rows 1"]

_SHORTLIST = 64
_RANKED = 512
"""The most values of a row that are put in order at once."""


class Rule(NamedTuple):
    """Each request's settings. A `top_k` of 0 and a `top_p` of 1 keep everything."""

    temperature: Float[Array, "batch 1 1"]
    top_k: Int[Array, "batch 1 1"]
    top_p: Float[Array, "batch 1 1"]

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """A greedy request gets the rule that changes nothing."""
        fields = (settings.temperature, 1), (settings.top_k, 0), (settings.top_p, 1)
        return cls(*(jnp.where(settings.samples, x, off)[:, None, None] for x, off in fields))

    @property
    def cuts(self) -> Bool[Array, ""]:
        return ((self.top_k > 0) | (self.top_p < 1)).any()

    def weights(self, logits: Logits, peak: CutOffs, cut: CutOffs) -> Logits:
        """Unnormalised probabilities, and 0 below `cut`."""
        return jnp.where(logits < cut, 0, jnp.exp((logits - peak) / self.temperature))

    def total(self, logits: Logits, peak: CutOffs, cut: CutOffs) -> CutOffs:
        return self.weights(logits, peak, cut).sum(axis=-1, keepdims=True)


def exact(logits: Logits, rule: Rule) -> tuple[CutOffs, CutOffs]:
    """Each row's highest logit, which comes free, and the lowest that it keeps."""
    best = _best(logits)
    peak, kth = best[..., :1], _kth(best, rule)
    # Where top-k keeps only listed logits, top-p needs no pass over the others.
    beyond = (rule.top_p < 1) & (kth <= best[..., -1:])
    whole = jax.lax.cond(beyond.any(), lambda: rule.total(logits, peak, kth), lambda: peak)
    total = jnp.where(beyond, whole, rule.total(best, peak, kth))
    listed, found = _among(best, kth, total, rule)
    by_count, by_mass = ~found & (rule.top_k > 0), ~found & (rule.top_p < 1)

    # Stage 0 is top-k and stage 1 top-p. One that no row needs is skipped.
    def search(stage: Array, cut: CutOffs) -> CutOffs:
        weights = jnp.where(stage == 0, 1, rule.weights(logits, peak, cut))
        wanted = jnp.where(stage == 0, rule.top_k, rule.top_p * weights.sum(-1, keepdims=True))
        needed = jnp.where(stage == 0, by_count, by_mass)
        return jnp.where(needed, jnp.fmax(cut, _reaching(logits, weights, wanted)), cut)

    start = jnp.where(found, listed, -jnp.inf)
    return peak, jax.lax.fori_loop(1 - by_count.any(), 1 + by_mass.any(), search, start)


def rough(logits: Logits, rule: Rule) -> tuple[CutOffs, CutOffs]:
    """Close enough for drafts: it lists only the best of each residue class, and never searches."""
    best, _ = shortlist(_maxima(logits, _RANKED, axis=-2).max(axis=-2))
    peak, kth = best[..., :1], _kth(best, rule)
    return peak, _among(best, kth, rule.total(logits, peak, kth), rule)[0]


def grouped(logits: Logits, size: int) -> Float[Array, "batch rows groups size"]:
    """Runs of up to `size` logits. The last is padded with -inf."""
    size = min(size, logits.shape[-1])
    padding = (0, 0), (0, 0), (0, -logits.shape[-1] % size)
    return jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*logits.shape[:-1], -1, size)


def _maxima(logits: Logits, size: int, axis: int) -> Array:
    """`grouped(logits, size).max(axis, keepdims=True)`, with a short last group reduced apart.

    On a GPU, a reduction that has padding to test for takes twice as long.
    """
    size = min(size, logits.shape[-1])
    whole, rest = jnp.split(logits, [logits.shape[-1] // size * size], axis=-1)
    padding = (0, 0), (0, 0), (0, -rest.shape[-1] % size)
    parts = whole, jnp.pad(rest, padding, constant_values=-jnp.inf)
    maxima = [grouped(part, size).max(axis, keepdims=True) for part in parts if part.size]
    return jnp.concatenate(maxima, axis=-2)


def shortlist(
    logits: Logits, count: int = _SHORTLIST
) -> tuple[Float[Array, "batch rows count"], Int[Array, "batch rows count"]]:
    """`lax.top_k`, for up to 128. The best n values lie in the n groups with the best maxima."""
    if logits.shape[-1] <= _RANKED:
        places = _leaders(logits, count)
        return jnp.take_along_axis(logits, places, -1), places
    size = _group_size(logits)
    chosen = _leaders(_maxima(logits, size, axis=-1)[..., 0], count)
    members = jnp.take_along_axis(grouped(logits, size), chosen[..., None], -2)
    values, places = shortlist(members.reshape(*chosen.shape[:-1], -1), count)
    return values, jnp.take_along_axis(chosen, places // size, -1) * size + places % size


def _group_size(logits: Logits) -> int:
    return 1 << ((logits.shape[-1] - 1) // _RANKED).bit_length()


def _best(logits: Logits) -> Float[Array, "batch rows count"]:
    """The values of the `shortlist`. Where there is a kernel, it leaves only their order."""
    fits = logits.shape[-1] > _RANKED and logits.dtype == jnp.float32 and is_whole(logits)
    if fits and top_k_implementation(logits, _SHORTLIST).name != "xla":
        take = partial(jnp.take_along_axis, fill_value=-jnp.inf, wrap_negative_indices=False)
        size = _group_size(logits)
        chosen = top_k_positions(_maxima(logits, size, axis=-1)[..., 0], _SHORTLIST)
        members = jax.lax.collapse(take(grouped(logits, size), chosen[..., None], -2), 2)
        logits = take(members, top_k_positions(members, _SHORTLIST), -1)
    return shortlist(logits)[0]


def _leaders(values: Float[Array, "batch rows few"], count: int) -> Int[Array, "batch rows count"]:
    """The places of the highest values, from the highest down."""
    places, count = jnp.arange(values.shape[-1]), min(count, values.shape[-1])
    if target_device().platform == "cpu":
        return jax.lax.top_k(values, count)[1]
    # Comparing all pairs is plain fused arithmetic. A sort may become a library call, and one
    # call that a CUDA graph cannot hold would take the whole loop out of its graph.
    values = jax.lax.optimization_barrier(values)  # or each comparison would compute them again
    mine, other = values[..., None], values[..., None, :]
    # As a single sum XLA would hand it to Triton, in tiles that take minutes to compile.
    ranks = (other > mine).sum(axis=-1) + ((other == mine) & (places < places[:, None])).sum(
        axis=-1
    )
    return jnp.where(ranks[..., None, :] == places[:count, None], places, 0).max(axis=-1)


def _kth(best: Float[Array, "batch rows count"], rule: Rule) -> CutOffs:
    """Top-k's cut-off, or -inf if the list does not have it."""
    return _highest(best, jnp.arange(1, best.shape[-1] + 1) == rule.top_k)


def _highest(best: Float[Array, "batch rows count"], flags: Array) -> CutOffs:
    return jnp.where(flags, best, -jnp.inf).max(axis=-1, keepdims=True)


def _among(
    best: Float[Array, "batch rows count"], kth: CutOffs, total: CutOffs, rule: Rule
) -> tuple[CutOffs, Bool[Array, "batch rows 1"]]:
    """The cut-off as far as a list of the best logits tells it, and whether that is all."""
    count = best.shape[-1]
    short = rule.weights(best, best[..., :1], kth).cumsum(axis=-1) < rule.top_p * total
    found = jnp.where(rule.top_k > 0, rule.top_k <= count, (rule.top_p == 1) | ~short[..., -1:])
    return jnp.maximum(kth, _highest(best, ~short & (rule.top_p < 1))), found


def _reaching(logits: Logits, weights: Logits, wanted: Array) -> CutOffs:
    """The highest cut-off that keeps `wanted` of the weights, or NaN if none does."""
    # An accelerator pays for each pass over the logits, and a CPU for each comparison.
    bits = 1 if target_device().platform == "cpu" else 4
    sign, digits = jnp.uint32(1 << 31), jnp.arange(1, 1 << bits, dtype=jnp.uint32)

    def as_float(rank: Array) -> Array:
        """The floats in their order, with NaNs at both ends."""
        return jax.lax.bitcast_convert_type(jnp.where(rank < sign, ~rank, rank ^ sign), jnp.float32)

    def refine(rank: Array, shift: Array) -> tuple[Array, None]:
        kept = logits[..., None, :] >= as_float(rank + (digits << shift))[..., None]
        # The best logit weighs 1 and is always kept, however little is wanted.
        enough = jnp.where(kept, weights[..., None, :], 0).sum(axis=-1) >= jnp.maximum(wanted, 1)
        return rank + (jnp.where(enough, digits, 0).max(axis=-1, keepdims=True) << shift), None

    shifts = jnp.asarray(range(32 - bits, -1, -bits), jnp.uint32)
    return as_float(loops.scan(refine, jnp.zeros_like(wanted, jnp.uint32), shifts)[0])

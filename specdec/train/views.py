"""What the rows of a training pass see. Both views are `DenseView`s that only attend faster."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array

from pallas_kernels import merge
from specdec.memory.dense import DenseView, masked_attention
from specdec.memory.kind import LayerCache
from specdec.memory.view import with_sinks
from specdec.parallel.attention import Attended
from specdec.parallel.layout import Layout
from specdec.train.batches import Batch

_LAYOUT = Layout(implementation="xla")  # the kernels have no gradients


class PackedView(DenseView):
    """Each token of a batch sees its own document, up to itself.

    >>> from specdec import train
    >>> examples = [train.Example.of([1], [2, 3])]
    >>> batch = next(train.batches(examples, batch_size=1, length=6, anchors=1))
    >>> PackedView.of(batch).mask[0, 4].tolist()
    [False, False, False, True, True, False]
    """

    @classmethod
    def of(cls, batch: Batch) -> Self:
        positions = jnp.asarray(batch.positions)
        columns = jnp.arange(positions.shape[1])
        mask = (columns <= columns[:, None]) & (columns >= (columns - positions)[..., None])
        return cls(positions, positions, mask, _LAYOUT)

    def gqa(
        self,
        q: Array,
        cache: LayerCache,
        scale: float,
        window: int | None = None,
        sinks: Array | None = None,
    ) -> Array:
        if sinks is None and _fits_cudnn(q, cache):
            return _cudnn(q, cache, self.within(cache.window(window)), scale, causal=True)
        return super().gqa(q, cache, scale, window, sinks)


class BranchView(DenseView):
    """Each anchor starts a branch that sees its document before the anchor, and itself.

    The caches hold the batch's entries, and then those of each pass over the branches.
    """

    length: int = struct.field(pytree_node=False, default=0)
    """Of the batch's rows."""
    branches: int = struct.field(pytree_node=False, default=0)

    @classmethod
    def of(cls, batch: Batch, *, rows: int = 1, passes: int = 1, causal: bool = True) -> Self:
        """The last of `passes` passes, each of which adds `rows` rows to every branch."""
        (size, length), branches = batch.tokens.shape, batch.anchors.shape[1]
        starts = jnp.take_along_axis(batch.positions, batch.anchors, axis=1)
        back = batch.anchors[..., None] - jnp.arange(length)
        before = jnp.repeat((back > 0) & (back <= starts[..., None]), rows, axis=1)

        done, branch, row = jnp.indices((passes, branches, rows)).reshape(3, -1)
        depth, newest = done * rows + row, np.s_[-branches * rows :]
        own = (branch == branch[newest, None]) & ((depth <= depth[newest, None]) | (not causal))
        positions = starts[:, branch] + depth
        return cls(
            positions[:, newest],
            jnp.concatenate([batch.positions, positions], axis=1),
            jnp.concatenate([before, jnp.broadcast_to(own, (size, *own.shape))], axis=-1),
            _LAYOUT,
            length=length,
            branches=branches,
        )

    def gqa(
        self,
        q: Array,
        cache: LayerCache,
        scale: float,
        window: int | None = None,
        sinks: Array | None = None,
    ) -> Array:
        if sinks is None and _fits_cudnn(q, cache):
            return _cudnn(q, cache, self.within(cache.window(window)), scale, causal=False)
        keys, values = cache.stored["keys"], cache.stored["values"]
        mask = self.within(cache.window(window))
        return with_sinks(self._attend(q, keys, values, mask, scale), sinks)

    def mla(self, q: Array, cache: LayerCache, scale: float, rank: int) -> Array:
        latents = cache.stored["latents"]
        return self._attend(q, latents, latents[..., :rank], self.mask, scale)[0]

    def _attend(self, q: Array, keys: Array, values: Array, mask: Array, scale: float) -> Attended:
        """Scores no branch against another's keys, which are most of the cache."""
        length, rows = self.length, q.shape[1] // self.branches

        def by_branch(x: Array) -> Array:
            passes = x.reshape(len(x), -1, self.branches, rows, *x.shape[2:])
            return passes.swapaxes(1, 2).reshape(len(x) * self.branches, -1, *x.shape[2:])

        pairs = mask[..., length:].reshape(len(q), self.branches, rows, -1, self.branches, rows)
        inner = jnp.moveaxis(jnp.diagonal(pairs, axis1=1, axis2=4), -1, 1)
        inner = inner.reshape(len(q) * self.branches, rows, -1)
        before, after = np.s_[:, :length], np.s_[:, length:]
        shared = masked_attention(q, keys[before], values[before], mask[..., :length], scale)
        q, keys, values = map(by_branch, (q, keys[after], values[after]))
        own = masked_attention(q, keys, values, inner, scale)
        parts = (jnp.stack([a, b.reshape(a.shape)]) for a, b in zip(shared, own, strict=True))
        return merge(*parts)


def _fits_cudnn(q: Array, cache: LayerCache) -> bool:
    device, (_, rows, _, width) = jax.local_devices()[0], q.shape
    ampere = device.device_kind.startswith("NVIDIA") and float(device.compute_capability) >= 8
    tiled = rows % 64 == cache.stored["keys"].shape[1] % 64 == 0 and width in (64, 128)
    return ampere and tiled and q.dtype.itemsize == 2


def _cudnn(q: Array, cache: LayerCache, mask: Array, scale: float, *, causal: bool) -> Array:
    """Flash attention: storing the scores would cost more than the rest of a small model."""
    return jax.nn.dot_product_attention(
        *(q, cache.stored["keys"], cache.stored["values"]),
        mask=mask[:, None],
        scale=scale,
        is_causal=causal,
        implementation="cudnn",
    )

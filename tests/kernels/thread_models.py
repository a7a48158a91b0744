"""Stand-ins for `pallas_kernels.threads`, whose PTX the GPU interpreter cannot run.

The interpreter has no atomics, so here each warpgroup adds to its own copy of a counter and a read
sums the copies. A missing barrier then still shows as a race.
"""

import contextlib
from unittest import mock

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import threads
from pallas_kernels.top_k import gpu as top_k

WARPGROUPS = 2


def shuffle(x, lane):
    return x[jnp.arange(128) // 32 * 32 + lane % 32]


def sync_block():
    def meet(barrier):
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)

    pl.run_scoped(meet, plgpu.Barrier(num_arrivals=WARPGROUPS), collective_axes="warpgroup")


def counters(size):
    return plgpu.SMEM((size, WARPGROUPS), jnp.int32)


def clear(ref, index):
    ref[pl.ds(index[0], 128)] = jnp.zeros((128, WARPGROUPS), jnp.int32)


def add(ref, index, amount, where):
    own = lax.axis_index("warpgroup")
    ref[:, own] = ref[:, own].at[index].add(jnp.where(where, amount, 0))


def read(ref, index):
    return jnp.take(ref[...].sum(axis=1), index, mode="fill")


def load_four(ref, index):
    row = ref[...]
    return [jnp.take(row, index + i, mode="fill", fill_value=jnp.inf) for i in range(4)]


def load(ref, row, column):
    return jnp.take(ref[row], column, mode="fill").astype(jnp.float32)


def store(ref, row, column, value, where):
    """Rewrites each run of 64 columns that a thread has a part in."""

    @pl.loop(0, ref.shape[1] // 64)
    def _(run):
        own = where & (column // 64 == run)

        @pl.when(own.any())
        def _():
            window, places = ref.at[row, pl.ds(64 * run, 64)], jnp.where(own, column % 64, 64)
            window[...] = window[...].at[places].set(value.astype(ref.dtype), mode="drop")


def start_gather(source, rows, tile, half):
    keys = jnp.where(rows[:, None] < 0, 0, source[...][rows])
    for block in range(0, tile.shape[1], 64):
        first = block + 32 * half
        tile[:, pl.ds(first, 32)] = lax.dynamic_slice_in_dim(keys, first, 32, axis=1)


def start_fp8_gather(source, rows, tile, half):
    keys = jnp.where(rows[:, None] < 0, 0, source[...][rows])
    for block in range(0, tile.shape[0], 16):
        first = block + 8 * half
        tile[pl.ds(first, 8)] = lax.dynamic_slice_in_dim(keys, first, 8)


@contextlib.contextmanager
def modelled_threads():
    models = [shuffle, sync_block, counters, clear, add, read, load_four, load, store]
    models += [start_gather, start_fp8_gather]
    with (
        mock.patch.multiple(threads, **{model.__name__: model for model in models}),
        mock.patch.object(top_k, "_WARPGROUPS", WARPGROUPS),
    ):
        yield

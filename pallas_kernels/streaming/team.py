"""The warpgroups that share a tile's inputs, in one block or a cluster, add up their products.

All others hand theirs to the first, through its shared memory. Pallas's `async_store_smem` could do
so between blocks, but it fences across the whole card each time.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import hopper
from pallas_kernels.hopper import TILE, Ref
from pallas_kernels.streaming import ptx

# Between blocks, `arrived` is a barrier that counts bytes, which Pallas cannot pass to PTX.
_EXPECT = """
    .reg .b32 thread; .reg .pred first; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
    @first mbarrier.init.shared.b64 [$0], 1;
    @first mbarrier.arrive.expect_tx.shared.b64 _, [$0], {};
    fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;
"""
_SEND = """
    .reg .b32 at, lane, arrived;
    mov.u32 at, %tid.x; and.b32 lane, at, 31; bfe.u32 at, at, 5, 2;
    mad.lo.u32 at, at, 512, $0; mad.lo.u32 at, lane, 8, at;
    mapa.shared::cluster.u32 at, at, 0; mapa.shared::cluster.u32 arrived, $1, 0;
    st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [at], {$2, $3}, [arrived];
    st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [at+256], {$4, $5}, [arrived];
"""
_RECEIVE = """
    .reg .pred done;
    again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [$0], 0; @!done bra again;
"""


@dataclasses.dataclass(frozen=True)
class Team:
    blocks: int
    warpgroups: int
    shares: Ref = None
    """Each other member's products, in slivers of 8 columns."""
    arrived: Ref = None

    def scratch(self, products: int, height: int) -> dict[str, Any]:
        if self.size == 1:
            return {}
        others, is_cluster = self.size - 1, self.blocks > 1
        return {
            "shares": plgpu.SMEM((others, products, height // 8, TILE, 8), jnp.float32),
            "arrived": plgpu.SMEM((2,), jnp.int32)
            if is_cluster
            else plgpu.Barrier(num_arrivals=others),
        }

    @property
    def size(self) -> int:
        return self.blocks * self.warpgroups

    def member(self) -> Array:
        return lax.axis_index("member") * self.warpgroups + lax.axis_index("warpgroup")

    def prepare(self) -> None:
        """Every member calls this, and later `hand_over`."""
        if self.blocks > 1:
            ptx.run(_EXPECT.format(4 * math.prod(self.shares.shape)), shared=[self.arrived])

    def hand_over(self, member: Array, products: Sequence[Float[Array, "tile height"]]) -> None:
        if self.blocks > 1:
            ptx.run("barrier.cluster.wait.aligned;")  # The first block has set up its barrier.

        @pl.when(self.size > 1 and member > 0)
        def _() -> None:
            for index, n in itertools.product(*map(range, self.shares.shape[1:3])):
                sliver = products[index][:, 8 * n : 8 * n + 8]
                share = self.shares.at[member - 1, index, n]
                if self.blocks > 1:
                    ptx.run(_SEND, shared=[share, self.arrived], values=[sliver])
                else:
                    hopper.store_unoptimized(share, sliver)
            if self.blocks == 1:
                plgpu.barrier_arrive(self.arrived)

    def totals(self, products: Sequence[Array]) -> list[Float[Array, "tile height"]]:
        """For the first member: its own products plus the others'."""
        if self.blocks > 1:
            ptx.run(_RECEIVE, shared=[self.arrived])
        elif self.size > 1:
            plgpu.barrier_wait(self.arrived)

        def read(share: Ref) -> Array:
            slivers = (share.at[n] for n in range(share.shape[0]))
            loaded = [plgpu.load(x, layout=hopper.MATRIX, optimized=False) for x in slivers]
            return jnp.concatenate(loaded, axis=1)

        return [
            sum((read(self.shares.at[other, index]) for other in range(self.size - 1)), start=own)
            for index, own in enumerate(products)
        ]

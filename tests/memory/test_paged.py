"""Where a pass's rows land in the pages."""

import jax
import jax.numpy as jnp
import numpy as np

from specdec import Layout
from specdec.memory.kind import FOREVER, LayerCache
from specdec.memory.tokens import Tokens
from tests.helpers import paged

LATENTS = Tokens.of({"latents": (1, 576)})


def test_a_row_past_its_pages_is_dropped_and_never_wraps_to_the_last_page():
    cache = paged([Tokens.of({"keys": (1, 1)})], [[2, -1]], Layout(page_size=16), pages=4)
    view = cache.view(jnp.array([14]), jnp.array([40]), jnp.arange(40))
    written = view.write(cache.layers[0], {"keys": jnp.ones((1, 40, 1, 1))})
    assert np.argwhere(written.stored["keys"][..., 0] == 1).tolist() == [[2, 14], [2, 15]]


def test_addresses_past_4_gib_stay_page_and_offset():
    cache = paged([], [[58_255, 70_000]], Layout())
    view = cache.view(jnp.array([63]), jnp.array([2]), jnp.arange(2))
    assert view.pages[FOREVER].tolist() == [[[58_255, 70_000]]]
    assert view.offsets.tolist() == [[63, 0]]

    # They reach the scatter as that pair, so no product of them is ever formed in 32 bits.
    layer = LayerCache(LATENTS, {"latents": jax.ShapeDtypeStruct((70_001, 64, 576), jnp.bfloat16)})
    program = jax.jit(view.write).lower(layer, {"latents": jnp.ones((1, 2, 1, 576))}).as_text()
    assert "scatter_dims_to_operand_dims = [0, 1]" in program
    assert "stablehlo.multiply" not in program

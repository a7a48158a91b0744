"""What the compiled round holds and moves."""

import dataclasses
import re

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from benchmarks import glm
from benchmarks.communication import abstract_round, collectives_in, measure
from pallas_kernels import record_choices
from specdec import Layout, make_mesh, step
from specdec.parallel.layout import AXES
from tests.helpers import pair


def test_collectives_are_counted_by_their_results():
    program = """
      %a = f32[2,3]{1,0} all-gather(%x), dimensions={0}
      %b = (f8e4m3fn[4]{0}, pred[]) all-reduce-start(%y, %z)
      %c = f32[9]{0} add(%all-gather.1, %a)
    """
    assert collectives_in(program) == [
        [("all-gather", (2, 3), 24)],
        [("all-reduce", (4,), 4), ("all-reduce", (), 1)],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mtp", "dflash"])
def test_the_cache_shrinks_with_the_ranks_and_never_moves(name):
    models = pair(name, layers=1)
    two, four, longer = (
        measure(*abstract_round(*models, Layout(mesh=make_mesh(cp=ranks)), context, 2))
        for ranks, context in [(2, 9472), (4, 9472), (4, 94_720)]
    )
    entries = [e for model in models for layer in model.cache_spec for e in layer.values()]
    whole = 9472 * 4 * sum(entry.heads * entry.width for entry in entries)
    assert (two.cache, four.cache, longer.cache) == (whole // 2, whole // 4, 10 * whole // 4)
    assert four.collectives
    assert longer.collectives == four.collectives
    # Less than one page of the narrowest pool.
    assert max(one.bytes for results in four.collectives for one in results) < 64 * 20 * 4


def glm_round(**options):
    layout = Layout(mesh=make_mesh(cp=glm.RANKS), **options)
    return abstract_round(*glm.abstract_models(glm.CONFIG), layout, glm.CONTEXT, glm.DRAFTS)


@pytest.mark.slow
def test_glm_fits_eight_devices_and_a_round_moves_neither_weights_nor_cache():
    target, drafter, state = glm_round()
    assert (len(target.layers), drafter.config.seed_size) == (78, 2048)
    traffic = measure(target, drafter, state)

    whole = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((target, drafter)))
    assert whole > 460e9
    assert traffic.weights < 1.08 * whole / 8
    assert traffic.cache == 81_920 * 2 * (79 * 576 + 22 * 128) // 8
    assert traffic.weights + traffic.cache < 80e9

    # A rank's least slice of a matrix is 3 MB, as is its least pool. Only logits are that large.
    results = [one for results in traffic.collectives for one in results]
    queries, logits = 6 * 64 * 576 * 4, 6 * 4 * 156_000
    for one in results:
        is_logits = one.shape[:-1] == (1, 6) and one.shape[-1] > 154_880 // 8
        assert one.bytes <= (logits if is_logits else queries), one
    assert traffic.sent < 200e6
    assert len(traffic.collectives) < 7 * 79


@pytest.mark.slow
def test_glm_lowers_for_eight_hopper_cards_whose_kernels_read_an_fp8_cache(monkeypatch):
    arguments = glm_round(cache_dtype="fp8")
    card = AbstractDevice("NVIDIA H100 80GB HBM3", 132, "gpu")
    mesh = AbstractMesh((1, 8, 1), AXES, (AxisType.Auto,) * 3, abstract_device=card)
    monkeypatch.setattr("specdec.parallel.layout._with_our_axes", lambda mesh, axes: mesh)

    def moved(x):
        sharding = jax.NamedSharding(mesh, x.sharding.spec)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    *models, state = jax.tree.map(moved, arguments)
    layout = dataclasses.replace(state.cache.layout, mesh=mesh)
    cache, draft_cache = (x.replace(layout=layout) for x in (state.cache, state.draft_cache))
    with jax.sharding.use_abstract_mesh(mesh), record_choices() as choices:
        traced = jax.jit(step).trace(*models, state.replace(cache=cache, draft_cache=draft_cache))
        program = traced.lower(lowering_platforms=("cuda",)).as_text()

    in_xla = {name for name, choice in choices if choice.name == "xla"}
    on_hopper = {name for name, choice in choices if choice.name == "mosaic_gpu"}
    assert on_hopper - in_xla >= {"sparse_mla", "index_scores", "top_k", "thin_experts"}
    assert "thin_matmul" in on_hopper
    assert set(re.findall(r"tensor<160x64x576x(\w+)>", program)) == {"f8E4M3FN"}

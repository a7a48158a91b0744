"""What the compiled round holds and moves."""

import pytest

from benchmarks.communication import collective_bytes, measure
from tests.helpers import pair


def test_collectives_are_counted_by_their_results():
    program = """
      %a = f32[2,3]{1,0} all-gather(%x), dimensions={0}
      %b = (bf16[4]{0}, pred[]) all-reduce-start(%y, %z)
      %c = f32[9]{0} add(%all-gather.1, %a)
    """
    assert collective_bytes(program) == [24, 9]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mtp", "dflash"])
def test_the_cache_shrinks_with_the_ranks_and_never_moves(name):
    models = pair(name, layers=1)
    two, four, longer = (measure(*models, *c, 2) for c in [(2, 9472), (4, 9472), (4, 94_720)])
    entries = [e for model in models for layer in model.cache_spec for e in layer.values()]
    whole = 9472 * 4 * sum(entry.heads * entry.width for entry in entries)
    assert (two.cache, four.cache, longer.cache) == (whole // 2, whole // 4, 10 * whole // 4)
    assert four.collectives
    assert longer.collectives == four.collectives
    assert max(four.collectives) < 64 * 20 * 4  # less than one page of the narrowest pool

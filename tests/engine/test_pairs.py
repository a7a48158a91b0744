"""Twenty-four engines that between them have every pair of features, each built once.

The suite's time is compilation. So each is put through all that is a run-time matter: a crowd that
is preempted, a prefix hit, a chunk's edge in generated text, and hand-offs.
"""

import itertools

import pytest

from specdec import Handoff, SamplingParams, Tree, make_mesh
from specdec.testing import checks, tiny_drafter, tiny_target
from tests.helpers import (
    ATOL,
    Scripted,
    accepted_counts,
    assert_no_page_is_held,
    assert_same,
    engine_for,
    greedy,
    prompts_of,
    slow_unless,
)

DRAFTERS = ("ngram", "eagle", "eagle3", "mtp", "dflash", "dspark", "model", "tree")
ATTENTIONS = {"gqa": "qwen3", "mla": "deepseek_v3", "sparse": "glm_moe_dsa"}
MESHES = {"cp3": {"cp": 3}, "cp2-tp2": {"cp": 2, "tp": 2}, "dp2-cp4": {"dp": 2, "cp": 4}}
DEALING = {
    "by1": {"cp_interleave": 1, "prefill_split": "round_robin"},
    "by2": {"cp_interleave": 2, "prefill_split": "zigzag"},
    "by4": {"cp_interleave": 4, "prefill_split": None},
}
CHUNKS = {"chunk7": 7, "chunk24": 24, "chunk128": 128}
EXTRAS = {"plain": {}, "halves": {"microbatches": 2}, "separate": {"draft_cache": "separate"}}
FEATURES = [DRAFTERS, *map(tuple, (ATTENTIONS, MESHES, DEALING, CHUNKS, EXTRAS))]

# Each drafter meets every level of each feature. The shifts make the features meet each other.
ENGINES = [
    (
        drafter,
        *(levels[(j + shift) % 3] for levels, shift in zip(FEATURES[1:], shifts, strict=True)),
    )
    for d, drafter in enumerate(DRAFTERS)
    for shifts in [(0, d, 2 * d, d // 3, d + d // 3)]
    for j in range(3)
]

# The first is shorter than the rank count, and the last two share whole pages on any mesh.
(TEXT,) = prompts_of(27)
PROMPTS = [TEXT[5:6], *prompts_of(16, seed=1), TEXT, [*TEXT[:25], 5]]
PARAMS = SamplingParams(max_new_tokens=20)


def test_every_pair_of_features_is_in_some_engine():
    for a, b in itertools.combinations(range(len(FEATURES)), 2):
        pairs = {(engine[a], engine[b]) for engine in ENGINES}
        assert pairs == set(itertools.product(FEATURES[a], FEATURES[b]))


def models_for(method, family):
    """Rounds accept none, some and all drafts, except of the two that have no logits to compare."""
    target = tiny_target(family)
    if method == "tree":
        inner = tiny_drafter("eagle3" if family == "qwen3" else "mtp", target)
        return target, Tree(inner, width=2, nodes=6)
    drafter = tiny_drafter(method, target)
    script = 0, 3, 1, 3, 0, 2, 3
    return target, drafter if method == "ngram" else Scripted(drafter, target, PROMPTS, script)


def assert_right(target, drafter, results):
    assert [r.token_ids for r in results] == [greedy(target, prompt, 20) for prompt in PROMPTS]
    if isinstance(drafter, Tree):
        assert_same(results, engine_for(target, drafter).generate(PROMPTS, PARAMS))
    elif isinstance(drafter, Scripted):
        assert accepted_counts(results) == {0, 1, 2, 3}
        checks.assert_drafts_match_reference(target, drafter.inner, results, 3, ATOL)
    else:
        checks.assert_drafts_match_reference(target, drafter, results, 3, ATOL)


@pytest.mark.parametrize(
    ("method", "attention", "mesh", "dealing", "chunk", "extra"), slow_unless([ENGINES[3]], ENGINES)
)
def test_output_and_draft_logits_are_those_of_no_cache(
    method, attention, mesh, dealing, chunk, extra
):
    target, drafter = models_for(method, ATTENTIONS[attention])
    page = 4 * MESHES[mesh]["cp"]
    options = DEALING[dealing] | EXTRAS[extra] | {"prefill_tokens": CHUNKS[chunk]}
    options |= {"mesh": make_mesh(**MESHES[mesh]), "page_size": 4, "cache_pages": 64 // page}
    engine = engine_for(target, drafter, **options)

    jobs, kinds = [engine.submit(prompt, PARAMS) for prompt in PROMPTS * 2], set()
    while events := engine.step():
        kinds |= {event.kind for event in events}
    results = [job.result() for job in jobs]
    assert_right(target, drafter, expected := results[:4])
    assert_same(results[4:], expected)
    assert "preempted" in kinds

    job = engine.submit(PROMPTS[0], PARAMS)
    while len(job.token_ids) < 9:
        engine.step()
    engine.update_weights()  # which empties the cache, so that its output is prefilled too
    assert_same([job.result()], expected[:1])

    engine.generate([TEXT], max_new_tokens=1)
    (warm,) = engine.generate(PROMPTS[-1:], PARAMS)
    assert warm.cached_tokens == 24 // page * page
    assert_same([warm], expected[-1:])

    handoffs = [engine.prefill(prompt, PARAMS) for prompt in PROMPTS]
    engine.update_weights()  # empties the prefix cache, so that they are adopted whole
    assert_same(engine.generate([Handoff.from_bytes(x.to_bytes()) for x in handoffs]), expected)
    assert_no_page_is_held(engine)

    if "tp" in mesh:
        ranks = 2 if options["prefill_split"] else 4
        layer = engine.target.layers[0]
        for weight in layer.self_attn.o_proj.weight[...], layer.mlp.up_proj.weight[...]:
            assert weight.addressable_shards[0].data.size == weight.size // ranks

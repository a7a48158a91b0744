"""The engine as a whole: seeds, limits, compilation, memory, interrupts and bad input."""

import functools
import gc
import re
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec import (
    Engine,
    Layout,
    SamplingParams,
    SpecdecError,
    load_drafter,
    make_mesh,
    save_drafter,
)
from specdec.engine import sizes
from specdec.engine.programs import Decoding
from specdec.testing import checks, tiny_drafter, tiny_target
from tests.helpers import (
    ATOL,
    engine_for,
    greedy,
    pair,
    prompts_of,
    scripted_pair,
    slow_unless,
)

TARGET, DRAFTER = pair("eagle")
PROMPT, *OTHERS = prompts_of(9, 3, 12, 20, 5, 30, 7, 1)


@pytest.fixture
def engine():
    engine = engine_for(TARGET, DRAFTER, batch_size=8, greedy_only=False)
    engine.warm_up()
    return engine


def test_a_seed_gives_the_same_tokens_alone_in_a_crowd_and_admitted_late(engine):
    loose = SamplingParams(max_new_tokens=16, temperature=1)
    seeded = SamplingParams(max_new_tokens=16, temperature=1, seed=5)
    (alone,) = engine.generate([PROMPT], seeded)
    crowd = engine.generate(
        [*OTHERS[:5], PROMPT, *OTHERS[5:]], [loose] * 5 + [seeded] + [loose] * 2
    )
    early = [engine.submit(prompt, loose) for prompt in OTHERS * 2]
    engine.step()
    late = engine.submit(PROMPT, seeded).result()
    assert alone.token_ids == crowd[5].token_ids == late.token_ids
    assert alone.token_ids != engine.generate([PROMPT], seeded, seed=6)[0].token_ids
    assert early[0].result().token_ids != crowd[0].token_ids


@pytest.mark.parametrize("seed", [None, 3])
def test_samples_of_one_prompt_differ_and_share_its_pages(engine, seed):
    results = engine.generate([OTHERS[2]] * 8, max_new_tokens=8, temperature=1, seed=seed)
    assert len({tuple(result.token_ids) for result in results}) == 8
    assert [result.cached_tokens for result in results] == [0] + [16] * 7


def test_an_engine_without_sampling_runs_the_same_rounds(engine):
    lean = engine.replace(greedy_only=True)
    found, expected = (one.generate(OTHERS, max_new_tokens=12) for one in (lean, engine))
    checks.assert_same_rounds(found, expected, ATOL)


def test_encoding_uses_up_no_seed(engine):
    twin = engine.replace()
    twin.encode([PROMPT])
    twin.warm_up()
    results = (one.generate([PROMPT], max_new_tokens=8, temperature=1) for one in (engine, twin))
    assert len({tuple(result.token_ids) for (result,) in results}) == 1


def test_numbers_may_be_numpys_or_jaxs(engine):
    other = engine.replace(draft_tokens=np.int64(3), batch_size=jnp.int32(8), seed=np.int64(1))
    other.warm_up(np.int64(8))
    expected = greedy(TARGET, PROMPT, 4)
    settings = {"max_new_tokens": jnp.int32(9), "stop_token_ids": np.array(expected[-1:])}
    (result,) = other.generate(jnp.array([PROMPT]), stop=None, **settings)
    assert result.token_ids == expected[: expected.index(expected[-1]) + 1]


def test_64_bit_mode_is_refused_with_the_way_out(engine):
    with jax.enable_x64(True):
        with pytest.raises(SpecdecError, match=r"enable_x64\(False\)"):
            engine.replace()
        with jax.enable_x64(False):
            other = engine.replace()
            other.warm_up()
            (result,) = other.generate([PROMPT], max_new_tokens=4)
    assert result.token_ids == greedy(TARGET, PROMPT, 4)


@pytest.mark.slow
def test_a_sweep_does_not_keep_every_engines_programs():
    first = engine_for(TARGET, DRAFTER, cache_pages=90)
    program = weakref.ref(first._runner._decode.__wrapped__)
    assert first.replace()._runner._decode.__wrapped__ is program()
    first.warm_up()
    del first
    for depth in range(4, 12):
        engine_for(TARGET, DRAFTER, cache_pages=90, draft_tokens=depth)
    gc.collect()
    assert program() is None


@pytest.mark.slow
def test_a_drafter_with_a_short_limit_drafts_up_to_the_targets_last_position(tmp_path):
    short, drafter = pair("eagle", max_length=32)
    save_drafter(drafter, short, tmp_path)
    assert '"max_position_embeddings": 32' in (tmp_path / "config.json").read_text()
    target = tiny_target(max_length=128)
    drafter, _ = load_drafter(tmp_path, target)
    prompts = prompts_of(30, 33, 126)
    results = engine_for(target, drafter, max_length=None, draft_tokens=4).generate(prompts)
    assert [r.token_ids for r in results] == [greedy(target, p, 128 - len(p)) for p in prompts]
    assert {result.finish_reason for result in results} == {"length"}
    checks.assert_drafts_match_reference(target, drafter, results, 4, ATOL)


@pytest.mark.parametrize("drafts", slow_unless([17], [1, 15, 17]))
def test_a_block_never_writes_to_a_shared_page_or_past_its_own(drafts):
    drafter = tiny_drafter("dflash", TARGET, block_size=max(drafts + 1, 8))
    engine = engine_for(TARGET, drafter, page_size=16, draft_tokens=drafts, rounds_per_call=1)
    engine.warm_up(2)
    (text,) = prompts_of(33)
    job = engine.submit(text, max_new_tokens=30)
    engine.step()
    shared = engine._loop.scheduler.tables[0, 0, 0]

    def page():
        state = engine._runner.state
        return [np.asarray(x[shared]) for x in jax.tree.leaves((state.cache, state.draft_cache))]

    before, results = page(), []
    for length in range(16, 34):
        results += engine.generate([text[:length]], max_new_tokens=3)
        assert results[-1].cached_tokens == (length - 1) // 16 * 16
    np.testing.assert_equal(page(), before)
    checks.assert_drafts_match_reference(TARGET, drafter, [job.result(), *results], drafts, ATOL)


@pytest.mark.slow
def test_nothing_compiles_after_warm_up(compilations):
    prompts = prompts_of(1, 5, 17, 40, 33)
    engine = engine_for(*scripted_pair("eagle", prompts), prefill_tokens=512, greedy_only=False)
    engine.warm_up()
    assert compilations
    compilations.clear()
    for count, settings in enumerate(
        [
            {},
            {"temperature": 0.7, "seed": 1},
            {"temperature": 1, "top_p": 0.9, "top_k": 5, "seed": 2**40},
            {"frequency_penalty": 1, "repetition_penalty": 1.2},
            {"min_new_tokens": 3, "stop_token_ids": [1, 2, 3]},
        ]
    ):
        engine.generate(prompts[: count + 1], max_new_tokens=5 + count, **settings)
    assert compilations == []


@pytest.mark.slow
def test_a_prefill_takes_the_narrowest_chunk_that_holds_it(monkeypatch):
    prompts = prompts_of(1, 5, 17, 40, 33)
    models = scripted_pair("eagle", prompts)
    engine = engine_for(*models, prefill_tokens=512, greedy_only=False)
    prefill, widths = engine._runner.prefill, []

    def counted(*args):
        call = prefill(*args)
        widths.append(len(call.reply.read()[0]))
        return call

    monkeypatch.setattr(engine._runner, "prefill", counted)
    expected = [greedy(models[0], prompt, 6) for prompt in prompts]
    for count in 1, 2, 3, 4:
        results = engine.generate(prompts[:count], max_new_tokens=6)
        assert [result.token_ids for result in results] == expected[:count]
    assert widths == [1, 3, 3, 8]


@pytest.mark.parametrize("name", slow_unless(["eagle3"], ["eagle3", "dflash", "tree-mtp"]))
def test_the_pools_are_updated_in_place(name):
    engine = engine_for(*pair(name), cache_pages=20_011, greedy_only=False)
    runner = engine._runner
    work = runner.arguments.decode([], engine._loop.scheduler.tables)
    program = runner._decode.lower(runner.weights, runner.state, work, Decoding(4, 3, 2)).compile()
    smallest = min(x.nbytes for x in jax.tree.leaves(runner.state.cache.layers))
    assert program.memory_analysis().temp_size_in_bytes < smallest / 4
    assert not re.search(r"\[20011,\S* copy\(", program.as_text())


@pytest.mark.slow
def test_a_rounds_work_does_not_grow_with_the_pool():
    def addresses(state):
        pools = jax.tree.leaves((state.cache.layers, state.draft_cache.layers))
        return [pool.unsafe_buffer_pointer() for pool in pools]

    def work(pages):
        engine = engine_for(TARGET, DRAFTER, cache_pages=pages)
        runner, before = engine._runner, addresses(engine._runner.state)
        job = engine.submit(PROMPT, max_new_tokens=40)
        while not job.done:
            engine.step()
            assert addresses(runner.state) == before
        sent = runner.arguments.decode([], engine._loop.scheduler.tables)
        program = runner._decode.lower(
            runner.weights, runner.state, sent, Decoding(1, 3, 2)
        ).compile()
        return program.cost_analysis()["flops"], program.memory_analysis().temp_size_in_bytes

    assert work(50_000) == work(50)


@pytest.mark.slow
def test_prefill_memory_does_not_depend_on_the_prompts_length():
    def scratch(max_length):
        engine = Engine(tiny_target(max_length=max_length), cache_pages=8, batch_size=1)
        runner, sent = engine._runner, []
        lower, runner._prefill = runner._prefill.lower, lambda *a: (sent.append(a), (None, None))[1]
        runner.prefill([], engine._loop.scheduler.tables, 0)
        return lower(*sent[0]).compile().memory_analysis().temp_size_in_bytes

    # All that grows is a few copies of the tokens themselves.
    assert scratch(65_536) - scratch(1024) < 65_536 * 4 * 6


@pytest.mark.parametrize("mesh", [None, {"cp": 2, "tp": 2}, {"dp": 2}])
@pytest.mark.parametrize("layout", ["shared", "separate"])
def test_allocated_bytes_fill_the_budget_and_stay_within_it(layout, mesh):
    budget, mesh = 300_000, mesh and make_mesh(**mesh)
    engine = Engine(
        TARGET, DRAFTER, memory_budget=budget, draft_cache=layout, page_size=4, mesh=mesh
    )
    used = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(engine._runner.state))
    page = 4 * 3 * 2 * 24 * 4  # tokens, layers with the drafter's, keys and values, width, bytes
    assert budget - page < used <= budget


@pytest.mark.parametrize(
    ("prompts", "settings", "cause"),
    [
        ([PROMPT, []], {}, "prompt 2 of 2: the prompt is empty"),
        ([[1, 67]], {}, "token id 67, outside the vocabulary"),
        ([[-1]], {}, "token id -1"),
        ([[1.5]], {}, "whole-number"),
        ([[1] * 64], {}, "too long"),
        ([None], {}, "token ids"),
        (b"12", {}, "token ids"),
        ([PROMPT], {"params": 8}, "must be SamplingParams"),
        (["text"], {}, "no tokenizer"),
        ([PROMPT], {"stop": "x"}, "stop strings.*no tokenizer"),
        ([PROMPT], {"stop_token_ids": [99]}, "stop_token_ids has token id 99"),
        ([PROMPT], {"temperature": -1}, "temperature"),
        ([PROMPT], {"temperature": float("nan")}, "temperature"),
        ([PROMPT], {"temperature": 1}, "greedy_only"),
        ([PROMPT], {"min_new_tokens": 1}, "greedy_only"),
        ([PROMPT], {"repetition_penalty": 2}, "greedy_only"),
        ([PROMPT], {"frequency_penalty": 1e39}, "frequency_penalty must be within"),
        ([PROMPT], {"repetition_penalty": 1e-46}, "repetition_penalty must be from"),
        ([PROMPT], {"presence_penalty": 1}, "greedy_only"),
        ([PROMPT], {"logit_bias": {1: 1}}, "greedy_only"),
        ([PROMPT], {"logit_bias": {67: 1}}, "logit_bias has token id 67"),
        ([PROMPT], {"logit_bias": {"1": 1}}, "logit_bias must map"),
        ([PROMPT], {"logit_bias": {1: float("nan")}}, "logit_bias must map"),
        ([PROMPT], {"logit_bias": [1, 2]}, "logit_bias must map"),
        ([PROMPT], {"logit_bias": dict.fromkeys(range(301), 1)}, "at most 300"),
        ([PROMPT], {"min_p": 1.5}, "min_p"),
        ([PROMPT], {"top_logprobs": 21}, "top_logprobs"),
        ([PROMPT], {"draft_tokens": 4}, "draft_tokens can be at most 3"),
        ([PROMPT], {"n": 0}, "n must be"),
        ([PROMPT], {"top_p": 0}, "top_p"),
        ([PROMPT], {"top_k": -2}, "top_k"),
        ([PROMPT], {"max_new_tokens": 0}, "max_new_tokens"),
        ([PROMPT], {"repetition_penalty": 0}, "repetition_penalty"),
        ([PROMPT], {"max_new_tokens": 50}, "can never fit"),
    ],
)
def test_bad_requests_are_refused_before_anything_runs(compilations, prompts, settings, cause):
    engine = engine_for(TARGET, DRAFTER, cache_pages=4)
    compilations.clear()
    with pytest.raises(SpecdecError, match=cause):
        engine.generate(prompts, **{"max_new_tokens": 4} | settings)
    assert compilations == []
    assert not engine.step()
    assert engine.generate([PROMPT], max_new_tokens=4)[0].token_ids == greedy(TARGET, PROMPT, 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"draft_tokens": 0}, "draft_tokens"),
        ({"batch_size": 0}, "batch_size"),
        ({"mesh": (2,)}, "must be a Mesh"),
        ({"drafter": "ngram"}, "from_pretrained takes names"),
        ({"max_length": 257}, "limit is 256"),
        ({"memory_budget": 1000}, "holds no page"),
        ({"page_size": 8, "cp_interleave": 3}, "interleave must divide"),
        ({"draft_cache": "private"}, "draft_cache"),
        ({"implementation": "mosaic_gpu"}, "needs a Hopper GPU"),
        ({"drafter": tiny_drafter("dflash", TARGET), "draft_tokens": 6}, "at most 5"),
        ({"drafter": tiny_drafter("eagle", tiny_target(vocab_size=9))}, "another target"),
        ({"drafter": tiny_drafter("eagle3", tiny_target(layers=3))}, "another target"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(SpecdecError, match=cause):
        Engine(TARGET, **{"drafter": DRAFTER} | options)


def test_hosts_go_by_the_least_free_memory_among_them(monkeypatch):
    cards = [
        SimpleNamespace(
            memory_stats=lambda used=used: {"bytes_limit": 80 << 30, "bytes_in_use": used}
        )
        for used in (10 << 30, 30 << 30)
    ]
    monkeypatch.setattr(jax, "local_devices", lambda: cards)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for others, least in (60, 50), (20, 20):
        gathered = functools.partial(np.append, np.int32(others << 10))
        monkeypatch.setattr(sizes.multihost_utils, "process_allgather", gathered)
        assert sizes.free_bytes() == least << 30
    weights = [np.broadcast_to(np.int8(0), gibibytes << 30) for gibibytes in (10, 11)]
    assert [sizes.fits_again([x], Layout()) for x in weights] == [True, False]


def test_the_report_says_which_back_end_runs_and_why(engine):
    assert re.search(r"gqa: xla \(.*needs a Hopper GPU", engine.report())


@pytest.mark.slow
def test_a_round_leaves_the_garbage_collector_nothing_to_visit():
    def objects_kept(tokens):
        gc.collect()
        before = len(gc.get_objects())
        results = engine.generate([PROMPT] * 4, max_new_tokens=tokens)
        gc.collect()
        return len(gc.get_objects()) - before, sum(len(result.trace) for result in results)

    engine = engine_for(TARGET, DRAFTER)
    _, (few, short), (many, long) = map(objects_kept, (2, 2, 60))
    assert many - few < (long - short) / 4


@pytest.mark.parametrize("rows", slow_unless([2], [1, 2]))
def test_a_row_is_filled_again_before_the_host_hears_that_it_is_free(rows, monkeypatch):
    prompts = prompts_of(*range(3, 3 + 4 * rows))
    models = scripted_pair("eagle3", prompts, script=(3,))
    engine = engine_for(*models, batch_size=rows, rounds_per_call=2)
    decode, added = engine._runner.decode, []

    def counted(*args, **kwargs):
        call = decode(*args, **kwargs)
        added.append(call.reply.read()[1].added.sum(axis=0).tolist())
        return call

    monkeypatch.setattr(engine._runner, "decode", counted)
    # Each takes two calls, but could take eight for all that the host knows.
    results = engine.generate(prompts, max_new_tokens=17)
    assert [result.token_ids for result in results] == [greedy(models[0], p, 17) for p in prompts]
    busy = [sum(call) > 0 for call in added]
    assert busy == [True] * (len(busy) - 1) + [False]
    assert {len(call) for call in added} == {rows}

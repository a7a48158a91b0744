"""Nothing that one request, one drafter or one caller does can harm the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec import Draft, Engine, SpecdecError, Wrapper
from specdec.engine.request import Request
from specdec.engine.runner import Runner
from specdec.testing import tiny_drafter, tiny_target
from tests.helpers import assert_no_page_is_held, engine_for, greedy, pair, prompts_of
from tests.overflows import Insisting

TARGET, DRAFTER = pair("eagle")
BAD = 66
PROMPT, *OTHERS = prompts_of(20, 3, 12, 18, vocab=BAD)


def damaged(target):
    """Its token `BAD` has NaN for an embedding."""
    target.embed_tokens.weight[...] = target.embed_tokens.weight[...].at[BAD].set(jnp.nan)
    target.lm_head.weight[...] = target.lm_head.weight[...].at[BAD].set(0)
    return target


@pytest.mark.parametrize(
    ("family", "tree"),
    [("llama", False), pytest.param("deepseek_v3", True, marks=pytest.mark.slow)],
)
def test_nan_in_a_rejected_draft_ends_nothing_in_float32(family, tree):
    target = damaged(tiny_target(family))
    (result,) = engine_for(target, Insisting(BAD, tree)).generate([PROMPT], max_new_tokens=8)
    assert (result.token_ids, result.finish_reason) == (greedy(target, PROMPT, 8), "length")
    assert result.trace[0].drafted == [BAD] * 3


def test_one_requests_nan_leaves_the_prefix_cache_to_the_others():
    target = damaged(tiny_target())
    engine = engine_for(target, DRAFTER)
    engine.generate([OTHERS[2]], max_new_tokens=2)
    (spoilt,) = engine.generate([[*PROMPT, BAD, 1, 2]], max_new_tokens=2)
    assert spoilt.finish_reason == "error"
    for prompt in OTHERS[2], PROMPT:
        (result,) = engine.generate([prompt], max_new_tokens=6)
        assert (result.cached_tokens, result.token_ids) == (16, greedy(target, prompt, 6))


@pytest.mark.parametrize("place", [(Request, "append"), (Runner, "_take_in")], ids=lambda x: x[1])
def test_a_fault_in_one_requests_own_work_ends_it_alone(monkeypatch, place):
    engine = engine_for(TARGET, DRAFTER)
    handoff = engine.prefill(PROMPT, max_new_tokens=12)
    others = [engine.submit(prompt, max_new_tokens=12) for prompt in OTHERS]
    engine.step()
    victim, honest = engine.submit(handoff), getattr(*place)

    def faulty(self, *given):
        if victim._request in (self, getattr(given[0], "request", None)):
            raise OverflowError("out of range")
        return honest(self, *given)

    monkeypatch.setattr(*place, faulty)
    assert [job.result().token_ids for job in others] == [greedy(TARGET, p, 12) for p in OTHERS]
    assert (victim.result().finish_reason, victim.result().error) == (
        "error",
        "OverflowError: out of range",
    )
    assert_no_page_is_held(engine)


def test_after_a_fault_of_the_device_every_request_resumes(monkeypatch):
    engine, decode = engine_for(TARGET, DRAFTER), Runner.decode
    jobs = [engine.submit(prompt, max_new_tokens=12) for prompt in OTHERS]
    engine.step()
    engine.step()

    def failing(self, *given, **named):
        donated = self.state
        decode(self, *given, **named)
        self.state = donated
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "decode", failing)
        with pytest.raises(MemoryError):
            engine.step()
    assert [job.result().token_ids for job in jobs] == [greedy(TARGET, p, 12) for p in OTHERS]


class Scribbler(Wrapper):
    """Overwrites its cache's last twelve positions before the anchor."""

    def propose(self, target, caches, carry, context):
        junk = jnp.full((len(context.tokens), 12, 2, 12), 7.0)
        cache = context.view(-12, 12).write(caches[0], {"keys": junk, "values": junk})
        tokens = jnp.zeros((len(context.tokens), 3), int)
        return Draft(tokens, tokens == 0), (cache,)


def test_what_a_drafter_writes_before_the_anchor_reaches_no_page():
    engine = engine_for(TARGET, Scribbler(DRAFTER))
    engine.generate([PROMPT, [1]], max_new_tokens=6)
    stored = np.asarray(jax.tree.leaves(engine._runner.state.draft_cache))
    assert np.isfinite(stored).any()
    assert not (stored == 7).any()


@pytest.mark.slow
def test_a_float16_block_drafter_takes_huge_features_and_says_so_if_it_still_overflows():
    target = tiny_target(dtype=jnp.float16)
    drafter = tiny_drafter("dflash", target)
    engine = engine_for(target, drafter)
    (expected,) = engine.generate([PROMPT], max_new_tokens=6)

    # The norm that follows takes the factor out again.
    drafter.fc.weight[...] *= 2**15
    engine.update_weights(drafter=drafter)
    (result,) = engine.generate([PROMPT], max_new_tokens=6)
    np.testing.assert_allclose(
        result.trace[0].draft_logits, expected.trace[0].draft_logits, atol=0.05
    )

    for matrix in drafter.layers[0].mlp.up_proj, drafter.layers[0].mlp.down_proj:
        matrix.weight[...] *= 2**12
    engine.update_weights(drafter=drafter)
    with pytest.warns(RuntimeWarning, match="drafter's logits hold NaN.*bfloat16"):
        (result,) = engine.generate([PROMPT], max_new_tokens=6)
    assert result.token_ids == expected.token_ids
    assert [one.drafted for one in result.trace] == [[]] * 5


def test_the_caller_may_donate_any_weights_that_it_gave_or_was_given():
    train = jax.jit(lambda tree: jax.tree.map(lambda x: x + 0, tree), donate_argnums=0)
    models = pair("eagle")
    engine = engine_for(*models)
    models = train(models)
    train((engine.target, engine.drafter))
    assert engine.generate([PROMPT], max_new_tokens=4)[0].token_ids == greedy(TARGET, PROMPT, 4)
    engine.update_weights(*models)
    twin = engine.replace(drafter=models[1])
    train(models)
    assert jax.tree.leaves(models)[0].is_deleted()
    for one in engine, twin:
        assert one.generate([PROMPT], max_new_tokens=4)[0].token_ids == greedy(TARGET, PROMPT, 4)


def test_the_caller_may_overwrite_numpy_weights_that_it_gave():
    def aligned(x):  # to 64 bytes, which a CPU can use in place
        raw = np.empty(x.nbytes + 64, np.uint8)
        view = raw[-raw.ctypes.data % 64 :][: x.nbytes].view(x.dtype).reshape(x.shape)
        view[...] = x
        return view

    target = jax.tree.map(aligned, TARGET)
    engine = engine_for(target, DRAFTER)
    for x in jax.tree.leaves(target):
        x[...] = 0
    assert engine.generate([PROMPT], max_new_tokens=4)[0].token_ids == greedy(TARGET, PROMPT, 4)


@pytest.mark.slow
def test_a_lone_request_after_a_large_batch_runs_alone(monkeypatch, compilations):
    engine = engine_for(TARGET, None, batch_size=16)
    decode, widths = engine._runner.decode, []

    def counted(*given, **named):
        call = decode(*given, **named)
        widths.append(len(call.reply.read()[0]))
        return call

    monkeypatch.setattr(engine._runner, "decode", counted)
    engine.generate(prompts_of(*range(40, 56)))
    assert set(widths) == {16}  # its last requests compile nothing
    engine.generate([PROMPT], max_new_tokens=4)
    assert widths[-1] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"draft_tokens": 100_000}, "draft_tokens can be at most 128"),
        ({"tree": (1000, 24)}, "width can be at most 32"),
        ({"tree": (4, 100_000)}, "nodes can be at most 512"),
        ({"batch_size": 400_000}, "batch_size can be at most 16,384"),
        ({"prefill_tokens": 10**9}, "prefill_tokens can be at most"),
        ({"rounds_per_call": 10**6}, "rounds_per_call can be at most"),
        ({"microbatches": 10**4}, "microbatches can be at most"),
        ({"page_size": 10**9}, "page_size can be at most"),
        ({"bogus": 1}, "'bogus' is not one of target, drafter, .* draft_tokens, batch_size"),
    ],
)
def test_a_size_past_its_limit_is_refused_before_anything_is_looked_for(options, cause):
    with pytest.raises(SpecdecError, match=cause):
        Engine.from_pretrained("no/such-model", **options)


def test_an_unknown_setting_is_refused_with_the_valid_names():
    with pytest.raises(SpecdecError, match=r"'bogus' is not one of .*max_new_tokens.*temperature"):
        engine_for(TARGET, DRAFTER).generate([PROMPT], bogus=1)

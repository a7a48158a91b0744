"""Calls of several draft lengths in one engine. Requests set the lengths, so no clock does."""

import jax
import numpy as np
import pytest

from specdec.testing import tiny_drafter
from specdec.testing.reference import reference_draft
from tests.helpers import ATOL, engine_for, greedy, pair, prompts_of, slow_unless

PROMPTS = prompts_of(5, 11, 7)
NAMES = ["eagle3", "dflash", "glm_moe_dsa/mtp", "qwen3_5_text/model"]


@pytest.mark.parametrize("name", slow_unless(["eagle3"], NAMES))
def test_a_drafter_misses_nothing_while_it_drafts_nothing(name):
    target, drafter = pair(name)
    engine = engine_for(target, drafter, draft_tokens="auto", rounds_per_call=3)
    lengths = 26, 30, 5  # The last ends within a call.
    jobs = [
        engine.submit(prompt, max_new_tokens=count, draft_tokens=0)
        for prompt, count in zip(PROMPTS, lengths, strict=True)
    ]
    while len(jobs[0].token_ids) < 13:
        engine.step()
    # It reuses pages that were written without drafts, and makes the others' calls draft again.
    longer = engine.submit(PROMPTS[0] + jobs[0].token_ids, max_new_tokens=12, draft_tokens=2)
    *results, last = (job.result() for job in [*jobs, longer])
    assert last.cached_tokens == 16
    assert {len(one.drafted) for one in last.trace} == {2}

    for result in results:
        assert result.token_ids == greedy(target, result.prompt_token_ids, len(result.token_ids))
        assert not any(one.drafted for one in result.trace)
    for result in (*results[:2], last):
        drafting = [one for one in result.trace if one.draft_logits is not None]
        assert drafting
        assert result is last or drafting[0].emitted >= 13
        for one in drafting:
            text = result.prompt_token_ids + result.token_ids[: one.emitted]
            expected = reference_draft(target, drafter, text, 2).logits[0]
            np.testing.assert_allclose(one.draft_logits, expected, atol=ATOL)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the defaults are a CPU's")
def test_a_call_without_drafts_runs_more_rounds_on_the_pages_of_one_with_them():
    target, _ = pair("dflash")
    drafter = tiny_drafter("dflash", target, block_size=2)  # The shortest reserves the fewest.
    engine = engine_for(target, drafter, draft_tokens="auto", rounds_per_call=None)
    jobs = [engine.submit(prompt, max_new_tokens=21, draft_tokens=0) for prompt in PROMPTS]
    counts = set()
    for _ in range(10):
        engine.step()
        counts.add(len(jobs[0].token_ids))

    assert [job.token_ids for job in jobs] == [greedy(target, x, 21) for x in PROMPTS]
    assert counts - {0, 1} == {5, 9, 13, 17, 21}

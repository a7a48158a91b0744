"""Draft logits against each method's reference, at every depth, through the real paged round."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specdec.drafters.wrapper import Wrapper
from specdec.memory.dense import DenseView
from specdec.parallel.layout import Layout, make_mesh
from specdec.policy.params import SamplingParams
from specdec.round.start import init
from specdec.round.step import step
from tests.helpers import slow_unless
from tests.parity import loaded
from tests.parity.recordings import ASSISTANTS, DRAFTERS, MTP_TARGETS, Recording

# For each round, the drafts that each of two requests accepts.
ACCEPTED = np.array([[0, 3], [3, 0], [1, 2], [3, 0], [0, 1], [1, 0]])
# An EAGLE, a DFlash and an MTP run by default; compiling a round for the others takes a while.
QUICK = {"eagle31", "dflash_sliding", "deepseek_v3"}


class Steered(Wrapper):
    """Runs a drafter and reports its logits, but submits other tokens.

    A random drafter is nearly always rejected, so the test dictates how much is accepted.
    """

    def __init__(self, drafter, tokens):
        super().__init__(drafter)
        self.tokens = nnx.Variable(tokens)

    def propose(self, *args):
        draft, caches = self.inner.propose(*args)
        return draft.replace(tokens=self.tokens.get_value()), caches


@pytest.mark.parametrize("name", slow_unless(QUICK, DRAFTERS + MTP_TARGETS + ASSISTANTS))
def test_every_depth_of_every_round(name, compilations):
    assert_drafts_as_recorded(name, Layout(page_size=8), compilations)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dflash2_scaled", "peagle_reduced"])
def test_three_ranks_draft_the_same(name, compilations):
    assert_drafts_as_recorded(name, Layout(page_size=4, mesh=make_mesh(cp=3)), compilations)


def assert_drafts_as_recorded(name, layout, compilations):
    target, drafter = loaded.pair(name)
    arrays = Recording.load(name).arrays
    greedy, expected = arrays["tokens"], arrays["draft_logits"]
    prompt_length, depth = len(greedy) - len(expected), expected.shape[1]
    anchors = np.array([prompt_length, prompt_length + 2])
    state = init(
        target,
        drafter,
        [greedy[:anchor].tolist() for anchor in anchors],
        SamplingParams(max_new_tokens=20, ignore_eos=True),
        draft_tokens=depth,
        layout=layout,
        greedy_only=True,
    )
    run = jax.jit(lambda *given: step(*given))
    compilations.clear()
    for accepted in ACCEPTED:
        right = np.take(greedy, anchors[:, None] + 1 + np.arange(depth), mode="clip")
        tokens = (right + (np.arange(depth) >= accepted[:, None])) % target.config.vocab_size
        state, info = run(target, Steered(drafter, tokens.astype(np.int32)), state)
        wanted = expected[anchors - prompt_length]
        np.testing.assert_allclose(info.draft_logits, wanted, rtol=0, atol=1e-4)
        np.testing.assert_array_equal(info.accepted, accepted)
        anchors += accepted + 1
    assert compilations.count("jit(<lambda>)") == 1


@pytest.mark.parametrize("name", slow_unless(["dspark"], ["dspark", "dspark_reduced"]))
def test_dspark_confidence(name):
    target, drafter = loaded.pair(name)
    arrays = Recording.load(name).arrays

    @jax.jit
    def confidence(target, drafter, tokens, columns):
        context, anchor = tokens[:, :-1], tokens[:, -1:]
        features = target.uncached(context, drafter.taps).features
        caches = drafter.remember(features, DenseView.over(context.size), drafter.empty_caches())

        def view(causal):
            return DenseView.over(drafter.config.block_size, start=context.size, causal=causal)

        slots = drafter.denoise(target, anchor, view, caches)[0][0, 0]
        return drafter.confidence(slots, jnp.append(anchor, drafter.target_ids(columns[:-1])))

    columns = arrays["draft_logits"][-1].argmax(axis=-1)
    logits = confidence(target, drafter, arrays["tokens"][None], columns)
    np.testing.assert_allclose(logits, arrays["last_confidence"], rtol=0, atol=1e-4)

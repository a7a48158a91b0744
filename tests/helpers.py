"""What the tests of the round, the engine and the mesh share."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specdec import Engine, Tree, Wrapper, init
from specdec.engine.runner import copied
from specdec.memory.kind import FOREVER
from specdec.memory.kv_cache import KVCache
from specdec.testing import checks, tiny_drafter, tiny_target
from specdec.testing.reference import reference_logits

# Each drafter, on a target whose attention it is used with.
PAIRS = {
    "ngram": ("qwen2", "ngram"),
    "eagle": ("llama", "eagle"),
    "eagle3": ("qwen3", "eagle3"),
    "eagle3-mla": ("deepseek_v2", "eagle3"),
    "mtp": ("deepseek_v3", "mtp"),
    "dflash": ("qwen3", "dflash"),
    "dspark": ("llama", "dspark"),
    "model": ("llama", "model"),
}
LENGTH = 64
ATOL = 1e-4
assert_same = functools.partial(checks.assert_same_rounds, atol=ATOL)
# Sampling is a third of what there is to compile, so a test that wants it says so.
greedy_init = functools.partial(init, greedy_only=True)


def slow_unless(quick, cases):
    """Parameters for a test, of which only those in `quick` run by default."""
    assert set(quick) <= set(cases)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]


def pair(name, **settings):
    """A target and its drafter. "tree" is EAGLE-3 drafting a tree, "tree-mtp" MTP."""
    if name.startswith("tree"):
        target, drafter = pair(name.partition("-")[2] or "eagle3", **settings)
        return target, Tree(drafter, width=2, nodes=6)
    family, method = PAIRS.get(name) or name.split("/")
    target = tiny_target(family, **settings)
    return target, tiny_drafter(method, target)


def prompts_of(*lengths, vocab=67, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(vocab) for _ in range(length)] for length in lengths]


def greedy(target, prompt, count):
    """Plain greedy decoding with no cache and no engine."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(target, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


class Scripted(Wrapper):
    """Forced acceptance. Runs a real drafter for its logits, but drafts from the known answers.

    With its anchor at position p, a round gets `script[p % len(script)]` drafts right.
    """

    def __init__(self, inner, target, prompts, script, length=LENGTH):
        super().__init__(inner)
        self.max_draft_tokens = inner.max_draft_tokens or None  # `Plain` may be scripted too
        answers = [p + greedy(target, p, length - len(p)) for p in prompts]
        self.answers = nnx.data(jnp.asarray(answers))
        self.script = nnx.data(jnp.asarray(script))

    def propose(self, target, caches, carry, context):
        draft, caches = self.inner.propose(target, caches, carry, context)
        lengths, ahead = context.lengths[:, None], jnp.arange(context.draft_tokens)
        known = min(context.tokens.shape[1], self.answers.shape[1])
        agrees = context.tokens[:, None, :known] == self.answers[:, :known]
        mine = (agrees | (jnp.arange(known) > lengths[..., None])).all(-1).argmax(-1)
        right = jnp.take_along_axis(self.answers[mine], lengths + 1 + ahead, 1, mode="clip")
        wrong = ahead >= self.script[lengths % len(self.script)]
        tokens = (right + wrong) % target.config.vocab_size
        return draft.replace(tokens=tokens, valid=jnp.ones(tokens.shape, bool)), caches


def scripted_pair(name, prompts, script=(0, 3, 1, 3, 0, 2, 3)):
    """A pair whose rounds accept none, some and all of three drafts."""
    if name in ("ngram", "tree", "tree-mtp"):  # these have no logits; their own drafts are compared
        return pair(name)
    target, drafter = pair(name)
    return target, Scripted(drafter, target, prompts, script)


def poisoned(caches):
    def fill(x):
        return jax.device_put(np.full(x.shape, np.nan, x.dtype), x.sharding)

    # On a CPU the buffers may be NumPy's, which cannot be donated.
    return copied(jax.tree.map(fill, caches))


def paged(memories, table, layout, pages=10):
    """A cache full of NaN, in which requests have the pages of `table`."""
    cache = KVCache.allocate(memories, lambda retention: pages, layout, jnp.float32)
    return cache.replace(layers=poisoned(cache.layers), page_tables={FOREVER: jnp.array(table)})


def engine_for(target, drafter, tokenizer=None, **options):
    """A small engine whose pools are full of NaN, and whose pages come in shuffled order."""
    defaults = {"batch_size": 4, "page_size": 8, "max_length": LENGTH, "prefill_tokens": 32}
    defaults |= {"draft_tokens": 3, "rounds_per_call": 2, "draft_logits": True, "greedy_only": True}
    engine = Engine(target, drafter, tokenizer, **defaults | options)
    state = engine._runner.state
    engine._runner.state = state.replace(
        cache=poisoned(state.cache), draft_cache=poisoned(state.draft_cache)
    )
    for pool in page_pools(engine):
        random.Random(0).shuffle(pool.free)
    return engine


def page_pools(engine):
    return [pool for shard in engine._loop.scheduler.pools for pool in shard]


def assert_no_page_is_held(engine):
    for pool in page_pools(engine):
        assert not any(pool.holders)
        assert sorted([*pool.free, *pool.cached]) == list(range(len(pool.holders)))


def accepted_counts(results):
    return {one.accepted for result in results for one in result.trace}


def byte_tokenizer(template=None):
    """One token a byte, then <s>, </s> and <end>. It adds <s> itself, as Llama's does."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>", "<end>"])
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 256)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )

"""The part of `benchmarks.sparse` that compares rounds with IndexShare and without it."""

import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from benchmarks import sparse
from benchmarks.sparse import DRAFTS, LENGTH, PAGE_SIZE, TOP_K, Timers, normal
from specdec import Layout, Policy, SamplingParams, State, step
from specdec.drafters import index_share
from specdec.drafters.head import VocabConfig
from specdec.drafters.mtp import MTP, MTPConfig, without_index_share
from specdec.families.decoder import DecoderConfig, Transformer
from specdec.layers import config
from specdec.memory.kind import FOREVER, LayerCache
from specdec.memory.kv_cache import KVCache
from specdec.memory.tokens import Tokens
from specdec.policy.settings import Settings
from specdec.round.compiling import GPU_OPTIONS
from specdec.round.state import Requests, Status

PAGES = LENGTH // PAGE_SIZE + 2  # Room for the rounds that are timed.
LAYOUT = Layout(page_size=PAGE_SIZE, implementation="mosaic_gpu")


def time_drafter(batch: int) -> Timers:
    """A round's indexer and attention calls in the MTP layer, without its projections."""

    def one_round(mode: str, inputs: list[Any], cache: KVCache, lengths: Array) -> list[Array]:
        (pool,), ones = cache.layers, jnp.ones_like(lengths)
        # Draft-extend, in which every draft was accepted, and then the later steps.
        views = [cache.view(lengths - DRAFTS - 1, ones + DRAFTS, jnp.arange(DRAFTS + 1))]
        views += [cache.view(lengths + i, ones, jnp.arange(1)) for i in range(DRAFTS - 1)]
        outs, chosen = [], None
        for index, (view, (q, *indexing)) in enumerate(zip(views, inputs, strict=True)):
            choose = functools.partial(view.select, *indexing, pool, TOP_K)
            if index == 0 or mode == "unshared":
                chosen = choose()
            elif index == 1:
                seed = chosen[:, -1]
                if mode == "shared":
                    seed = index_share.seed_or_else(seed, lengths, lambda f=choose: f()[:, 0])[0]
                chosen = seed[:, None]
            outs.append(view.sparse_mla(q, pool, chosen, sparse.SCALE, sparse.RANK))
        return outs

    def inputs(rows: int) -> tuple[Array, ...]:
        return (
            normal(batch, rows, sparse.HEADS, sparse.WIDTH),
            normal(batch, rows, sparse.INDEX_HEADS, sparse.INDEX_WIDTH),
            normal(batch, rows, sparse.INDEX_HEADS, dtype="f4"),
        )

    def cache() -> KVCache:
        widths = {"latents": sparse.WIDTH, "index_keys": sparse.INDEX_WIDTH}
        pool = {name: normal(batch * PAGES, PAGE_SIZE, width) for name, width in widths.items()}
        layer = LayerCache(Tokens.of({name: (1, width) for name, width in widths.items()}), pool)
        return KVCache((layer,), {FOREVER: sparse.shuffled_table(batch, PAGES)}, LAYOUT)

    caches = [cache() for _ in range(sparse.pool_count(batch))] * 4
    lengths = jax.device_put(np.full(batch, LENGTH, np.int32))
    steps = [DRAFTS + 1] + [1] * (DRAFTS - 1)
    calls = [([inputs(rows) for rows in steps], cache, lengths) for cache in caches[:4]]
    # The last leaves out the branch on the seed's validity, to show what that costs.
    modes = "unshared", "shared", "shared_unchecked"
    return {mode: sparse.timer(functools.partial(one_round, mode), calls) for mode in modes}


def glm_shaped() -> DecoderConfig:
    """GLM-5.2 with 4 layers for its 78, one of them with an indexer, and 16 experts for its 256."""
    rope = config.RopeConfig(theta=8e6, interleaved=True)
    shared = config.MLAConfig(
        heads=64, q_rank=2048, kv_rank=512, nope_dim=192, rope_dim=64, value_dim=256, rope=rope
    )
    indexer = config.IndexerConfig(heads=32, head_dim=128, top_k=TOP_K, rope_dim=64, rope=rope)
    moe = config.MoEConfig(width=2048, experts=16, experts_per_token=8, shared_experts=1, scale=2.5)
    layer = functools.partial(config.LayerConfig, hidden=6144)
    first = layer(
        attention=dataclasses.replace(shared, indexer=indexer), mlp=config.MLPConfig(width=12288)
    )
    layers = (first, *[layer(attention=shared, mlp=moe)] * 3)
    return DecoderConfig(
        family="glm_moe_dsa", vocab_size=154_880, layers=layers, max_length=PAGES * PAGE_SIZE
    )


def time_round(batch: int) -> Timers:
    """Whole rounds of `specdec.step`, from caches that are filled with noise and not prefilled."""
    model = glm_shaped()
    mtp = MTPConfig(layer=model.mtp_layer, vocab=VocabConfig(size=154_880), index_share=True)
    prompt = [0] * LENGTH
    settings = Settings.stack(
        [Settings.of(prompt, SamplingParams(), model, model.max_length)] * batch
    )
    tokens = np.random.default_rng(0).integers(154_880, size=(batch, model.max_length), dtype="i4")

    def build() -> tuple[Transformer, MTP, Any]:
        options: dict[str, Any] = {"rngs": nnx.Rngs(0), "dtype": jnp.bfloat16}
        target, drafter = Transformer(model, **options), MTP(mtp, **options)
        pages = {"pages": lambda _: batch * PAGES, "layout": LAYOUT, "dtype": target.dtype}
        caches = [KVCache.allocate(model.memories, **pages).layers for model in (target, drafter)]
        return target, drafter, caches

    def state_for(target: Transformer, drafter: MTP, caches: Any) -> State:
        carry = jax.eval_shape(lambda t, d: d.init_carry(t, batch), target, drafter)
        carry = jax.tree.map(lambda x: np.full(x.shape, -1, x.dtype), carry)
        lengths, status = (np.full(batch, x, np.int32) for x in (LENGTH, Status.RUNNING))
        requests = Requests(tokens, lengths, status, settings, carry)
        cache, draft_cache = (KVCache(x, {FOREVER: np.asarray(table)}, LAYOUT) for x in caches)
        return State(requests, cache, draft_cache, Policy(), DRAFTS)

    def arguments(label: str, target: Transformer, drafter: MTP, caches: Any) -> tuple[Any, ...]:
        drafter = drafter if label == "shared" else without_index_share(drafter)
        return target, drafter, state_for(target, drafter, caches)

    # Nothing is allocated before this measurement's turn: the others need the card.
    table = sparse.shuffled_table(batch, PAGES)
    shapes = jax.eval_shape(build)
    noise, run = normal(4_194_301, dtype="f4"), jax.jit(step, donate_argnums=2)
    with ThreadPoolExecutor() as compiler:
        programs = {
            label: compiler.submit(run.lower(*arguments(label, *shapes)).compile, GPU_OPTIONS)
            for label in ("shared", "unshared")
        }
        fill = jax.jit(functools.partial(_noise_like, shapes)).lower(noise).compile()

    def measure(label: str) -> float:
        target, drafter, state = arguments(label, *fill(noise))

        def launch() -> Array:
            nonlocal state
            state, info = programs[label].result()(target, drafter, state)
            return info.added

        result = sparse.microseconds(launch)
        requests = jax.device_get(state.requests)
        assert (requests.status == Status.RUNNING).all(), "a request met NaN, or ran out of room"
        if label == "shared":
            assert index_share.valid_seed(requests.carry.seed, requests.lengths).all()
        return result

    return {label: functools.partial(measure, label) for label in programs}


def _noise_like[T](shapes: T, noise: Array) -> T:
    """Repeats one block of noise, of prime length so that rows differ: little to compile."""

    def fill(path: jax.tree_util.KeyPath, like: Any, start: int) -> Array:
        if like.ndim == 1:
            return jnp.ones(like.shape, like.dtype)
        index = jnp.arange(math.prod(like.shape), dtype=jnp.uint32).reshape(like.shape) + start
        is_cache = path[0] == jax.tree_util.SequenceKey(2)
        scale = 1 if is_cache else like.shape[-1] ** -0.5
        return (noise[index % len(noise)] * scale).astype(like.dtype)

    leaves, tree = jax.tree.flatten_with_path(shapes)
    return tree.unflatten(fill(*leaf, i * 100_003) for i, leaf in enumerate(leaves))

"""Trains a small GLM-5.2-shaped model on Python's standard library, and measures IndexShare on it.

    python -m benchmarks.index_share train FOLDER [--steps N]
    python -m benchmarks.index_share measure FOLDER [--output FILE]

Tokens are bytes. As in DeepSeek-V3.2, attention is dense at first, and each indexer learns to
imitate it. As in GLM-5.2, the MTP layer's later steps are trained on its first step's keys.
"""

import argparse
import dataclasses
import functools
import json
import sysconfig
import time
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import specdec
from pallas_kernels.products import einsum
from specdec.checkpoints import save_target
from specdec.drafters.head import VocabConfig
from specdec.drafters.mtp import MTP, MTPConfig, without_index_share
from specdec.families.decoder import DecoderConfig, Transformer
from specdec.layers import config
from specdec.layers.decoder import DecoderLayer
from specdec.layers.moe import MoE
from specdec.memory.dense import DenseView
from specdec.memory.kind import LayerCache
from specdec.memory.tokens import Tokens
from specdec.memory.view import Entries

BATCH, LENGTH, TOP_K, DRAFTS = 8, 96, 12, 5
DENSE_SHARE = 0.3  # Of the training steps.

type Models = tuple[Transformer, MTP]


def read_text(held_out: bool) -> np.ndarray:
    """The library's modules, without its tests. One file in twenty is held out."""
    root, skipped = Path(sysconfig.get_path("stdlib")), {"test", "site-packages", "encodings"}
    names = sorted(path.relative_to(root) for path in root.rglob("*.py"))
    names = [name for name in names if not skipped & set(name.parts)]
    names = [name for name in names if (zlib.crc32(bytes(name)) % 20 == 0) == held_out]
    return np.frombuffer(b"".join((root / name).read_bytes() for name in names), np.uint8)


def windows(text: np.ndarray, count: int, length: int, rng: np.random.Generator) -> np.ndarray:
    starts = rng.integers(len(text) - length, size=(count, 1))
    return text[starts + np.arange(length)].astype(np.int32)


def new_models() -> Models:
    """Four layers, of which every other shares indices, and an MTP layer."""
    rope = config.RopeConfig(interleaved=True)
    indexer = config.IndexerConfig(heads=4, head_dim=16, top_k=TOP_K, rope_dim=8, rope=rope)
    shared = config.MLAConfig(
        heads=2, q_rank=32, kv_rank=32, nope_dim=16, rope_dim=8, value_dim=32, rope=rope
    )
    full = dataclasses.replace(shared, indexer=indexer)
    moe = config.MoEConfig(width=32, experts=4, experts_per_token=2, shared_experts=1)
    parts = (full, config.MLPConfig(width=160)), (shared, moe), (full, moe), (shared, moe)
    layers = tuple(config.LayerConfig(hidden=64, attention=a, mlp=mlp) for a, mlp in parts)
    model = DecoderConfig(family="glm_moe_dsa", vocab_size=256, layers=layers, max_length=128)
    mtp = MTPConfig(layer=model.mtp_layer, vocab=VocabConfig(size=256), index_share=True)
    rng = np.random.default_rng(0)

    def fill(path: jax.tree_util.KeyPath, like: Any) -> np.ndarray:
        if like.ndim == 1:
            return np.full(like.shape, "bias" not in jax.tree_util.keystr(path), np.float32)
        return rng.standard_normal(like.shape, np.float32) * 0.5 * like.shape[-1] ** -0.5

    def build() -> Models:
        return Transformer(model, rngs=nnx.Rngs(0)), MTP(mtp, rngs=nnx.Rngs(0))

    return jax.tree.map_with_path(fill, jax.eval_shape(build))


def empty(layer: DecoderLayer) -> LayerCache:
    return LayerCache(Tokens.of(layer.self_attn.cache_spec))


class Lesson:
    """A view of whole sequences that also works out how far the indexers are from attention."""

    layout = specdec.Layout(implementation="xla")

    def __init__(self, dense: Array) -> None:
        self.causal, self.dense = DenseView.over(LENGTH), dense
        self.positions, self.step, self.loss = self.causal.positions, 0, jnp.zeros(())

    def write(self, cache: LayerCache, entries: Entries) -> LayerCache:
        # Nothing attends to what later draft steps write.
        return cache if self.step else self.causal.write(cache, entries)

    def select(self, q: Array, weights: Array, cache: LayerCache, k: int) -> Array:
        self.scores = self.causal.index_scores(q, weights, cache.stored["index_keys"])
        return self.causal.select(q, weights, cache, k)

    def sparse_mla(
        self, q: Array, cache: LayerCache, chosen: Array, scale: float, rank: int
    ) -> Array:
        mask = jnp.where(self.dense, self.causal.mask, self.causal.among(chosen))
        latents = cache.stored["latents"][:, :, 0]
        logits = scale * einsum("bqhd,bsd->bqhs", q, latents)
        attention = jax.nn.softmax(logits, where=mask[:, :, None])
        if not self.step:
            teacher = jax.lax.stop_gradient(attention.mean(axis=2))
            student = jax.nn.log_softmax(jnp.where(mask, self.scores, -1e30))
            self.loss -= (teacher * student).sum(axis=-1).mean()
        return einsum("bqhs,bsd->bqhd", attention, latents[..., :rank])

    def narrowed(self, layer: DecoderLayer, x: Array) -> tuple[Any, LayerCache]:
        return layer.narrow(jax.lax.stop_gradient(x), self, empty(layer))


def run(layer: DecoderLayer, x: Array, view: Any, cache: LayerCache) -> tuple[Array, LayerCache]:
    """The layer, with every expert applied to every token: for four, faster than sorting."""
    if not isinstance(moe := layer.mlp, MoE):
        return layer(x, view, cache)
    attended, cache = layer.self_attn(layer.normed(x), view, cache)
    h = layer.post_attention_layernorm(x + attended)
    gate, up = (
        einsum("bqi,eoi->bqeo", h, w[...]) for w in (moe.experts.gate_proj, moe.experts.up_proj)
    )
    chosen, weights = moe.gate(h)
    weights = (jax.nn.one_hot(chosen, gate.shape[2]) * weights[..., None]).sum(axis=2)
    inner = jax.nn.silu(gate) * up * weights[..., None]
    routed = einsum("bqei,eoi->bqo", inner, moe.experts.down_proj[...])
    return x + attended + routed + moe.shared_experts(h, view.layout), cache


def losses(models: Models, tokens: Array, dense: Array) -> tuple[Array, Array]:
    """The total, and the nats a byte of the target and of each draft."""
    (target, mtp), lesson = models, Lesson(dense)

    def ahead(count: Array | int) -> Array:
        return jax.lax.dynamic_slice_in_dim(tokens, count, LENGTH, axis=1)

    def nats(hidden: Array, count: Array | int) -> Array:
        logits = target.logits(hidden)
        return optax.softmax_cross_entropy_with_integer_labels(logits, ahead(count)).mean()

    x = target.embed_tokens(ahead(0))
    for layer in target.layers:
        cache = empty(layer)
        if layer.has_indexer:
            view, cache = lesson.narrowed(layer, x)
        x, _ = run(layer, x, view, cache)
    hidden = target.norm(x)

    x = mtp.layer_input(target, hidden, ahead(1))
    view, cache = lesson.narrowed(mtp.layer, x)
    x, cache = run(mtp.layer, x, view, cache)
    lesson.step, first = 1, mtp.norm(x)

    def later(state: Array, step: Array) -> tuple[Array, Array]:
        lesson.positions = lesson.causal.positions + step
        x = mtp.layer_input(target, state, ahead(step + 1))
        state = mtp.norm(run(mtp.layer, x, view, cache)[0])
        return state, nats(state, step + 2)

    rest = jax.lax.scan(later, first, jnp.arange(1, DRAFTS))[1]
    each = jnp.concatenate([jnp.stack([nats(hidden, 1), nats(first, 2)]), rest])
    return each[0] + each[1:].mean() + 0.1 * lesson.loss, each


def train(folder: Path, steps: int) -> None:
    start, text, rng = time.perf_counter(), read_text(held_out=False), np.random.default_rng(0)
    schedule = optax.warmup_cosine_decay_schedule(0, 6e-3, steps // 20, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule, b2=0.95))
    # As one vector, the optimizer is a few kernels to compile and not a few for each weight.
    leaves, tree = jax.tree.flatten(new_models())
    weights, ends = np.concatenate(leaves, axis=None), np.cumsum([x.size for x in leaves])

    def unpack(weights: Any) -> Models:
        parts = (np if isinstance(weights, np.ndarray) else jnp).split(weights, ends[:-1])
        return tree.unflatten(x.reshape(like.shape) for x, like in zip(parts, leaves, strict=True))

    @jax.jit
    def update(weights: Array, state: Any, tokens: Array, dense: Array) -> tuple[Array, Any, Array]:
        gradient, each = jax.grad(lambda w: losses(unpack(w), tokens, dense), has_aux=True)(weights)
        change, state = optimizer.update(gradient, state)
        return weights + change, state, each

    print(f"{len(weights):,} parameters, {len(text):,} bytes of text", flush=True)
    state = optimizer.init(weights)
    for step in range(steps):
        tokens = windows(text, BATCH, LENGTH + DRAFTS + 1, rng)
        weights, state, each = update(weights, state, tokens, step < DENSE_SHARE * steps)
        if step % 200 == 0 or step == steps - 1:
            shown = " ".join(f"{x:.2f}" for x in np.asarray(each))
            print(f"step {step}, {time.perf_counter() - start:.0f} s: nats {shown}", flush=True)
    target, mtp = unpack(np.asarray(weights))
    save_target(target, folder, mtp=mtp)


@functools.partial(jax.jit, static_argnames="with_seeds")
def acceptance(target: Transformer, mtp: MTP, state: Any, stale: Array, with_seeds: bool) -> Array:
    """Each request's tokens and rounds. With `stale` 1 a seed is a round old; with 2, the first."""

    def one_round(loop: tuple[Any, Any, Array]) -> tuple[Any, Any, Array]:
        state, old, counts = loop
        if with_seeds:
            carry = state.requests.carry
            seed, old = jnp.where(stale, old, carry.seed), jnp.where(stale == 2, old, carry.seed)
            state = state.replace(requests=state.requests.replace(carry=carry._replace(seed=seed)))
        state, info = specdec.step(target, mtp, state)
        return state, old, counts + jnp.stack([info.added, info.added > 0])

    counts = jnp.zeros((2, len(state.requests.tokens)), jnp.int32)
    loop = state, state.requests.carry.seed if with_seeds else None, counts
    return jax.lax.while_loop(lambda loop: loop[0].requests.live.any(), one_round, loop)[2]


def measure(folder: Path, output: Path | None) -> None:
    """Acceptance length over 48 bytes after each of 256 held-out prompts of 48 bytes."""
    target = specdec.load_target(folder, dtype="float32")
    mtp = specdec.load_mtp(folder, target)[0]
    prompts = windows(read_text(held_out=True), 256, 48, np.random.default_rng(1)).tolist()
    arms = {
        "sharing on": (mtp, 0),
        "seed one round old": (mtp, 1),
        "seed never renewed": (mtp, 2),
        "sharing off": (without_index_share(mtp), 0),
    }
    report: dict[str, dict[str, list[float]]] = {}
    for temperature in (0.0, 1.0):
        params = specdec.SamplingParams(max_new_tokens=48, temperature=temperature)
        for name, (drafter, stale) in arms.items():
            state = specdec.init(target, drafter, prompts, params, draft_tokens=DRAFTS)
            tokens, rounds = np.asarray(acceptance(target, drafter, state, stale, drafter is mtp))
            mean = tokens.sum() / rounds.sum()
            error = np.linalg.norm(tokens - mean * rounds) / rounds.sum()  # Over prompts.
            print(f"temperature {temperature}, {name}: {mean:.2f} ± {error:.2f}", flush=True)
            row = report.setdefault(f"temperature {temperature}", {})
            row[name] = [round(float(x), 3) for x in (mean, error)]
    if output:
        output.write_text(json.dumps(report, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=("train", "measure"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--output", type=Path, help="write means and standard errors here as JSON")
    args = parser.parse_args()
    if args.action == "train":
        train(args.folder, args.steps)
    else:
        measure(args.folder, args.output)


if __name__ == "__main__":
    main()

"""A small sparse model, and its MTP layer's drafts in NumPy: no cache, no views, no absorption."""

import dataclasses

import jax
import numpy as np

from specdec.checkpoints.weights import named_tensors
from specdec.drafters.head import VocabConfig
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.families.decoder import Transformer
from specdec.testing.tiny import randomized, tiny_target

DRAFTS = 5


def _models():
    """GLM's attention, with a layer that shares indices. Experts would only add compile time."""
    config = tiny_target("glm_moe_dsa").config
    layers = tuple(dataclasses.replace(x, mlp=config.layers[0].mlp) for x in config.layers)
    config = dataclasses.replace(config, layers=layers)
    mtp = MTPConfig(layer=config.mtp_layer, vocab=VocabConfig(size=67), index_share=True)
    target = randomized(lambda rngs: Transformer(config, rngs=rngs))
    return target, randomized(lambda rngs: MTP(mtp, rngs=rngs), seed=1)


TARGET, SHARING = _models()
_ATTENTION = SHARING.config.layer.attention
TOP_K = _ATTENTION.indexer.top_k
_WEIGHTS = {name: x.astype(float) for name, x in named_tensors(SHARING).items()}
_target_states = jax.jit(lambda target, tokens: target.uncached(tokens).hidden)


def _linear(name, x):
    return x @ _WEIGHTS[f"{name}.weight"].T


def _norm(name, x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * _WEIGHTS[f"{name}.weight"]


def _rotate(x, position):
    """Turns adjacent pairs among the first `rope_dim` channels."""
    width = _ATTENTION.rope_dim
    angles = np.multiply.outer(position, 1e4 ** -(np.arange(0, width, 2) / width))
    turned = (x[..., 0:width:2] + 1j * x[..., 1:width:2]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag, x[..., width:]], axis=-1)


def _choose(h, q_latent):
    name, indexer = "layer.self_attn.indexer", _ATTENTION.indexer
    keys = _linear(f"{name}.wk", h)
    keys = _norm(f"{name}.k_norm", keys - keys.mean(-1, keepdims=True))
    keys = _rotate(keys + _WEIGHTS[f"{name}.k_norm.bias"], np.arange(len(h)))
    q = _rotate(_linear(f"{name}.wq_b", q_latent).reshape(indexer.heads, -1), len(h) - 1)
    scores = _linear(f"{name}.weights_proj", h[-1]) @ np.maximum(q @ keys.T, 0)
    return np.sort(np.argsort(-scores, kind="stable")[:TOP_K])


def _last_row(x, chosen):
    """The layer's output for the last of its inputs, and the positions that it attended to."""
    name, c = "layer.self_attn", _ATTENTION
    h = _norm("layer.input_layernorm", x)
    q_latent = _norm(f"{name}.q_a_layernorm", _linear(f"{name}.q_a_proj", h[-1]))
    chosen = _choose(h, q_latent) if chosen is None else chosen
    q = _linear(f"{name}.q_b_proj", q_latent).reshape(c.heads, -1)
    latent, rope = np.split(_linear(f"{name}.kv_a_proj_with_mqa", h[chosen]), [c.kv_rank], -1)
    heads = _linear(f"{name}.kv_b_proj", _norm(f"{name}.kv_a_layernorm", latent))
    keys, values = np.split(heads.reshape(len(chosen), c.heads, -1), [c.nope_dim], -1)
    scores = np.einsum("hd,shd->hs", q[:, : c.nope_dim], keys)
    scores += _rotate(q[:, c.nope_dim :], len(x) - 1) @ _rotate(rope, chosen).T
    weights = np.exp(scores / np.sqrt(c.nope_dim + c.rope_dim))
    attended = np.einsum("hs,shd->hd", weights / weights.sum(1, keepdims=True), values)
    y = x[-1] + _linear(f"{name}.o_proj", attended.ravel())
    h = _norm("layer.post_attention_layernorm", y)
    gate, up = _linear("layer.mlp.gate_proj", h), _linear("layer.mlp.up_proj", h)
    return _norm(
        "norm", y + _linear("layer.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    ), chosen


def draft(history, indexed_steps=(0,)):
    """Draft logits at each depth after `history`, and the first step's choice: the seed.

    The indexer runs in `indexed_steps`, and every other step reuses its latest choice.
    """
    padded = np.pad(np.asarray(history, np.int32), (0, 64 - len(history)))
    states = np.asarray(_target_states(TARGET, padded[None]), float)[0, : len(history) - 1]
    embedding, head = np.asarray(TARGET.embed_tokens.weight[...]), np.asarray(TARGET.head)
    tokens, logits, choices = list(history[1:]), [], []
    for step in range(DRAFTS):
        parts = [_norm("enorm", embedding[tokens].astype(float)), _norm("hnorm", states)]
        x = _linear("eh_proj", np.concatenate(parts, axis=-1))
        state, chosen = _last_row(x, None if step in indexed_steps else choices[-1])
        logits.append(head @ state)
        choices.append(chosen)
        tokens, states = [*tokens, logits[-1].argmax()], np.vstack([states, state])
    return np.array(logits), np.pad(choices[0], (0, TOP_K - len(choices[0])), constant_values=-1)

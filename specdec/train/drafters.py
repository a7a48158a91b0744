"""New drafters, shaped after their target."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specdec.drafters.dflash import DFlash, DFlashConfig
from specdec.drafters.dflash2 import DFlash2, DFlash2Config
from specdec.drafters.dspark import DSpark, DSparkConfig
from specdec.drafters.eagle3 import Eagle3, Eagle3Config
from specdec.drafters.head import NeuralDrafter, Offsets, VocabConfig
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.drafters.peagle import PEagle, PEagleConfig
from specdec.errors import SpecdecError
from specdec.families.target import FINAL, Target, TargetConfig
from specdec.layers.config import GQAConfig, LayerConfig
from specdec.layers.norms import recentred
from specdec.train.batches import Example
from specdec.train.recipe import Recipe


def new_drafter(
    target: Target, examples: Sequence[Example], recipe: Recipe | None = None
) -> NeuralDrafter:
    """An untrained drafter that borrows the target's embedding and head.

    A reduced vocabulary holds the examples' most frequent supervised tokens.

    >>> from specdec.testing import tiny_target
    >>> examples = [Example.of([1], [9, 4, 9, 4, 7])]
    >>> new_drafter(tiny_target(), examples, Recipe(draft_vocab=2)).vocab.tolist()
    [4, 9]
    """
    drafter = _initialised(blueprint(target.config, recipe := recipe or Recipe()), recipe.seed)
    if drafter.d2t is not None:
        if not examples:
            raise SpecdecError("a reduced vocabulary is chosen from examples, and there are none")
        tokens, supervised = (np.concatenate(parts) for parts in zip(*examples, strict=True))
        # Prompts only break ties: they hold the words that answers might have copied.
        weights, size = np.where(supervised, 1, 1e-3), target.config.vocab_size
        ranked = np.argsort(-np.bincount(tokens, weights, minlength=size), kind="stable")
        ids = np.sort(ranked[: drafter.d2t.shape[0]])
        drafter.d2t = Offsets(jax.device_put((ids - np.arange(len(ids))).astype(np.int32)))
    return drafter


def blueprint(model: TargetConfig, recipe: Recipe) -> Callable[..., NeuralDrafter]:
    """The constructor of a recipe's drafter. Refuses a shape that does not fit the target."""
    size, depth = model.vocab_size, model.depth
    wanted = recipe.draft_vocab or (16_384 if recipe.method in ("eagle3", "peagle") else size)
    vocab = VocabConfig(size=size, draft_size=wanted if wanted < size else None)
    taps = recipe.taps or (1 + (depth > 5), depth // 2, max(depth - 3, depth // 2 + 1))
    if max(taps) > depth:
        raise SpecdecError(f"taps must be from 0 to the target's {depth} layers, got {list(taps)}")
    if recipe.method in ("dflash", "dflash2") and not vocab.draft_size:
        # In Z Lab's layout the last layer's output is the normed one.
        taps = tuple(FINAL if tap == depth else tap for tap in taps)
    tapped: dict[str, Any] = {"vocab": vocab, "taps": taps, "target_hidden": model.hidden}

    if recipe.method == "mtp":
        return partial(MTP, MTPConfig(layer=model.mtp_layer, vocab=vocab))

    is_eagle, count = recipe.method in ("eagle3", "peagle"), 3 if recipe.in_blocks else 1
    tapped["layers"] = (_layer(model, recipe, qk_norm=not is_eagle),) * (recipe.layers or count)
    # Residual streams grow by orders of magnitude with depth, so each tap has its own norm.
    eagle: dict[str, Any] = tapped | {"fc_norm": True, "norm_output": True}
    mask, rank = size - 1, min(model.hidden // 2, 256)  # a reserved or a very rare token
    block: dict[str, Any] = tapped | {"mask_token_id": mask, "block_size": recipe.drafts + 1}
    block["causal"] = (False,) * len(tapped["layers"])
    match recipe.method:
        case "eagle3":
            return partial(Eagle3, Eagle3Config(lookup=recipe.lookup or 0, **eagle))
        case "peagle":
            return partial(PEagle, PEagleConfig(mask_token_id=mask, drafts=recipe.drafts, **eagle))
        case "dspark":
            block |= {"sample_from_anchor": True, "block_size": recipe.drafts}
            return partial(DSpark, DSparkConfig(markov_rank=rank, **block))
        case "dflash2":
            if vocab.draft_size:
                raise SpecdecError("DFlash 2 drafts from the whole vocabulary: give no draft_vocab")
            block |= {"conv_group_size": math.gcd(model.hidden, 16), "selector_rank": rank}
            return partial(DFlash2, DFlash2Config(selector_top_k=min(size, 16), **block))
    return partial(DFlash, DFlashConfig(**block))


def _layer(model: TargetConfig, recipe: Recipe, *, qk_norm: bool) -> LayerConfig:
    layer = model.draft_layer
    attention = layer.attention
    assert isinstance(attention, GQAConfig)
    if attention.heads % (kv_heads := recipe.kv_heads or attention.kv_heads):
        raise SpecdecError(
            f"kv_heads must divide the {attention.heads} attention heads, got {kv_heads}"
        )
    attention = dataclasses.replace(attention, kv_heads=kv_heads, qk_norm=qk_norm)
    return dataclasses.replace(layer, attention=attention)


def _initialised(build: Callable[..., NeuralDrafter], seed: int) -> NeuralDrafter:
    """Draws the weights on the host: nothing is compiled, and every process gets the same."""
    rng = np.random.default_rng(seed)

    def fill(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> jax.Array:
        values, name = np.zeros(like.shape), jax.tree_util.keystr(path)
        if "base_kernel" in name:  # With no projection either, a convolution changes nothing.
            values[:, 0] = 1
        elif like.ndim == 1:
            values += "bias" not in name
        elif "kernel_projection" not in name and "lookup" not in name:
            values = rng.standard_normal(like.shape, np.float32) * 0.5 / like.shape[-1] ** 0.5
        return jax.device_put(values.astype(like.dtype))

    shapes = jax.eval_shape(lambda: build(rngs=nnx.Rngs(0), dtype=jnp.float32))
    return recentred(jax.tree.map_with_path(fill, shapes))

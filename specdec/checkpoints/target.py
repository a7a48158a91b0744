"""Causal language models in transformers' layout."""

import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from specdec.checkpoints import mtp as mtp_layout
from specdec.checkpoints.families import FAMILIES, family_name
from specdec.checkpoints.folder import read_config, write_folder
from specdec.checkpoints.json_config import JsonConfig
from specdec.checkpoints.layers import read_layers, write_layers
from specdec.checkpoints.source import Source, resolve
from specdec.checkpoints.tensors import Tensor, read_tensors, same
from specdec.checkpoints.weights import Place, fill, named_tensors, weight_type
from specdec.drafters.mtp import MTP
from specdec.models.config import ModelConfig, RopeConfig
from specdec.models.transformer import Transformer

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_IS_DRAFTER = "this checkpoint is a drafter, not a target"


def load_target(
    source: Source, *, dtype: DTypeLike | None = None, place: Place | None = None
) -> Transformer:
    """Loads a model from a Hub id or a folder, with no conversion step.

    Args:
        source: A Hub id or a folder.
        dtype: By default float32 on CPU, and elsewhere the checkpoint's 16-bit type or bfloat16.
        place: Maps a weight's path and shape to its sharding. Each process then reads only the
            slices that its devices hold.

    Raises:
        CheckpointError: The checkpoint is missing, damaged or unsupported.
    """
    folder = resolve(source)
    config = read_config(folder)
    if "speculators_model_type" in config:
        raise config.error(_IS_DRAFTER)
    family = family_name(config)
    layers = read_layers(config, family)
    extra = range(len(layers), len(layers) + mtp_layout.layer_count(config))

    def is_own(name: str) -> bool:
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return layer is None or int(layer[1]) not in extra

    tensors = read_tensors(folder, config, is_own)
    if tensors.keys() & {"fc.weight", "eh_proj.weight"}:
        raise config.error(_IS_DRAFTER)
    tied = config.flag("tie_word_embeddings") and not _has_own_head(tensors)
    if tied:
        tensors.pop(HEAD, None)
    model = ModelConfig(
        family=family,
        vocab_size=config.size("vocab_size"),
        layers=layers,
        max_length=_max_length(config.over(FAMILIES[family].defaults), layers[0].attention.rope),
        tied=tied,
        eos_ids=_eos_ids(folder, config),
    )
    dtype = _default_type(tensors) if dtype is None else weight_type(dtype)
    build = partial(Transformer, model, dtype=dtype)
    return fill(build, tensors, where=folder, place=place, spelling=_spelling)


def save_target(target: Transformer, folder: Source, *, mtp: MTP | None = None) -> Path:
    """Writes a model, and optionally its MTP layer, as transformers does. No tokenizer is saved."""
    model = target.config
    family = family_name(JsonConfig({"model_type": model.family}, "the model's family"))
    config = write_layers(model.layers, family) | {
        "architectures": [FAMILIES[family].architecture],
        "dtype": target.dtype.name,
        "vocab_size": model.vocab_size,
        "max_position_embeddings": model.max_length,
        "tie_word_embeddings": model.tied,
        "bos_token_id": None,
        "eos_token_id": list(model.eos_ids) or None,
        "num_nextn_predict_layers": int(mtp is not None),
        **mtp_layout.sharing_keys(mtp),
    }
    tensors = named_tensors(target, spelling=_spelling)
    if mtp is not None:
        tensors |= mtp_layout.tensors_inside(mtp, target)
    return write_folder(folder, config, tensors)


def _spelling(path: str) -> str:
    return path if path == HEAD else f"model.{path}"


def _has_own_head(tensors: dict[str, Tensor]) -> bool:
    """As in transformers, a stored head that differs from the embedding overrules the tie flag."""
    return HEAD in tensors and EMBEDDING in tensors and not same(tensors[HEAD], tensors[EMBEDDING])


def _max_length(config: JsonConfig, rope: RopeConfig) -> int:
    # Qwen's recipe for long context adds YaRN and leaves max_position_embeddings as it was.
    stretched = int(rope.factor * rope.original_length) if rope.kind == "yarn" else 0
    return max(config.size("max_position_embeddings"), stretched)


def _eos_ids(folder: Path, config: JsonConfig) -> tuple[int, ...]:
    ids = config.counts("eos_token_id", ())
    if (path := folder / "generation_config.json").exists():
        ids += JsonConfig.read(path).counts("eos_token_id", ())
    if max(ids, default=0) >= 2**31:
        raise config.error(f"eos_token_id {max(ids)} is not a token id")
    return tuple(dict.fromkeys(ids))


def _default_type(tensors: dict[str, Tensor]) -> DTypeLike:
    if jax.default_backend() == "cpu":
        return jnp.float32
    is_half = EMBEDDING in tensors and tensors[EMBEDDING].dtype == jnp.float16
    return jnp.float16 if is_half else jnp.bfloat16

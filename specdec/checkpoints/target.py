"""Causal language models in transformers' format."""

import re
import warnings
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.rounding import Scheme
from specdec.checkpoints import mtp as mtp_format
from specdec.checkpoints import multimodal
from specdec.checkpoints.folder import check_writable, read_config, write_folder
from specdec.checkpoints.source import Source, find
from specdec.checkpoints.tensors import Tensor, Transposed, read_tensors, same
from specdec.checkpoints.weights import (
    Place,
    Spelling,
    fill,
    gathered,
    listed,
    named_tensors,
    weight_type,
)
from specdec.drafters.mtp import MTP
from specdec.errors import CheckpointError
from specdec.families.family import HEAD, Family
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.unknown import check_keys
from specdec.families.registry import FAMILIES, read_target
from specdec.families.target import Target, TargetConfig
from specdec.layers.quantization import check_scheme

_IS_DRAFTER = "this checkpoint is a drafter, not a target"
_DRAFTER_KEYS = ("speculators_model_type", "draft_vocab_size", "dflash_config", "target_layer_ids")
_KEYS = {"vocab_size", "tie_word_embeddings", "quantization_config", "is_causal", *mtp_format.KEYS}


def load_target(
    source: Source,
    *,
    dtype: DTypeLike | None = None,
    place: Place | None = None,
    quantize: Scheme | None = None,
) -> Target:
    """Loads a model from a Hub id or a folder, with no conversion step.

    Args:
        source: A folder, a Hub id, or `id@revision`.
        dtype: By default float32 on CPU, and elsewhere the checkpoint's 16-bit type or bfloat16.
        place: Maps a weight's path and shape to its sharding. Each process then reads only the
            slices that its devices hold.
        quantize: Rounds the linear layers and experts as they load: "fp8", "fp8_block", "int4",
            "mxfp4" or "nvfp4". Those that are stored quantised stay as they are.

    Raises:
        CheckpointError: The checkpoint is missing, damaged or unsupported.

    >>> import tempfile
    >>> from specdec.testing import tiny_target
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     load_target(save_target(tiny_target("qwen3"), folder), dtype="bfloat16").dtype
    dtype(bfloat16)
    """
    check_scheme(quantize)
    dtype, found = None if dtype is None else weight_type(dtype), find(source)
    model = read_target_config(found.folder)
    folder = found.fetch_weights()
    config, family = read_config(folder), FAMILIES[model.family]
    tensors = _own_tensors(folder, config, model)
    spelling = _spelling(family, tensors)
    flagged = config.over(family.defaults).flag("tie_word_embeddings")
    head = tensors.get(spelling(HEAD))
    if flagged and head is not None:  # of two tied tensors, some savers keep only this one
        tensors.setdefault(spelling(family.embedding), head)
    embedding = tensors.get(spelling(family.embedding))
    # As in transformers, a stored head that differs from the embedding overrules the tie flag.
    tied = flagged and (head is None or embedding is None or same(head, embedding))
    if tied:
        tensors.pop(spelling(HEAD), None)
    dtype = _default_type(embedding) if dtype is None else dtype
    build = partial(
        family.build, read_target(config, tied=tied, eos_ids=model.eos_ids), dtype=dtype
    )
    return fill(build, tensors, where=folder, place=place, spelling=spelling, scheme=quantize)


def read_target_config(folder: Path) -> TargetConfig:
    """Refuses all that the configs alone show to be wrong, so that no weight need be fetched."""
    config = read_config(folder)
    if "target_family" in config.section("specdec") or any(key in config for key in _DRAFTER_KEYS):
        raise config.error(_IS_DRAFTER)
    model = read_target(config, tied=False, eos_ids=_eos_ids(folder, config))
    config.choice("is_causal", True)
    check_keys(config, _KEYS.union(FAMILIES[model.family].keys))
    return model


def save_target(target: Target, folder: Source, *, mtp: MTP | None = None) -> Path:
    """Writes a model, and optionally its MTP layer, as transformers does. No tokenizer is saved.

    The folder must be new, empty, or hold a target that specdec saved, which is replaced.
    Quantised weights are written widened, in the model's type.

    >>> import tempfile
    >>> from specdec.testing import tiny_target
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sorted(path.name for path in save_target(tiny_target(), folder).iterdir())
    ['config.json', 'model.safetensors']
    """
    folder, model = check_writable(folder, "target"), target.config
    if model.family not in FAMILIES or type(model) is TargetConfig:
        raise CheckpointError(
            f"{type(target).__name__} is not a model of one of the families {', '.join(FAMILIES)}, "
            "so it has no checkpoint format"
        )
    family = FAMILIES[model.family]
    tensors = named_tensors(target, None, _spelling(family, [family.prefix]), family.stacks_experts)
    config = family.write(model) | {
        "model_type": model.family,
        "architectures": [family.architecture],
        "dtype": target.dtype.name,
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": HEAD not in tensors,
        "bos_token_id": None,
        "eos_token_id": list(model.eos_ids) or None,
        **mtp_format.keys_inside(mtp, model),
    }
    tensors |= {name: x.T for name, x in tensors.items() if re.fullmatch(family.transposed, name)}
    if mtp is not None:
        tensors |= mtp_format.tensors_inside(mtp, target)
    return write_folder(folder, config, tensors)


def by_path(target: Target, arrays: dict[str, Any]) -> dict[str, Any]:
    """Some of a model's weights, from their published names to their paths in `target`."""
    model = target.config
    if model.family not in FAMILIES or type(model) is TargetConfig:
        return arrays
    family = FAMILIES[model.family]
    wanted = {name: x for name, x in arrays.items() if not re.fullmatch(family.unused(model), name)}
    tensors = _as_multiplied(wanted, family)
    spelling = _spelling(family, tensors)
    head, embedding = spelling(HEAD), spelling(family.embedding)
    if head in tensors and getattr(target, HEAD.removesuffix(".weight"), None) is None:
        tied = tensors.pop(head)
        if tensors.setdefault(embedding, tied) is not tied and not same(tensors[embedding], tied):
            raise CheckpointError(f"{head} differs from {embedding}, but this model ties them")
    return gathered(target, tensors, spelling)


def _own_tensors(folder: Path, config: JsonConfig, model: TargetConfig) -> dict[str, Tensor]:
    """Without those that take no part in the model, which transformers skips too."""
    family, depth = FAMILIES[model.family], model.depth
    mtp = range(depth, depth + mtp_format.layer_count(config))
    prefixes = "|".join(map(re.escape, [*multimodal.PREFIXES, family.prefix]))
    unused = family.unused(model) + f"|{multimodal.OTHER_MEDIA}" * bool(family.wrappers)

    def layer(name: str) -> int:
        number = re.match(rf"(?:{prefixes})?(?:layers|blocks|h)\.(\d+)\.", name)
        return int(number[1]) if number else -1

    def is_wanted(name: str) -> bool:
        return not re.fullmatch(unused, name) and layer(name) not in mtp

    tensors = _as_multiplied(read_tensors(folder, config, is_wanted), family)
    if tensors.keys() & {"fc.weight", "eh_proj.weight"}:
        raise config.error(_IS_DRAFTER)
    spelling = _spelling(family, tensors)
    inside = spelling(""), spelling(HEAD).removesuffix("weight")
    spare = {name for name in tensors if layer(name) >= depth or not name.startswith(inside)}
    if spare and not mtp_format.is_among(spare, depth):
        message = f"{folder}: the config's model does not use the {listed(spare)}"
        warnings.warn(message, stacklevel=3)
    return {name: tensor for name, tensor in tensors.items() if name not in spare}


def _spelling(family: Family, names: Collection[str]) -> Spelling:
    known = *multimodal.PREFIXES, family.prefix
    prefix = next((one for one in known if any(name.startswith(one) for name in names)), "")
    head = multimodal.PREFIXES.get(prefix, HEAD)
    # transformers saves Kimi's text layers under the name of its vision layers.
    layers = "blocks" if any(name.startswith(f"{prefix}blocks.") for name in names) else "layers"
    return lambda path: head if path == HEAD else prefix + re.sub("^layers", layers, path)


def _as_multiplied(tensors: dict[str, Tensor], family: Family) -> dict[str, Tensor]:
    return {
        name: Transposed(tensor) if re.fullmatch(family.transposed, name) else tensor
        for name, tensor in tensors.items()
    }


def _eos_ids(folder: Path, config: JsonConfig) -> tuple[int, ...]:
    ids = config.counts("eos_token_id", ())
    if (path := folder / "generation_config.json").exists():
        ids += JsonConfig.read(path).counts("eos_token_id", ())
    if max(ids, default=0) >= 2**31:
        raise config.error(f"eos_token_id {max(ids)} is not a token id")
    return tuple(dict.fromkeys(ids))


def _default_type(embedding: Tensor | None) -> DTypeLike:
    if jax.default_backend() == "cpu":
        return jnp.float32
    return jnp.float16 if embedding is not None and embedding.dtype == jnp.float16 else jnp.bfloat16

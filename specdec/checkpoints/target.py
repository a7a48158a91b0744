"""Causal language models in transformers' format."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from specdec.checkpoints import mtp as mtp_format
from specdec.checkpoints.folder import check_writable, read_config, write_folder
from specdec.checkpoints.source import Source, resolve
from specdec.checkpoints.tensors import Tensor, Transposed, read_tensors, same
from specdec.checkpoints.weights import Place, Spelling, fill, named_tensors, weight_type
from specdec.drafters.mtp import MTP
from specdec.families.family import HEAD, Family
from specdec.families.keys.json_config import JsonConfig
from specdec.families.registry import FAMILIES, family_name, read_target
from specdec.families.target import Target

_IS_DRAFTER = "this checkpoint is a drafter, not a target"


def load_target(
    source: Source, *, dtype: DTypeLike | None = None, place: Place | None = None
) -> Target:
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
    family = FAMILIES[family_name(config)]
    read = partial(read_target, config, eos_ids=_eos_ids(folder, config))
    depth = read(tied=False).depth
    extra = range(depth, depth + mtp_format.layer_count(config))

    def is_own(name: str) -> bool:
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return not re.fullmatch(family.derived, name) and not (layer and int(layer[1]) in extra)

    tensors = _as_multiplied(read_tensors(folder, config, is_own), family)
    if tensors.keys() & {"fc.weight", "eh_proj.weight"}:
        raise config.error(_IS_DRAFTER)
    spelling = _spelling(family, tensors)
    head, embedding = tensors.get(HEAD), tensors.get(spelling(family.embedding))
    # As in transformers, a stored head that differs from the embedding overrules the tie flag.
    has_own_head = head is not None and embedding is not None and not same(head, embedding)
    tied = config.over(family.defaults).flag("tie_word_embeddings") and not has_own_head
    if tied:
        tensors.pop(HEAD, None)
    dtype = _default_type(embedding) if dtype is None else weight_type(dtype)
    build = partial(family.build, read(tied=tied), dtype=dtype)
    return fill(build, tensors, where=folder, place=place, spelling=spelling)


def save_target(target: Target, folder: Source, *, mtp: MTP | None = None) -> Path:
    """Writes a model, and optionally its MTP layer, as transformers does. No tokenizer is saved."""
    folder, model = check_writable(folder, "target"), target.config
    family = FAMILIES[family_name(JsonConfig({"model_type": model.family}, "the model's family"))]
    tensors = named_tensors(target, spelling=_spelling(family, [family.prefix]))
    config = family.write(model) | {
        "model_type": model.family,
        "architectures": [family.architecture],
        "dtype": target.dtype.name,
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": HEAD not in tensors,
        "bos_token_id": None,
        "eos_token_id": list(model.eos_ids) or None,
        "num_nextn_predict_layers": int(mtp is not None),
        **mtp_format.sharing_keys(mtp),
    }
    tensors |= {name: x.T for name, x in tensors.items() if re.fullmatch(family.transposed, name)}
    if mtp is not None:
        tensors |= mtp_format.tensors_inside(mtp, target)
    return write_folder(folder, config, tensors)


def _spelling(family: Family, names: Iterable[str]) -> Spelling:
    prefix = family.prefix * any(name.startswith(family.prefix) for name in names)
    return lambda path: path if path == HEAD else prefix + path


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

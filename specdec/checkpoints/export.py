"""Saves a drafter in the layout that other libraries read."""

import warnings
from pathlib import Path
from typing import Any

from jax.typing import DTypeLike

from specdec.checkpoints import dflash, eagle, eagle3, mtp
from specdec.checkpoints.folder import check_writable, write_folder
from specdec.checkpoints.methods import EXTRAS, identify, read_method
from specdec.checkpoints.reading import Reading, flattened
from specdec.checkpoints.source import Source, public_name
from specdec.checkpoints.vocabulary import EMBEDDING, HEAD, borrowable, vocabulary_maps
from specdec.checkpoints.weights import named_tensors, weight_type
from specdec.drafters.base import Drafter
from specdec.drafters.dflash import DFlash
from specdec.drafters.eagle import Eagle
from specdec.drafters.eagle3 import Eagle3
from specdec.drafters.mtp import MTP
from specdec.errors import CheckpointError
from specdec.families.keys.json_config import JsonConfig
from specdec.families.registry import DECODERS, write_layers
from specdec.families.target import Target, TargetConfig


def save_drafter(
    drafter: Drafter,
    target: Target,
    folder: Source,
    *,
    target_name: str | None = None,
    dtype: DTypeLike | None = None,
    compact: bool = False,
) -> Path:
    """Saves EAGLE-3 and DSpark as `speculators` does, DFlash as Z Lab does, and MTP as ours.

    A DFlash drafter that Z Lab's layout cannot hold takes that of `speculators`. What no
    published layout can say is saved for specdec alone, with a warning.

    Args:
        drafter: What to save.
        target: The model that it drafts for.
        folder: New, empty, or holding a drafter that specdec saved, which is replaced.
        target_name: The target's Hub id, from which other libraries fetch what is borrowed.
            A local path is not stored.
        dtype: The stored type; by default the drafter's.
        compact: Omit the embedding and the head wherever they equal the target's.
    """
    if not isinstance(drafter, Eagle | Eagle3 | DFlash | MTP):
        raise CheckpointError(
            f"{type(drafter).__name__} has no checkpoint layout; "
            "a small model is saved with save_target"
        )
    folder, target_name = check_writable(folder), public_name(target_name)
    model, shared = target.config, borrowable(drafter, target)
    projection = drafter.eh_proj if isinstance(drafter, MTP) else drafter.fc
    stored = weight_type(projection.weight.dtype if dtype is None else dtype)
    config = _config(drafter, model, target_name, owns_ends=len(shared) < 2)
    tensors = named_tensors(drafter, dtype) | vocabulary_maps(drafter, model.vocab_size)
    if compact or not ("speculators_config" in config or isinstance(drafter, Eagle)):
        tensors = {name: tensor for name, tensor in tensors.items() if name not in shared}
    else:
        ends = (EMBEDDING,) if isinstance(drafter, Eagle) else (EMBEDDING, HEAD)
        tensors |= {name: shared[name].astype(stored) for name in ends if name in shared}

    config["dtype"] = stored.name
    if drafter.config.vocab.draft_size or "speculators_config" in config:
        config["draft_vocab_size"] = drafter.config.vocab.draft_size or model.vocab_size
    config["specdec"] |= {"target_family": model.family, "target_layers": model.depth}
    config["specdec"]["borrows_head"] = HEAD not in tensors

    # Reading it back checks it against the target, and shows what the layout could not say.
    reading = Reading(flattened(JsonConfig(config, "the drafter")), dict(tensors), model)
    read_back = read_method(reading, identify(reading))
    for key in ("taps", *EXTRAS):
        if getattr(read_back, key, None) != getattr(drafter.config, key, None):
            config["specdec"][key] = getattr(drafter.config, key)
    if private := [key for key in ("family", "taps", *EXTRAS) if key in config["specdec"]]:
        message = f"the layout cannot state this drafter's {', '.join(private)}"
        warnings.warn(f"{message}, so only specdec will load it faithfully", stacklevel=2)
    return write_folder(folder, config, tensors)


def _config(
    drafter: Eagle | Eagle3 | DFlash | MTP, target: TargetConfig, name: str | None, owns_ends: bool
) -> dict[str, Any]:
    ours: dict[str, Any] = {}

    def decoder(layers: Any, *published: str) -> dict[str, Any]:
        keys = write_layers(layers, *dict.fromkeys([*published, *DECODERS]))
        if keys["model_type"] not in published:
            ours["family"] = keys["model_type"]
        sizes = {"vocab_size": drafter.config.vocab.size}
        return keys | sizes | {"max_position_embeddings": target.max_length}

    if isinstance(drafter, MTP):
        keys = mtp.write(decoder([drafter.config.layer], *DECODERS)) | mtp.sharing_keys(drafter)
    elif isinstance(drafter, Eagle):
        keys = eagle.write(drafter.config, decoder(drafter.config.layers, *eagle.FAMILIES))
    elif isinstance(drafter, Eagle3):
        layers = decoder(drafter.config.layers, *eagle3.FAMILIES)
        keys = eagle3.write(drafter.config, layers, target, name)
    else:
        layers = decoder(drafter.config.layers, *dflash.FAMILIES)
        if dflash.fits_zlab(drafter.config) and not owns_ends:
            keys = dflash.write_zlab(drafter.config, layers, target)
        else:
            keys = dflash.write_speculators(drafter.config, layers, target, name)
    return keys | {"target_model_name_or_path": name, "specdec": ours}

"""Saves a drafter in a format that other engines read rightly, or else in one that they refuse."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jax.typing import DTypeLike

from specdec.checkpoints import dflash, dflash2, eagle, eagle3, mtp, own, peagle
from specdec.checkpoints.folder import check_writable, sealed, write_folder
from specdec.checkpoints.methods import CLASSES, EXTRAS, identify, read_method
from specdec.checkpoints.reading import Reading, flattened
from specdec.checkpoints.source import Source, public_name
from specdec.checkpoints.vocabulary import EMBEDDING, HEAD, borrowable, vocabulary_maps
from specdec.checkpoints.weights import named_tensors, rounded, weight_type
from specdec.drafters.base import Drafter
from specdec.drafters.dflash import DFlashConfig
from specdec.drafters.dflash2 import DFlash2Config
from specdec.drafters.eagle import EagleConfig
from specdec.drafters.eagle3 import Eagle3, Eagle3Config
from specdec.drafters.mtp import MTPConfig
from specdec.drafters.peagle import PEagleConfig
from specdec.errors import CheckpointError
from specdec.families.keys.json_config import JsonConfig
from specdec.families.registry import DECODERS, write_layers
from specdec.families.target import FINAL, Target, TargetConfig

type Format = Literal["speculators", "specforge", "zlab"]
type _Tensors = dict[str, np.ndarray]


def save_drafter(
    drafter: Drafter,
    target: Target,
    folder: Source,
    *,
    target_name: str | None = None,
    dtype: DTypeLike | None = None,
    compact: bool = False,
    format: Format | None = None,
) -> Path:
    """Saves EAGLE-3, P-EAGLE and DSpark as `speculators` does, either DFlash as Z Lab does.

    A DFlash drafter that Z Lab's format cannot hold takes that of `speculators`. MTP, and what
    another engine would misread, are saved so that only specdec opens them. So is a drafter of your
    own class, which `load_drafter` needs an instance of.

    Args:
        drafter: What to save.
        target: The model that it drafts for.
        folder: New, empty, or holding a drafter that specdec saved, which is replaced.
        target_name: The target's Hub id, from which other libraries fetch what is borrowed.
            A local path is not stored.
        dtype: The stored type; by default the drafter's.
        compact: Omit the embedding and the head wherever they equal the target's.
        format: Insists on one: "specforge" (`LlamaForCausalLMEagle3`, which both SGLang and vLLM
            read) for EAGLE-3, "zlab" for DFlash, or "speculators". None holds a lookup head, so
            that is left out.

    >>> import tempfile
    >>> from specdec.testing import tiny_drafter, tiny_target
    >>> target = tiny_target()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     saved = save_drafter(tiny_drafter("eagle3", target), target, folder, format="specforge")
    ...     sorted(path.name for path in saved.iterdir())
    ['config.json', 'model.safetensors']
    """
    folder, model = check_writable(folder), target.config
    ours = {"target_family": model.family, "target_layers": model.depth}
    if type(drafter) in CLASSES.values():
        name = public_name(target_name)
        config, tensors = _published(drafter, target, ours, name, dtype, compact, format)
    elif format is None:
        drafter.check(target)
        config, tensors = own.write(drafter, model) | {"specdec": ours}, own.tensors(drafter, dtype)
    else:
        raise CheckpointError(f"{type(drafter).__name__} cannot be saved in the {format} format")
    return write_folder(folder, config, tensors)


def _published(
    drafter: Any,
    target: Target,
    ours: dict[str, Any],
    name: str | None,
    dtype: DTypeLike | None,
    compact: bool,
    asked: Format | None,
) -> tuple[dict[str, Any], _Tensors]:
    drafter.check(target)
    if asked and isinstance(drafter, Eagle3) and drafter.lookup is not None:
        warnings.warn(f"the {asked} format has no lookup head, so it is left out", stacklevel=3)
        drafter = drafter.with_lookup(0)
    model, shared = target.config, borrowable(drafter, target)
    tensors = named_tensors(drafter, dtype, dflash2.as_published)
    tensors |= vocabulary_maps(drafter, model.vocab_size)
    settings, tensors = _with_rising_taps(drafter.config, tensors)
    projection = "eh_proj.weight" if isinstance(settings, MTPConfig) else "fc.weight"
    stored = weight_type(tensors[projection].dtype)
    chosen = _format(settings, shared, asked)
    copied = {"speculators": (EMBEDDING, HEAD), "specforge": (HEAD,), "eagle": (EMBEDDING,)}
    tensors = {key: tensor for key, tensor in tensors.items() if key not in shared}
    if not compact:
        ends = (end for end in copied.get(chosen, ()) if end in shared)
        tensors |= {end: rounded(end, shared[end], stored) for end in ends}
    if chosen == "specforge":
        tensors = {eagle3.as_midlayer(key): tensor for key, tensor in tensors.items()}

    config = _config(settings, chosen, model, name)
    config["dtype"] = stored.name
    if settings.vocab.draft_size or chosen in ("speculators", "specforge"):
        config["draft_vocab_size"] = settings.vocab.draft_size or model.vocab_size
    config["specdec"] |= ours | {"borrows_head": HEAD not in tensors}

    # Reading it back checks it against the target, and shows what the format could not say.
    reading = Reading(flattened(JsonConfig(config, "the drafter")), dict(tensors), model)
    read_back = read_method(reading, identify(reading))
    for key in ("taps", *EXTRAS):
        if getattr(read_back, key, None) != getattr(settings, key, None):
            config["specdec"][key] = getattr(settings, key)
    unstated = ", ".join(key for key in ("family", "taps", *EXTRAS) if key in config["specdec"])
    # vLLM would pair a reduced vocabulary with the target's whole head, and SGLang leave it random.
    headless = HEAD not in tensors and (settings.vocab.draft_size or chosen == "specforge")
    cause = f"the {chosen} format cannot state this drafter's {unstated or 'borrowed head'}"
    if asked and (unstated or headless):
        raise CheckpointError(cause + ("" if unstated else "; save it without compact"))
    if unstated and not headless:
        warnings.warn(f"{cause}, so only specdec will load it", stacklevel=3)
    return sealed(config) if unstated or headless else config, tensors


def _with_rising_taps(settings: Any, tensors: _Tensors) -> tuple[Any, _Tensors]:
    """The same function. Other engines collect a target's states in the order of its layers."""
    if not isinstance(settings, Eagle3Config | DFlashConfig):
        return settings, tensors
    taps = settings.taps
    order = sorted(range(len(taps)), key=lambda i: (taps[i] == FINAL, taps[i]))
    moved = dict(tensors)
    for name in tensors.keys() & {"fc.weight", "input_norm.weight", "mask_hidden"}:
        parts = np.split(tensors[name], len(taps), axis=-1)
        moved[name] = np.concatenate([parts[i] for i in order], axis=-1)
    if "fc_norm.0.weight" in tensors:
        moved |= {
            f"fc_norm.{j}.weight": tensors[f"fc_norm.{i}.weight"] for j, i in enumerate(order)
        }
    return replace(settings, taps=tuple(taps[i] for i in order)), moved


def _format(settings: Any, shared: _Tensors, asked: Format | None) -> str:
    """`asked` if it can hold the drafter; by default, the first that can."""
    if isinstance(settings, PEagleConfig):
        formats = ["speculators"]
    elif isinstance(settings, Eagle3Config):
        # SGLang puts the target's embedding in place of the drafter's.
        fits = eagle3.fits_specforge(settings) and EMBEDDING in shared
        formats = ["speculators", *["specforge"] * fits]
    elif isinstance(settings, DFlashConfig):
        formats = [*["zlab"] * (dflash.fits_zlab(settings) and len(shared) == 2), "speculators"]
    else:
        formats = ["eagle" if isinstance(settings, EagleConfig) else "mtp"]
    if asked not in (None, *formats):
        raise CheckpointError(
            f"the format {asked!r} cannot hold this drafter, only {' or '.join(formats)} can; "
            "docs/checkpoints.md says what each holds"
        )
    return asked or formats[0]


def _config(settings: Any, chosen: str, target: TargetConfig, name: str | None) -> dict[str, Any]:
    ours: dict[str, Any] = {}
    families = sorted(DECODERS, key=lambda family: family != target.family)

    def decoder(layers: Any, *published: str) -> dict[str, Any]:
        keys = write_layers(layers, *dict.fromkeys([*published, *families]))
        if keys["model_type"] not in published:
            ours["family"] = keys["model_type"]
        sizes = {"vocab_size": settings.vocab.size, "max_position_embeddings": target.max_length}
        return keys | sizes

    if isinstance(settings, MTPConfig):
        keys = mtp.write(decoder([settings.layer], *families)) | mtp.sharing_keys(settings)
    elif isinstance(settings, EagleConfig):
        keys = eagle.write(settings, decoder(settings.layers, *eagle.FAMILIES))
    elif chosen == "specforge":
        keys = eagle3.write_specforge(settings, decoder(settings.layers, "llama"), target)
    elif isinstance(settings, PEagleConfig):
        keys = peagle.write(settings, decoder(settings.layers, *eagle3.FAMILIES), target, name)
    elif isinstance(settings, Eagle3Config):
        layers = decoder(settings.layers, *eagle3.FAMILIES)
        keys = eagle3.write_speculators(settings, layers, target, name)
    elif chosen == "zlab":
        keys = dflash.write_zlab(settings, decoder(settings.layers, *dflash.FAMILIES), target)
    else:
        layers = decoder(settings.layers, *dflash.FAMILIES)
        keys = dflash.write_speculators(settings, layers, target, name)
    if isinstance(settings, DFlash2Config):
        keys = dflash2.write(settings, keys)
    return keys | {"target_model_name_or_path": name, "specdec": ours}

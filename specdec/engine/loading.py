"""From the names that a user gives to a target, a drafter and a tokenizer."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels.rounding import Scheme
from specdec import checkpoints
from specdec.checkpoints.drafter import check_drafter_config
from specdec.checkpoints.source import Found, find
from specdec.checkpoints.target import read_target_config
from specdec.checkpoints.weights import weight_type
from specdec.drafters.base import Drafter, Plain
from specdec.drafters.model import ModelDrafter
from specdec.drafters.mtp import without_index_share
from specdec.drafters.ngram import NGram
from specdec.drafters.tree import Tree, tree_shape
from specdec.errors import CheckpointError, SpecdecError
from specdec.families.target import Target
from specdec.layers.quantization import schemes_in
from specdec.parallel.layout import Layout
from specdec.parallel.weights import weight_sharding
from specdec.text.tokenizer import Tokenizer

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED_DRAFTER = Path(__file__).parents[1] / "bundled" / "SmolLM2-135M-Instruct"
_NAMED = ("none", "ngram", "mtp")
_DEFAULT_SHAPE, _DEFAULT_NORM = ("llama", 30), 0xCF586674
"""The default target's family and depth, and a checksum of its tensor `norm.weight`."""


class Loaded(NamedTuple):
    target: Target
    drafter: Drafter
    tokenizer: Tokenizer | None
    notes: list[str]
    tokenizer_fault: str | None
    """Why the checkpoint's tokenizer is missing. Token ids can do without it."""


def load(
    source: str | PathLike,
    drafter: str | PathLike | Drafter | None,
    layout: Layout,
    dtype: DTypeLike | None,
    taps: Sequence[int] | None,
    tree: tuple[int, int] | None,
    index_share: bool = True,
    quantize: Scheme | None = None,
) -> Loaded:
    tree = None if tree is None else tree_shape(*tree)
    name, why = "none" if drafter is None else drafter, ""
    dtype, place = None if dtype is None else weight_type(dtype), partial(weight_sharding, layout)
    folder, draft = _fetch(source, name, taps)
    with ThreadPoolExecutor() as threads:  # one waits for the interpreter, the other for memory
        reading = threads.submit(_read_tokenizer, folder)
        target = checkpoints.load_target(folder, dtype=dtype, place=place, quantize=quantize)
    tokenizer, fault = reading.result()

    notes: list[str] = []
    if name == "auto":
        if str(source) == DEFAULT_TARGET or _is_default_target(target):
            name, why = BUNDLED_DRAFTER, " (auto: bundled for this target)"
        elif checkpoints.has_mtp(folder):
            name, why = "mtp", " (auto: the checkpoint has MTP weights)"
        else:
            name, why = "ngram", " (auto: no bundled drafter, and no MTP weights)"
    _check_taps(name, taps)
    match name:
        case Drafter():
            chosen = name
        case "none":
            chosen = Plain()
        case "ngram":
            chosen = NGram()
        case "mtp":
            chosen, notes = checkpoints.load_mtp(folder, target, place=place)
        case _:
            draft = draft or find(name)
            chosen, notes = checkpoints.load_drafter(draft.folder, target, place=place, taps=taps)
            if isinstance(chosen, ModelDrafter):
                _check_tokenizers(draft.fetch_tokenizer(), tokenizer)

    method = name if name in ("none", "ngram") else type(chosen).__name__.lower()
    kind = ", ".join([target.config.family, target.dtype.name, *schemes_in(target)])
    notes = [
        f"target: {source} ({kind})",
        f"drafter: {method}{why}",
        *(f"  {note}" for note in notes),
    ]
    if fault is not None:
        notes.append(f"no text: {fault}")
    chosen = chosen if index_share else without_index_share(chosen)
    chosen = chosen if tree is None else Tree(chosen, *tree)
    return Loaded(target, chosen, tokenizer, notes, fault)


def _fetch(
    source: str | PathLike, drafter: str | PathLike | Drafter, taps: Sequence[int] | None
) -> tuple[Path, Found | None]:
    """The target's folder and the drafter's checkpoint. Both configs pass before a weight moves."""
    _check_taps(drafter, taps)
    target, draft = find(source), None
    config = read_target_config(target.folder)
    if not isinstance(drafter, Drafter) and drafter not in ("auto", *_NAMED):
        draft = find(drafter)
        check_drafter_config(draft.folder, config, taps)
        draft.fetch_weights()
    target.fetch_tokenizer()
    return target.fetch_weights(), draft


def _check_taps(drafter: str | PathLike | Drafter, taps: Sequence[int] | None) -> None:
    if taps is not None and (isinstance(drafter, Drafter) or drafter in _NAMED):
        raise SpecdecError("taps can be chosen only for a checkpoint of EAGLE-3, DFlash or DSpark")


def _read_tokenizer(folder: Path) -> tuple[Tokenizer | None, str | None]:
    """The folder's tokenizer, or why it cannot be read: neither ids nor drafts need one."""
    try:
        return Tokenizer.from_folder(folder), None
    except CheckpointError as error:
        return None, str(error)


def _check_tokenizers(folder: Path, wanted: Tokenizer | None) -> None:
    """Refuses a small model whose ids mean other tokens: it would run, and only cost time."""
    own, _ = _read_tokenizer(folder)
    if own is None or wanted is None:
        return
    tokens = wanted.inner.get_vocab().items()
    differing, size = len(tokens - own.inner.get_vocab().items()), len(tokens)
    if differing > size // 100:  # Models of one family differ in a few special tokens.
        raise CheckpointError(
            f"{folder} has another tokenizer than the target: {differing} of {size} tokens differ"
        )


def _is_default_target(target: Target) -> bool:
    """Recognises a copy in a folder, in whichever type it was loaded."""
    if (target.config.family, target.config.depth) != _DEFAULT_SHAPE:
        return False
    norm = np.asarray(nnx.state(target)["norm"]["weight"][...]).astype(jnp.bfloat16)
    return zlib.crc32(norm.tobytes()) == _DEFAULT_NORM

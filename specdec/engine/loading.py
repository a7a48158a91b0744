"""From the names that a user gives to a target, a drafter and a tokenizer."""

from collections.abc import Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from jax.typing import DTypeLike

from specdec import checkpoints
from specdec.drafters.base import Drafter, Plain
from specdec.drafters.mtp import without_index_share
from specdec.drafters.ngram import NGram
from specdec.drafters.tree import Tree
from specdec.engine.text import Tokenizer
from specdec.models.transformer import Transformer
from specdec.parallel.layout import Layout
from specdec.parallel.weights import weight_sharding

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED_DRAFTER = Path(__file__).parents[1] / "bundled" / "SmolLM2-135M-Instruct"


class Loaded(NamedTuple):
    target: Transformer
    drafter: Drafter
    tokenizer: Tokenizer | None
    notes: list[str]


def load(
    source: str | PathLike,
    drafter: str | PathLike | Drafter | None,
    layout: Layout,
    dtype: DTypeLike | None,
    taps: Sequence[int] | None,
    tree: tuple[int, int] | None,
    index_share: bool = True,
) -> Loaded:
    folder, place = checkpoints.resolve(source), partial(weight_sharding, layout)
    target = checkpoints.load_target(folder, dtype=dtype, place=place)

    name, why = "none" if drafter is None else drafter, ""
    notes: list[str] = []
    if name == "auto":
        if str(source) == DEFAULT_TARGET and BUNDLED_DRAFTER.exists():
            name, why = BUNDLED_DRAFTER, " (auto: bundled for this target)"
        elif checkpoints.has_mtp(folder):
            name, why = "mtp", " (auto: the checkpoint has MTP weights)"
        else:
            name, why = "ngram", " (auto: no bundled drafter, and no MTP weights)"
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
            chosen, notes = checkpoints.load_drafter(name, target, place=place, taps=taps)

    method = name if name in ("none", "ngram") else type(chosen).__name__.lower()
    notes = [
        f"target: {source} ({target.config.family}, {target.dtype})",
        f"drafter: {method}{why}",
        *(f"  {note}" for note in notes),
    ]
    chosen = chosen if index_share else without_index_share(chosen)
    chosen = chosen if tree is None else Tree(chosen, *tree)
    return Loaded(target, chosen, Tokenizer.from_folder(folder), notes)

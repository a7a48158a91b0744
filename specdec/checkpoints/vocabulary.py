"""A drafter's embedding, head and vocabulary map: which it ships, and which it borrows."""

from typing import Any

import numpy as np

from specdec.checkpoints.reading import Reading
from specdec.checkpoints.tensors import Tensor, whole
from specdec.checkpoints.weights import on_host
from specdec.drafters.head import NeuralDrafter, VocabConfig
from specdec.families.keys.json_config import JsonConfig
from specdec.families.target import Target

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


def read_vocabulary(reading: Reading) -> VocabConfig:
    """Decides what is borrowed, and removes the maps that the drafter will not hold."""
    config, tensors, target = reading.config, reading.tensors, reading.target
    size = config.size("vocab_size")
    reading.expect("vocabulary size", size, target.vocab_size)
    draft_size = config.size("draft_vocab_size", size)
    if draft_size > size:
        raise config.error(f"draft_vocab_size {draft_size} exceeds vocab_size {size}")
    reduced = draft_size < size
    if not tensors:  # only the config is being checked
        return VocabConfig(size=size, draft_size=draft_size if reduced else None)
    if reduced and "d2t" not in tensors:
        raise config.error(
            f"the vocabulary is reduced to {draft_size} of {size} tokens, "
            "but its map, the tensor d2t, is missing"
        )
    _check_map(config, tensors, draft_size, size)
    tensors.pop("t2d", None)
    if reduced:
        reading.notes.append(f"drafts from {draft_size} of the target's {size} tokens")
    else:
        tensors.pop("d2t", None)

    # A published reduced head was trained with its drafter, so the target's rows are no stand-in.
    if reduced and HEAD not in tensors and not config.section("specdec").flag("borrows_head"):
        raise config.error(f"missing tensor {HEAD}: a reduced head cannot be borrowed")
    for name in (EMBEDDING, HEAD):
        if name not in tensors and config.size("hidden_size") != target.hidden:
            raise config.error(
                f"missing tensor {name}: the target's cannot be borrowed, as its hidden size is "
                f"{target.hidden} and the drafter's {config.size('hidden_size')}"
            )
    vocab = VocabConfig(
        size=size,
        draft_size=draft_size if reduced else None,
        own_embedding=EMBEDDING in tensors,
        own_head=HEAD in tensors,
    )
    reading.notes += borrowing_notes(vocab)
    return vocab


def borrowing_notes(vocab: VocabConfig) -> list[str]:
    return [
        f"uses its own {part}" if own else f"borrows the target's {part}"
        for part, own in (("embedding", vocab.own_embedding), ("head", vocab.own_head))
    ]


def _check_map(config: JsonConfig, tensors: dict[str, Tensor], draft_size: int, size: int) -> None:
    ids = np.arange(draft_size)
    if "d2t" in tensors:
        offsets = whole(tensors["d2t"])
        if offsets.shape != ids.shape or not np.issubdtype(offsets.dtype, np.integer):
            raise config.error(
                f"d2t must hold one integer for each of the {draft_size} tokens of "
                f"draft_vocab_size, not {offsets.dtype} of shape {offsets.shape}"
            )
        ids = ids + offsets
        distinct = ids.min() >= 0 and ids.max() < size and len(np.unique(ids)) == draft_size
        if not distinct or (draft_size == size and offsets.any()):
            raise config.error(
                "d2t does not map to distinct target ids; it must hold offsets (id - column)"
            )
    # t2d says the same again, which exposes a d2t that was filled with ids or left as zeros.
    # With nothing to map, trainers leave it as they allocated it.
    stated = draft_size < size and "t2d" in tensors
    if stated and not np.array_equal(whole(tensors["t2d"]), _membership(ids, size)):
        raise config.error("d2t and t2d name different tokens; d2t must hold offsets (id - column)")


def _membership(ids: np.ndarray, size: int) -> np.ndarray:
    return np.isin(np.arange(size), ids)


def vocabulary_maps(drafter: NeuralDrafter, size: int) -> dict[str, np.ndarray]:
    """`d2t` and `t2d` in their published types; nothing for a full vocabulary."""
    if drafter.d2t is None:
        return {}
    offsets = on_host(drafter.d2t[...]).astype(np.int64)
    return {"d2t": offsets, "t2d": _membership(np.arange(len(offsets)) + offsets, size)}


def borrowable(drafter: NeuralDrafter, target: Target) -> dict[str, np.ndarray]:
    """The target's embedding and head rows, where they are what the drafter computes with."""
    rows = slice(None) if drafter.vocab is None else on_host(drafter.vocab)
    every_id: Any = np.arange(target.config.vocab_size)
    pairs = {
        EMBEDDING: (drafter.embed_tokens, on_host(target.embed_tokens(every_id))),
        HEAD: (drafter.lm_head, on_host(target.head)[rows]),
    }
    return {
        name: theirs
        for name, (own, theirs) in pairs.items()
        if own is None or np.array_equal(on_host(own.weight[...]), theirs)
    }

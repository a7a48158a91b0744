"""A row of token ids, and which of them training should predict."""

from itertools import compress
from typing import Any

from specdec.errors import SpecdecError
from specdec.text.values import unpacked

_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask")
_UNLABELLED = -100


def read_ids(fields: dict[str, Any], key: str, masked: bool) -> tuple[list[int], list[bool] | None]:
    """The ids without their padding and, if `masked`, those of them that every mask marks."""
    ids = unpacked(fields[key], key)
    if not (isinstance(ids, list) and ids):
        raise SpecdecError(f"{key} must be a list of at least one id")
    for token in ids:
        if type(token) is not int or not 0 <= token < 2**31:
            raise SpecdecError(f"{key} must hold whole numbers from 0, got {token!r:.40}")
    real = _flags(fields, "attention_mask", len(ids)) or [True] * len(ids)
    if not any(real):
        raise SpecdecError(f"{key} is all padding")
    masks = [_flags(fields, name, len(ids)) for name in _MASKS if masked]
    if masked and fields.get("loss_mask") is None:
        masks.append(_labelled(unpacked(fields.get("labels"), "labels"), ids))
    mask = map(all, zip(*filter(None, masks), strict=True))
    return list(compress(ids, real)), list(compress(mask, real)) or None


def _flags(fields: dict[str, Any], key: str, length: int) -> list[bool] | None:
    flags = unpacked(fields.get(key), key)
    if flags is None:
        return None
    if not (isinstance(flags, list) and len(flags) == length and all(x in (0, 1) for x in flags)):
        raise SpecdecError(f"{key} must hold a 0 or 1 for each of the {length} ids")
    return [bool(x) for x in flags]


def _labelled(labels: Any, ids: list[int]) -> list[bool] | None:
    """Labels are the ids themselves, as in transformers, or each the id that comes next."""
    if not isinstance(labels, list):  # a class, say
        return None
    shifted = [_UNLABELLED, *labels]
    readings = {0: [labels, shifted[:-1]], 1: [shifted, [*labels, _UNLABELLED]]}
    for reading in readings.get(len(ids) - len(labels), []):
        if all(label in (token, _UNLABELLED) for label, token in zip(reading, ids, strict=True)):
            return [label != _UNLABELLED for label in reading]
    raise SpecdecError(
        f"labels must hold, for each of the {len(ids)} ids, itself, the next or -100"
    )

"""Reads and writes targets and drafters in the layouts that they are published in."""

from specdec.checkpoints.drafter import load_drafter
from specdec.checkpoints.export import save_drafter
from specdec.checkpoints.mtp import has_mtp, load_mtp
from specdec.checkpoints.source import resolve
from specdec.checkpoints.target import load_target, save_target
from specdec.checkpoints.weights import Place

__all__ = [
    "Place",
    "has_mtp",
    "load_drafter",
    "load_mtp",
    "load_target",
    "resolve",
    "save_drafter",
    "save_target",
]

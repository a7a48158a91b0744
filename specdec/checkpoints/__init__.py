"""Reads and writes targets and drafters in the formats that they are published in."""

from specdec.checkpoints.drafter import check_configs, load_drafter
from specdec.checkpoints.export import save_drafter
from specdec.checkpoints.folder import check_writable
from specdec.checkpoints.mtp import has_mtp, load_mtp
from specdec.checkpoints.source import resolve
from specdec.checkpoints.target import load_target, save_target
from specdec.checkpoints.weights import Place

__all__ = [
    "Place",
    "check_configs",
    "check_writable",
    "has_mtp",
    "load_drafter",
    "load_mtp",
    "load_target",
    "resolve",
    "save_drafter",
    "save_target",
]

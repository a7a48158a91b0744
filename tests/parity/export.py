"""Saves every recording's models with specdec, for `record/check_exports.py` to load elsewhere."""

import sys
from pathlib import Path

from specdec.checkpoints import save_drafter, save_target
from tests.parity import loaded
from tests.parity.recordings import DRAFTERS, MTP_TARGETS, TARGETS

if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name in TARGETS:
        mtp = loaded.pair(name)[1] if name in MTP_TARGETS else None
        save_target(loaded.target(name), root / name, mtp=mtp)
    for name in DRAFTERS:
        target, drafter = loaded.pair(name)
        save_drafter(drafter, target, root / name)

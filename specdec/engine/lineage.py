"""Keeps what was stored with the bundled drafter's first weights usable with its present ones."""

import json
from typing import Any

import jax

from specdec.drafters.eagle3 import Eagle3
from specdec.engine.loading import BUNDLED_DRAFTER
from specdec.families.fingerprint import fingerprint

_FIRST_SUMS = BUNDLED_DRAFTER.with_name("first-sums.json")
"""From the present weights' fingerprint, in each type, to the checksums of the first ones."""


def first_fingerprint(*models: Any) -> str:
    """As `fingerprint`, but a bundled drafter, given last, counts with its first weights."""
    name = fingerprint(models[-1]) if jax.tree.leaves(models[-1]) else None
    sums = json.loads(_FIRST_SUMS.read_text()).get(name, ())
    if sums and isinstance(models[-1], Eagle3):  # The first weights had no lookup head.
        models = *models[:-1], models[-1].with_lookup(0)
    return fingerprint(*models, last_sums=sums)

"""P-EAGLE in the format of speculators, or in any of EAGLE-3's with a mask's id and state."""

from typing import Any

from specdec.checkpoints import eagle3, speculators
from specdec.checkpoints.reading import Reading
from specdec.checkpoints.tensors import Stacked
from specdec.drafters.peagle import PEagleConfig
from specdec.families.target import TargetConfig

MASK_IDS = ("mask_token_id", "pard_token", "ptd_token_id")
"""vLLM reads any of these."""
KEYS = {*eagle3.KEYS, *MASK_IDS}
_USUAL_DRAFTS = 7


def read(reading: Reading) -> PEagleConfig:
    config, tensors = reading.config, reading.tensors
    stated = {key: config.count(key) for key in MASK_IDS if key in config}
    if len(set(stated.values())) > 1:
        raise config.error(f"{' and '.join(stated)} disagree")
    mask = config.count(next(iter(stated), MASK_IDS[0]))
    if mask >= config.size("vocab_size"):
        raise config.error(f"mask_token_id {mask} is outside the vocabulary")
    if (state := tensors.get("mask_hidden")) is not None and len(state.shape) == 2:
        tensors["mask_hidden"] = Stacked([state])
    drafts = speculators.suggested_drafts(config) or _USUAL_DRAFTS
    return PEagleConfig(**vars(eagle3.read(reading, "P-EAGLE")), mask_token_id=mask, drafts=drafts)


def write(
    config: PEagleConfig, decoder: dict[str, Any], target: TargetConfig, name: str | None
) -> dict[str, Any]:
    keys = eagle3.write_speculators(config, decoder, target, name, "peagle", config.drafts)
    return keys | {"mask_token_id": config.mask_token_id}

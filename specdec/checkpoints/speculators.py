"""The envelope that the `speculators` library puts around a drafter's config."""

from typing import Any

from specdec.families.keys.json_config import JsonConfig
from specdec.families.registry import FAMILIES
from specdec.families.target import TargetConfig

ARCHITECTURES = {
    "eagle3": "Eagle3DraftModel",
    "dflash": "DFlashDraftModel",
    "dspark": "DSparkDraftModel",
    "dflash2": "DFlash2DraftModel",
    "peagle": "PEagleDraftModel",
}


def suggested_drafts(config: JsonConfig) -> int:
    """The most that any of its proposal methods asks for; 0 if none says."""
    methods = config.section("speculators_config").sections("proposal_methods")
    return max((method.count("speculative_tokens", 0) for method in methods), default=0)


def envelope(
    method: str, decoder: dict[str, Any], drafts: int, target: TargetConfig, name: str | None
) -> dict[str, Any]:
    family = FAMILIES.get(target.family)
    return {
        "architectures": [ARCHITECTURES[method]],
        "speculators_model_type": method,
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": {
                "name_or_path": name,
                "architectures": [family.architecture] if family else [],
            },
        },
        "transformer_layer_config": decoder,
        "target_hidden_size": target.hidden,
        "tie_word_embeddings": False,
    }

"""Multimodal checkpoints, which load as the text model inside them."""

from specdec.families.family import HEAD
from specdec.families.keys.json_config import JsonConfig
from specdec.families.registry import FAMILIES

PREFIXES = {"language_model.model.": f"language_model.{HEAD}", "model.language_model.": HEAD}
"""What may come before the text model's names, and what its head is then called."""
OTHER_MEDIA = r"(model\.)?(visual|vision_\w+|audio_tower|embed_(vision|audio)|mm_projector)\..*"


def text_config(config: JsonConfig) -> JsonConfig:
    """A wrapper's `text_config`, with what either level may state. Any other config is itself."""
    outer = config.values.get("model_type")
    name = next((name for name, family in FAMILIES.items() if outer in family.wrappers), None)
    if name is None:
        return config
    if "text_config" not in config:
        raise config.error("text_config is missing")
    text = config.section("text_config")
    stated = {
        k: config.values[k] for k in ("tie_word_embeddings", "quantization_config") if k in config
    }
    return text.under(
        {
            "model_type": text.choice("model_type", name, *FAMILIES[name].aliases),
            "eos_token_id": [*config.counts("eos_token_id", ()), *text.counts("eos_token_id", ())],
            **stated,
        }
    )

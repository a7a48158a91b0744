"""EAGLE-1 and EAGLE-2, which share their weights, in the original format."""

from typing import Any

from specdec.checkpoints.reading import Reading
from specdec.checkpoints.vocabulary import read_vocabulary
from specdec.drafters.eagle import EagleConfig

FAMILIES = ("llama", "qwen2")
KEYS = {"bias", "qkv_bias"}


def read(reading: Reading) -> EagleConfig:
    config = reading.config
    reading.notes += ["EAGLE-1", "taps the target after the final norm"]
    reading.expect("hidden size", config.size("hidden_size"), reading.target.hidden)
    return EagleConfig(
        layers=reading.layers("qwen2" if config.flag("qkv_bias") else "llama"),
        vocab=read_vocabulary(reading),
        fc_bias=config.flag("bias", True),
    )


def write(config: EagleConfig, decoder: dict[str, Any]) -> dict[str, Any]:
    return decoder | {
        "architectures": ["EagleLlamaForCausalLM"],
        "bias": config.fc_bias,
        "qkv_bias": decoder["model_type"] == "qwen2",
    }

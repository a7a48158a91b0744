"""Results recorded from other implementations, and the checkpoints that produced them.

A recording stores no weights. It stores the config and the tensor names and shapes as the other
library saves them; the values follow from the names. This module needs neither torch nor JAX,
so the recording scripts and the tests share it.
"""

import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FIXTURES = Path(__file__).parent / "fixtures"

TARGETS = [
    "llama",
    "llama3",
    "llama_biased",
    "qwen2",
    "qwen3",
    "deepseek_v2_greedy",
    "deepseek_v2_grouped",
    "deepseek_v3",
    "deepseek_v3_halves",
    "glm4_moe_lite",
    "deepseek_v32",
    "glm_moe_dsa",
    "gpt2",
    "mistral",
    "qwen3_moe",
    "glm4_moe",
    "kimi_k25",
    "gemma4",
    "gemma4_unified",
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_moe",
    "gpt_oss",
]
MTP_TARGETS = ["deepseek_v3", "glm4_moe_lite", "deepseek_v32", "glm_moe_dsa", "glm4_moe"]
MTP_TARGETS += ["qwen3_next", "qwen3_5", "qwen3_5_moe"]
DRAFTERS = [
    "eagle1",
    "eagle1_deep",
    "eagle3",
    "eagle3_reduced",
    "eagle31",
    "dflash_full",
    "dflash_sliding",
    "dflash_bidirectional",
    "dflash_scaled",
    "speculators_dflash",
    "speculators_dflash_sliding",
    "speculators_dflash_bidirectional",
    "dspark",
    "dspark_reduced",
    "dflash2",
    "dflash2_scaled",
    "speculators_dflash2",
    "peagle",
    "peagle_reduced",
]
ASSISTANTS = ["gemma4_assistant", "gemma4_unified_assistant"]


def untidy(name, shape, salt="", gain=1.5):
    """A tensor with no convenient value in it: norms are not 1 and biases are not 0."""
    # NumPy promises that RandomState's stream never changes; Generator's may.
    noise = np.random.RandomState(zlib.crc32(f"{salt}/{name}".encode())).standard_normal(shape)
    if name.endswith("bias"):
        values = 0.2 * noise
    elif len(shape) == 1:
        values = 1 + 0.3 * noise
    else:
        values = gain * noise / np.sqrt(shape[-1])
    return values.astype(np.float32)


def vocabulary_map(draft_size, size):
    """`d2t` and `t2d` for a scattered subset of the vocabulary."""
    kept = np.sort(np.random.RandomState(0).permutation(size)[:draft_size])
    return {"d2t": kept - np.arange(draft_size), "t2d": np.isin(np.arange(size), kept)}


def write_checkpoint(folder, config, tensors):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@dataclass
class Recording:
    name: str
    config: dict
    shapes: dict
    facts: dict  # which library recorded it and, for a drafter, on which target

    @classmethod
    def load(cls, name):
        return cls(name, **json.loads((FIXTURES / f"{name}.json").read_text()))

    @property
    def arrays(self):
        with np.load(FIXTURES / f"{self.name}.npz") as arrays:
            return dict(arrays)

    def tensors(self):
        gain = self.facts.get("gain", 1.5)
        tensors = {name: untidy(name, size, self.name, gain) for name, size in self.shapes.items()}
        for pattern, shift in self.facts.get("shifts", {}).items():
            tensors |= {name: x + shift for name, x in tensors.items() if re.search(pattern, name)}
        if "d2t" in self.shapes:
            tensors |= vocabulary_map(self.shapes["d2t"][0], self.shapes["t2d"][0])
        if size := self.shapes.get(name := "masked_embedding.token_ordering"):
            tensors[name] = np.random.RandomState(0).permutation(size[0])
        return tensors

    def write(self, folder):
        """Writes the checkpoint that the other library was given."""
        return write_checkpoint(folder, self.config, self.tensors())

    def save(self, **arrays):
        parts = {"facts": self.facts, "config": self.config, "shapes": self.shapes}
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in parts.items()]
        (FIXTURES / f"{self.name}.json").write_text("{" + ",\n ".join(lines) + "}\n")
        np.savez_compressed(FIXTURES / f"{self.name}.npz", **arrays)

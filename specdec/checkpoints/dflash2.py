"""DFlash 2 in the formats of Z Lab and speculators: DFlash's, with four more keys."""

from dataclasses import replace
from typing import Any

from specdec.checkpoints import dflash
from specdec.checkpoints.reading import Reading
from specdec.checkpoints.weights import Spelling
from specdec.drafters.dflash2 import DFlash2Config

_SIZES = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_MOST_CANDIDATES = 128
KEYS = {*dflash.KEYS, *_SIZES}


def read(reading: Reading) -> DFlash2Config:
    config = reading.config
    if reading.is_speculators and "sliding_window_non_causal" not in config:
        reading = replace(reading, config=config.under({"sliding_window_non_causal": True}))
    sizes: dict[str, Any] = {key: config.size(key, getattr(DFlash2Config, key)) for key in _SIZES}
    read = DFlash2Config(**vars(dflash.read(reading, name="DFlash 2")), **sizes)
    if read.vocab.draft_size:
        raise config.error("DFlash 2 with a reduced vocabulary is not supported")
    if (hidden := read.layers[0].hidden) % read.conv_group_size:
        raise config.error(f"conv_group_size must divide the hidden size of {hidden}")
    most = {"conv_kernel_size": read.block_size}
    most["selector_top_k"] = min(read.vocab.size, _MOST_CANDIDATES)
    for key, limit in most.items():
        if sizes[key] > limit:
            raise config.error(f"{key} can be at most {limit}, got {sizes[key]}")
    return read


def as_published(path: str) -> str:
    return path.replace("_codebook.weight", "_codebook")


def spelling(reading: Reading) -> Spelling:
    """The `dflash` package reads the published names, but saves the codebooks as embeddings."""
    resaved = "candidate_selector.successor_codebook.weight" in reading.tensors
    return str if resaved else as_published


def write(config: DFlash2Config, keys: dict[str, Any]) -> dict[str, Any]:
    """`keys` are those of a DFlash in either format."""
    sizes = {key: getattr(config, key) for key in _SIZES}
    keys = keys | {"architectures": ["DFlash2DraftModel"]}
    if "dflash_config" in keys:
        return keys | {"dflash_config": keys["dflash_config"] | sizes}
    return keys | sizes

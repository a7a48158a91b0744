"""Gemma 4's assistant, as transformers saves it."""

import re
from dataclasses import replace

import numpy as np

from specdec.checkpoints.reading import Reading
from specdec.checkpoints.tensors import whole
from specdec.checkpoints.weights import Spelling
from specdec.drafters.assistant import AssistantConfig
from specdec.errors import SpecdecError
from specdec.families.family import HEAD
from specdec.families.gemma4_text import FAMILY, GemmaConfig
from specdec.families.keys.unknown import check_keys
from specdec.families.registry import read_target

ARCHITECTURES = "Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM"
KEYS = {
    *("text_config", "backbone_hidden_size"),
    *("use_ordered_embeddings", "num_centroids", "centroid_intermediate_top_k"),
    *(f"{kind}_token_id" for kind in ("audio", "image", "video", "boa", "boi", "eoa", "eoi")),
    "eoa_token_index",
}
_EMBEDDING, _ORDERING = "model.embed_tokens.weight", "masked_embedding.token_ordering"


def read(reading: Reading) -> AssistantConfig:
    config, model = reading.config, _read_layers(reading)
    settings = AssistantConfig(model=model, target_hidden=config.size("backbone_hidden_size", 1536))
    try:
        sources = settings.sources(reading.target)
    except SpecdecError as error:
        raise config.error(str(error)) from None
    reading.notes += [
        "Gemma 4 assistant",
        f"reads the target's cache in layers {sorted({*sources})}",
    ]

    # Its embedding is only ever a head.
    tied = config.flag("tie_word_embeddings", True) and _EMBEDDING in reading.tensors
    if (embedding := reading.tensors.pop(_EMBEDDING, None)) is not None and tied:
        reading.tensors[HEAD] = embedding
    for name in list(filter(re.compile(FAMILY.unused(model)).fullmatch, reading.tensors)):
        del reading.tensors[name]
    return _with_clusters(reading, settings) if config.flag("use_ordered_embeddings") else settings


def spelling(reading: Reading) -> Spelling:
    return lambda path: f"model.{path}" if path.startswith(("layers.", "norm.")) else path


def _read_layers(reading: Reading) -> GemmaConfig:
    if "text_config" not in reading.config:
        raise reading.config.error("text_config is missing")
    text = reading.config.section("text_config")
    check_keys(text, {*FAMILY.keys, "vocab_size", "tie_word_embeddings"})
    text.choice("num_kv_shared_layers", text.size("num_hidden_layers"), 0)
    text.choice("hidden_size_per_layer_input", 0)
    text.choice("use_double_wide_mlp", False)
    own = {
        "model_type": text.choice("model_type", "gemma4_text", *FAMILY.aliases),
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
    }
    model = read_target(text.under(own), tied=True, eos_ids=())
    assert isinstance(model, GemmaConfig)
    return replace(model, storing=0)


def _with_clusters(reading: Reading, settings: AssistantConfig) -> AssistantConfig:
    config, size = reading.config, settings.model.vocab_size
    count, best = config.size("num_centroids", 2048), config.size("centroid_intermediate_top_k", 32)
    if size % count or best > count:
        raise config.error(
            f"num_centroids, {count}, must divide the vocabulary of {size}, and be at least "
            f"centroid_intermediate_top_k, {best}"
        )
    ordering = reading.tensors.get(_ORDERING)
    if ordering is not None and not np.array_equal(np.sort(whole(ordering)), np.arange(size)):
        raise config.error(f"{_ORDERING} must hold each of the {size} token ids once")
    return replace(settings, clusters=count, best_clusters=best)

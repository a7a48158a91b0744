"""Records draft logits from Z Lab's `dflash`."""

import copy
from unittest import mock

import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from transformers import Qwen3Config

from tests.parity.record import common
from tests.parity.recordings import Recording

TARGET = "qwen3"
BASE = {
    "vocab_size": common.VOCAB,
    "hidden_size": 32,
    "intermediate_size": 36,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "rms_norm_eps": 1e-4,
    "max_position_embeddings": 128,
    "rope_theta": 300.0,
    "num_target_layers": 5,
    "block_size": common.DEPTH + 1,
    "dflash_config": {"target_layer_ids": [0, 2, 3], "mask_token_id": 66},
}
SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
}
SCALED = {"input_embedding_scale": 1.7, "output_multiplier": 0.8, "final_logit_softcapping": 3.0}
CASES = {
    "dflash_full": BASE,
    "dflash_sliding": BASE | SLIDING,
    "dflash_bidirectional": BASE | SLIDING | {"is_causal": False},
    # Layer 4 is the target's last: this library then reads the state after the final norm.
    "dflash_scaled": BASE
    | {"is_causal": True, "attention_bias": True}
    | {"dflash_config": SCALED | {"target_layer_ids": [1, 4], "mask_token_id": 0}},
}
# The first has every token as a candidate, so that no logit goes unrecorded.
SECOND = {
    "dflash2": ("dflash_full", (2, 16, 5, common.VOCAB)),
    "dflash2_scaled": ("dflash_scaled", (3, 4, 7, 6)),
}
for name, (first, sizes) in SECOND.items():
    keys = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    section = CASES[first]["dflash_config"] | dict(zip(keys, sizes, strict=True))
    CASES[name] = CASES[first] | {"dflash_config": section}


def model_class(name):
    return DFlash2DraftModel if name in SECOND else DFlashDraftModel


def selected(model, hidden, logits, anchor):
    """The selector's scores along its greedy path, which it gives only to `argmax`."""
    with mock.patch.object(torch, "argmax", wraps=torch.argmax) as argmax:
        _, ids, _ = model.candidate_selector.select(hidden[None], logits[None], anchor, 0)
    scores = torch.cat([call.args[0] for call in argmax.call_args_list])
    return torch.full_like(logits, -torch.inf).scatter(1, ids[0], scores)


def drafter(model, target):
    scale = model.config.dflash_config.get("input_embedding_scale", 1.0)

    def draft(tokens, states):
        block = torch.full((1, model.block_size), model.mask_token_id)
        block[0, 0] = tokens[0, -1]
        hidden = model(
            position_ids=torch.arange(tokens.shape[1] - 1 + model.block_size)[None],
            noise_embedding=target.model.embed_tokens(block) * scale,
            target_hidden=extract_context_feature(states, model.target_layer_ids),
        )
        logits = model.compute_logits(hidden[0, 1:], target.lm_head)
        if isinstance(model, DFlash2DraftModel):
            return selected(model, hidden[0, 1:], logits, tokens[:, -1])
        return logits

    return draft


if __name__ == "__main__":
    target = common.load_target(TARGET)
    for name, config in CASES.items():
        config, shapes = common.saved_form(model_class(name)(Qwen3Config(**copy.deepcopy(config))))
        if name == "dflash2":  # as published; the other keeps the names that this library saves
            shapes = {key.replace("codebook.weight", "codebook"): x for key, x in shapes.items()}
        facts = {"library": common.library("dflash"), "target": TARGET}
        recording = Recording(name, config, shapes, facts)
        model = common.load(recording, model_class(name))
        recording.save(**common.draft_everywhere(target, drafter(model, target)))

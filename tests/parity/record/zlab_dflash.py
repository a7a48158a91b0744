"""Records draft logits from Z Lab's `dflash`."""

import copy

import torch
from dflash.model import DFlashDraftModel, extract_context_feature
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
        return model.compute_logits(hidden[0, 1:], target.lm_head)

    return draft


if __name__ == "__main__":
    target = common.load_target(TARGET)
    for name, config in CASES.items():
        saved = common.saved_form(DFlashDraftModel(Qwen3Config(**copy.deepcopy(config))))
        recording = Recording(name, *saved, {"library": common.library("dflash"), "target": TARGET})
        model = common.load(recording, DFlashDraftModel)
        recording.save(**common.draft_everywhere(target, drafter(model, target)))

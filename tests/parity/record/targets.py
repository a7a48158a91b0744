"""Records transformers' logits for a tiny model of each family, and its MTP layer's drafts."""

import copy
import dataclasses
import sys

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import MtpLayer

from tests.parity.record import common
from tests.parity.recordings import Recording, untidy

LENGTH = 40  # beyond every original_max_position_embeddings below

BASE = {
    "vocab_size": common.VOCAB,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-3,  # large, so that a norm which must ignore it shows
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GQA = BASE | {"num_key_value_heads": 2}
MLA = BASE | {
    "num_key_value_heads": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 12,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
}
GROUPS = {"n_group": 4, "topk_group": 2}
GLM = {"latent_norm_eps": 1e-6}  # tells specdec the value that transformers fixes
MTP = {"num_nextn_predict_layers": 1}
# With few heads, ReLU makes whole scores exactly 0 and the choice would hang on tie-breaking.
INDEXER = {"index_topk": 6, "index_n_heads": 14, "index_head_dim": 16}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
KIMI_K2 = MLA | {
    "model_type": "kimi_k2",
    "num_hidden_layers": 2,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "num_nextn_predict_layers": 0,
    "rope_theta": 5e4,
    "rope_scaling": YARN
    | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
}
GEMMA = GQA | {
    "num_hidden_layers": 2,
    "head_dim": 12,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,  # which counts only with attention_k_eq_v
    "sliding_window": 7,
    "final_logit_softcapping": 4.0,
}
SHARING = {
    "num_hidden_layers": 5,
    "layer_types": [
        f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")
    ],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": common.VOCAB,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 12,
}

# Configs are spelled as on the Hub, and leave out what the family has a default for.
CASES = {
    "llama": GQA | {"model_type": "llama", "num_hidden_layers": 7, "rope_theta": 5e5},
    "llama3": GQA
    | {"model_type": "llama", "head_dim": 16, "rope_theta": 500.0, "rope_scaling": LLAMA3}
    | {"tie_word_embeddings": True},
    "llama_biased": GQA | {"model_type": "llama", "attention_bias": True},
    "qwen2": GQA | {"model_type": "qwen2", "rope_theta": 100.0, "rope_scaling": YARN},
    "qwen3": GQA
    | {"model_type": "qwen3", "num_hidden_layers": 5, "head_dim": 12}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "deepseek_v2_greedy": MLA
    | {"model_type": "deepseek_v2", "q_lora_rank": None, "topk_method": "greedy"}
    | {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v2_grouped": MLA
    | GROUPS
    | {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}
    | {"routed_scaling_factor": 1.7},
    "deepseek_v3": MLA
    | GROUPS
    | MTP
    | {"model_type": "deepseek_v3", "rope_theta": 200.0}
    | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8, "beta_fast": 4}},
    "deepseek_v3_halves": MLA
    | GROUPS
    | {"model_type": "deepseek_v3", "rope_interleave": False, "norm_topk_prob": False}
    | {"attention_bias": True, "num_nextn_predict_layers": 0},
    "glm4_moe_lite": MLA | MTP | GLM | {"model_type": "glm4_moe_lite", "rope_theta": 1e6},
    "deepseek_v32": MLA
    | GROUPS
    | MTP
    | INDEXER
    | {"model_type": "deepseek_v32", "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm_moe_dsa": MLA
    | GLM
    | MTP
    | INDEXER
    | {"model_type": "glm_moe_dsa", "num_hidden_layers": 5}
    | {"index_topk_freq": 2, "index_skip_topk_offset": 2},  # full, full, shared, full, shared
    "gpt2": {"model_type": "gpt2", "vocab_size": common.VOCAB, "bos_token_id": 1, "eos_token_id": 2}
    | {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 128, "layer_norm_epsilon": 1e-3},
    "mistral": GQA | {"model_type": "mistral", "head_dim": 12, "sliding_window": 7},
    "qwen3_moe": GQA
    | {"model_type": "qwen3_moe", "num_hidden_layers": 4, "head_dim": 12}
    | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
    | {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": [3]}  # layer 1 routes
    | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 4},
    "glm4_moe": GQA
    | GROUPS
    | MTP
    | {"model_type": "glm4_moe", "num_hidden_layers": 2, "head_dim": 12, "rope_theta": 100.0}
    | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5}
    | {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12},
    "kimi_k25": {"model_type": "kimi_k25", "tie_word_embeddings": False}
    | {"text_config": KIMI_K2, "vision_config": VISION, "projection_hidden_size": 8},
    "gemma4": {"model_type": "gemma4"}
    | {"text_config": GEMMA | SHARING | {"model_type": "gemma4_text", "attention_bias": True}},
    "gemma4_unified": {"model_type": "gemma4_unified"}
    | {"text_config": GEMMA | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True}},
}


def auto_class(config):
    return AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM


def build(config):
    return auto_class(config).from_config(AutoConfig.for_model(**copy.deepcopy(config)))


def with_mtp_block(config):
    """One layer deeper: how transformers can be made to read and write an MTP layer's block."""
    deeper = config | {"num_hidden_layers": config["num_hidden_layers"] + 1}
    if config["model_type"] == "glm_moe_dsa":
        deeper["indexer_types"] = [*build(config).config.indexer_types, "full"]
    return deeper


def mtp_shapes(config):
    prefix, width = f"model.layers.{config['num_hidden_layers']}.", config["hidden_size"]
    _, shapes = common.saved_form(build(with_mtp_block(config)))
    shapes = {name: shape for name, shape in shapes.items() if name.startswith(prefix)}
    shapes |= {f"{prefix}{norm}.weight": [width] for norm in ("enorm", "hnorm", "shared_head.norm")}
    return shapes | {f"{prefix}eh_proj.weight": [width, 2 * width]}


def mtp_drafter(recording, target):
    depth = target.config.num_hidden_layers
    deeper = dataclasses.replace(recording, config=with_mtp_block(recording.config))
    block = common.load(deeper, attn_implementation="eager").model.layers[depth]
    # GLM's blocks also return their chosen positions, which MtpLayer does not expect.
    block.register_forward_hook(lambda _, __, out: out[0] if isinstance(out, tuple) else out)
    layer = MtpLayer(target.config, lambda *_: block, type(target.model.norm), depth)
    own = {
        "enorm": "enorm",
        "hnorm": "hnorm",
        "eh_proj": "eh_proj",
        "post_norm": "shared_head.norm",
    }
    for attribute, name in own.items():
        weight = getattr(layer, attribute).weight
        values = untidy(f"model.layers.{depth}.{name}.weight", weight.shape, recording.name)
        weight.data = torch.tensor(values)

    # The mask and rotary tables are the ones the target gives its own layers at that length.
    given = {}
    target.model.layers[0].register_forward_pre_hook(
        lambda _, __, kwargs: given.update(kwargs), with_kwargs=True
    )

    def forward(tokens, hidden):
        target(tokens, use_cache=False)
        return layer(target.model.embed_tokens(tokens), hidden, **given)

    return lambda tokens, states: common.chain(forward, target.lm_head, tokens, states[-1])


@torch.no_grad()
def record(name, config):
    saved_config, shapes = common.saved_form(build(config))
    # Kimi's published names, which transformers reads but does not write.
    shapes = {key.replace("model.blocks.", "model.layers."): x for key, x in shapes.items()}
    if config.get("num_nextn_predict_layers"):
        shapes |= mtp_shapes(config)
    facts = {"library": common.library("transformers"), "saved_config": saved_config}
    if name == "gemma4":  # at the usual gain its five layers amplify float32 rounding past 1e-4
        facts["gain"] = 0.5
    recording = Recording(name, config, shapes, facts)
    model = common.load(recording, auto_class(config), attn_implementation="eager")

    chosen = {}
    for i, layer in enumerate(getattr(model.base_model, "layers", ())):
        if getattr(layer.self_attn, "indexer", None) is not None:
            layer.self_attn.indexer.register_forward_hook(
                lambda _, __, out, i=i: chosen.update({f"chosen_{i}": np.sort(out[0].numpy())})
            )
    inputs = common.prompt(LENGTH)
    logits = model(torch.tensor(inputs)[None], use_cache=False).logits[0].numpy()
    arrays = {"inputs": inputs, "logits": logits, **chosen}
    if config.get("num_nextn_predict_layers"):
        arrays |= common.draft_everywhere(model, mtp_drafter(recording, model))
    recording.save(**arrays)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        record(name, CASES[name])

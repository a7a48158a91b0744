"""Records transformers' logits for a tiny model of each family, and its MTP layer's drafts."""

import copy
import dataclasses
import re
import sys
import tempfile

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import MtpLayer

from tests.parity.record import common
from tests.parity.recordings import Recording, untidy, write_checkpoint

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
HYBRID = GQA | {
    "num_hidden_layers": 3,
    "layer_types": [f"{kind}_attention" for kind in ("linear", "full", "linear")],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 10,
}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 18}
QWEN_3_5 = HYBRID | {
    "attn_output_gate": True,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
QWEN_VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}
# A centred norm's gain is then near 1, and a state lasts for tens of tokens.
HYBRID_SHIFTS = {r"(?<!linear_attn\.)norm(_\w+)?\.weight": -1.0, "A_log": -4.0}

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
    "qwen3_next": HYBRID
    | QWEN_EXPERTS
    | {"model_type": "qwen3_next", "layer_types": None, "full_attention_interval": 3}
    | {"mlp_only_layers": [1], "rope_theta": 100.0, "linear_conv_kernel_dim": 3},
    "qwen3_5": {"model_type": "qwen3_5", "vision_config": QWEN_VISION, "tie_word_embeddings": True}
    | {"text_config": QWEN_3_5 | {"model_type": "qwen3_5_text"}},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe", "vision_config": QWEN_VISION}
    | {"text_config": QWEN_3_5 | QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"}},
    # The experts are as wide as the stream, as in the real ones, where a transpose then fits too.
    "gpt_oss": GQA
    | {"model_type": "gpt_oss", "intermediate_size": 32, "head_dim": 12, "sliding_window": 7}
    | {"num_local_experts": 8, "num_experts_per_tok": 3, "experts_per_token": 3}
    | {"swiglu_limit": 1.5, "initial_context_length": 32, "rope_theta": 150.0}
    | {"rope_scaling": YARN | {"truncate": False}},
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


def qwen_mtp_block(config):
    """A text model of one full layer, whose block and final norm are an MTP layer's."""
    one = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": []}
    return config.get("text_config", config) | one


def qwen_mtp_shapes(config):
    block = qwen_mtp_block(config)
    shapes, width = common.saved_form(build(block))[1], block["hidden_size"]
    own = (re.search(r"(layers\.0|\.norm)\..*", name) for name in shapes)
    shapes = {f"mtp.{found[0].lstrip('.')}": shapes[found.string] for found in own if found}
    shapes |= {f"mtp.pre_fc_norm_{part}.weight": [width] for part in ("embedding", "hidden")}
    return shapes | {"mtp.fc.weight": [width, 2 * width]}


def qwen_mtp_drafter(recording, target):
    """transformers skips these tensors, so its parts are joined here as vLLM joins its own."""
    stored, config = recording.tensors(), qwen_mtp_block(recording.config)
    inner = {k.replace("mtp.", "model."): x for k, x in stored.items() if k.startswith("mtp.")}
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, config, inner)
        block = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").model

    def normed(part, x):
        norm = copy.deepcopy(block.norm)
        norm.weight.data = torch.tensor(stored[f"mtp.pre_fc_norm_{part}.weight"])
        return norm(x)

    def forward(tokens, hidden):
        parts = normed("embedding", target.get_input_embeddings()(tokens)), normed("hidden", hidden)
        x = torch.cat(parts, dim=-1) @ torch.tensor(stored["mtp.fc.weight"]).T
        return block(inputs_embeds=x, use_cache=False).last_hidden_state

    def draft(tokens, states):
        hidden = target.model(tokens[:, :-1], use_cache=False).last_hidden_state
        return common.chain(forward, target.lm_head, tokens, hidden)

    return draft


@torch.no_grad()
def record(name, config):
    saved_config, shapes = common.saved_form(build(config))
    # Kimi's published names, which transformers reads but does not write.
    shapes = {key.replace("model.blocks.", "model.layers."): x for key, x in shapes.items()}
    if config.get("num_nextn_predict_layers"):
        shapes |= mtp_shapes(config)
    facts = {"library": common.library("transformers"), "saved_config": saved_config}
    if is_hybrid := name in ("qwen3_next", "qwen3_5", "qwen3_5_moe"):
        shapes |= qwen_mtp_shapes(config)
        facts["shifts"] = HYBRID_SHIFTS
    if name == "gemma4":  # at the usual gain its five layers amplify float32 rounding past 1e-4
        facts["gain"] = 0.5
    recording = Recording(name, config, shapes, facts)
    model = common.load(recording, auto_class(config), attn_implementation="eager")

    chosen = {}
    for i, layer in enumerate(getattr(model.base_model, "layers", ())):
        if getattr(getattr(layer, "self_attn", None), "indexer", None) is not None:
            layer.self_attn.indexer.register_forward_hook(
                lambda _, __, out, i=i: chosen.update({f"chosen_{i}": np.sort(out[0].numpy())})
            )
    inputs = common.prompt(LENGTH)
    logits = model(torch.tensor(inputs)[None], use_cache=False).logits[0].numpy()
    arrays = {"inputs": inputs, "logits": logits, **chosen}
    if config.get("num_nextn_predict_layers"):
        arrays |= common.draft_everywhere(model, mtp_drafter(recording, model))
    if is_hybrid:
        arrays |= common.draft_everywhere(model, qwen_mtp_drafter(recording, model))
    recording.save(**arrays)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        record(name, CASES[name])

"""Records EAGLE-3, P-EAGLE, DFlash, DFlash 2 and DSpark draft logits from `speculators`.

That library has only a training pass, which is forced with the true tokens. Forcing it with the
drafter's own choices, one more each time, gives the logits of drafting.
"""

import copy
import tempfile
from unittest import mock

import torch
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.models.dflash import core as dflash_core
from speculators.models.dflash2 import core as dflash2_core
from speculators.models.dspark import core as dspark_core
from speculators.models.peagle import core as peagle_core
from torch.nn.functional import pad

from tests.parity.record import common
from tests.parity.recordings import Recording

TARGET = "llama"
LLAMA = {
    "model_type": "llama",
    "vocab_size": common.VOCAB,
    "hidden_size": 32,
    "intermediate_size": 36,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "rms_norm_eps": 1e-4,
    "max_position_embeddings": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
}
QWEN3 = LLAMA | {"model_type": "qwen3", "num_hidden_layers": 2}
SLIDING = QWEN3 | {
    "use_sliding_window": True,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
}
EAGLE3 = {"speculators_model_type": "eagle3", "transformer_layer_config": LLAMA}
BLOCK = {
    "transformer_layer_config": QWEN3,
    "aux_hidden_state_layer_ids": [1, 4],
    "mask_token_id": 5,
}
DFLASH = BLOCK | {"speculators_model_type": "dflash", "block_size": common.DEPTH + 1}
DSPARK = BLOCK | {"speculators_model_type": "dspark", "block_size": common.DEPTH, "markov_rank": 6}
PEAGLE = {"speculators_model_type": "peagle", "mask_token_id": 5}
FULL, REDUCED = {"draft_vocab_size": common.VOCAB}, {"draft_vocab_size": 29}
CASES = {
    "eagle3": EAGLE3 | FULL,  # and the default taps
    "eagle3_reduced": EAGLE3
    | REDUCED
    | {"norm_before_residual": True, "norm_before_fc": True}
    | {"eagle_aux_hidden_state_layer_ids": [0, 3, 5]},
    "eagle31": EAGLE3
    | REDUCED
    | {"transformer_layer_config": QWEN3, "fc_norm": True, "norm_output": True}
    | {"eagle_aux_hidden_state_layer_ids": [1, 2, 4, 6]},
    "speculators_dflash": DFLASH | REDUCED,
    "speculators_dflash_sliding": DFLASH | FULL | {"transformer_layer_config": SLIDING},
    "speculators_dflash_bidirectional": DFLASH
    | FULL
    | {"transformer_layer_config": SLIDING, "sliding_window_non_causal": True},
    "dspark": DSPARK | FULL,
    "dspark_reduced": DSPARK
    | REDUCED
    | {"sample_from_anchor": False, "block_size": common.DEPTH + 1}
    | {"confidence_head_with_markov": False},
    "speculators_dflash2": DFLASH
    | FULL
    | {"speculators_model_type": "dflash2", "transformer_layer_config": SLIDING}
    | {"conv_group_size": 8, "selector_rank": 5, "selector_top_k": 9},
    "peagle": PEAGLE | FULL | {"transformer_layer_config": LLAMA | {"num_hidden_layers": 2}},
    "peagle_reduced": PEAGLE
    | REDUCED
    | {"transformer_layer_config": QWEN3, "eagle_aux_hidden_state_layer_ids": [1, 4]}
    | {"norm_before_residual": True, "fc_norm": True, "norm_output": True},
}


def target_id(model, logits):
    choice = logits.argmax()
    return (choice + model.d2t[choice] if model.use_draft_vocab else choice).view(1, 1)


def features(model, states, length):
    tapped = torch.cat([states[i] for i in model.target_layer_ids], dim=-1)
    return pad(tapped, (0, 0, 0, length - tapped.shape[1]))


def draft_eagle3(model, tokens, states):
    row, tokens, logits = tokens.shape[1] - 2, tokens[:, 1:], []
    for depth in range(common.DEPTH):
        steps = []
        with model.lm_head.register_forward_hook(lambda _, __, out, s=steps: s.append(out)):
            hidden = features(model, states, tokens.shape[1])
            model(hidden, tokens, torch.zeros_like(tokens), ttt_steps=depth + 1)
        logits.append(steps[depth][0, row])
        tokens = torch.cat([tokens, target_id(model, logits[-1])], dim=1)
    return torch.stack(logits)


def draft_peagle(model, tokens, states):
    """Every real row, and masks after the last alone."""
    real, length = tokens.shape[1] - 1, tokens.shape[1] - 2 + common.DEPTH
    anchors = torch.tensor([*range(real), *[real - 1] * (common.DEPTH - 1)])
    rows = anchors, torch.tensor([*[0] * real, *range(1, common.DEPTH)])
    with (
        mock.patch.object(peagle_core, "generate_cod_sample_indices", return_value=rows),
        mock.patch.object(peagle_core, "compute_metrics", return_value=(0, {})) as loss,
    ):
        model(
            hidden_states=features(model, states, length),
            input_ids=pad(tokens[:, 1:], (0, length - real)),
            document_ids=torch.zeros(1, length, dtype=torch.long),
            verifier_last_hidden_states=torch.zeros(1, length, model.hidden_size),
        )
    return loss.call_args.kwargs["logits"][0, real - 1 :]


def selected(model, hidden, logits, previous):
    ids, scores = model.candidate_selector.select(logits, hidden, previous)
    return torch.full_like(logits, -torch.inf).scatter(0, ids, scores)


def draft_block(model, tokens, states):
    anchor, logits = tokens.shape[1] - 1, []
    length = anchor + 1 + model.block_size
    cores = {"dflash": dflash_core, "dflash2": dflash2_core, "dspark": dspark_core}
    core, normed = cores[model.config.speculators_model_type], []
    for depth in range(common.DEPTH):
        forced = pad(tokens, (0, length - tokens.shape[1]))
        with (
            mock.patch.object(core, "compute_metrics", return_value=(0, {})) as loss,
            model.norm.register_forward_hook(lambda _, __, out: normed.append(out)),
        ):
            model(
                hidden_states=features(model, states, length),
                input_ids=forced,
                loss_mask=(torch.arange(length) == anchor)[None],
                verifier_last_hidden_states=torch.zeros(1, length, model.hidden_size),
                document_ids=torch.zeros_like(forced),
                max_anchors=1,
            )
        slot = depth + (not model.config.sample_from_anchor)
        if core is dflash2_core:
            unary = loss.call_args.kwargs["unary_logits"][0, slot]
            logits.append(selected(model, normed[-1][0, slot], unary, tokens[0, -1]))
        else:
            logits.append(loss.call_args.args[0][0, slot])
        tokens = torch.cat([tokens, target_id(model, logits[-1])], dim=1)
    return torch.stack(logits)


def load(folder, target_folder):
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.speculators_config.verifier.name_or_path = str(target_folder)
    config.transformer_layer_config._attn_implementation = "eager"
    return SpeculatorModel.from_pretrained(folder, config=config).float().eval()


def drafter(model):
    eagles = {"eagle3": draft_eagle3, "peagle": draft_peagle}
    draft = eagles.get(model.config.speculators_model_type, draft_block)
    return torch.compiler.set_stance("force_eager")(lambda *args: draft(model, *args))


def record(name, config, target, target_folder):
    config = copy.deepcopy(config)
    config["speculators_config"] = {
        "algorithm": config["speculators_model_type"],
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": common.DEPTH}],
        "default_proposal_method": "greedy",
        "verifier": {"name_or_path": None, "architectures": ["LlamaForCausalLM"]},
    }
    config = SpeculatorModelConfig.from_dict(config)
    saved = common.saved_form(SpeculatorModel.registered_model_class_from_config(config)(config))
    facts = {"library": common.library("speculators"), "target": TARGET}
    recording = Recording(name, *saved, facts)
    with tempfile.TemporaryDirectory() as folder:
        model = load(recording.write(folder), target_folder)
    last = {}
    if getattr(model, "confidence_head", None) is not None:
        model.confidence_head.register_forward_hook(
            lambda _, __, out: last.update(last_confidence=out[0, -common.DEPTH :].numpy())
        )
    arrays = common.draft_everywhere(target, drafter(model))
    recording.save(**arrays, **last)


if __name__ == "__main__":
    target = common.load_target(TARGET)
    with tempfile.TemporaryDirectory() as target_folder:
        Recording.load(TARGET).write(target_folder)
        for name, config in CASES.items():
            record(name, config, target, target_folder)

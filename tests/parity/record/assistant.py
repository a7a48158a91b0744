"""Gemma 4's assistants, from transformers.

Its generation loop lets the assistant see a key beyond the window, and after a rejection that of
the rejected draft. So the model is called directly, on the committed keys within the window.
"""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.parity.record import common
from tests.parity.record.targets import GEMMA, auto_class
from tests.parity.recordings import Recording

CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 67, "centroid_intermediate_top_k": 9}
CASES = {"gemma4": CLUSTERS, "gemma4_unified": {"tie_word_embeddings": False}}
LAYERS = GEMMA | {
    "hidden_size": 20,
    "intermediate_size": 28,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}


@torch.no_grad()
def record(family, switches):
    theirs = Recording.load(family)
    target = common.load(theirs, auto_class(theirs.config), attn_implementation="eager")
    text = LAYERS | {"model_type": f"{family}_text", "attention_k_eq_v": "unified" in family}
    keys = {"text_config": text, "backbone_hidden_size": GEMMA["hidden_size"], **switches}
    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(f"{family}_assistant", **keys))
    # At a gain of 1, a change in the weights' last bit moves the third draft's logits past 1e-4.
    facts = {"library": common.library("transformers"), "target": family, "gain": 0.5}
    recording = Recording(f"{family}_assistant", *common.saved_form(built), facts)
    assistant = common.load(recording, attn_implementation="eager")

    def draft(tokens, _):
        out = target.model(tokens[:, :-1], use_cache=False, return_shared_kv_states=True)
        seen = dict(out.shared_kv_states)
        window = slice(-GEMMA["sliding_window"], None)
        seen["sliding_attention"] = tuple(x[:, :, window] for x in seen["sliding_attention"])
        token, state, logits = tokens[:, -1:], out.last_hidden_state[:, -1:], []
        for _ in range(common.DEPTH):
            step = assistant(
                inputs_embeds=torch.cat([target.get_input_embeddings()(token), state], dim=-1),
                position_ids=torch.tensor([[tokens.shape[1] - 1]]),
                shared_kv_states=seen,
            )
            token, state, row = step.logits.argmax(-1), step.last_hidden_state, step.logits[0, 0]
            # It gives the tokens that it did not score the lowest logit less 1.
            unscored = (row == row.min()) & assistant.config.use_ordered_embeddings
            logits.append(row.masked_fill(unscored, -torch.inf))
        return torch.stack(logits)

    recording.save(**common.draft_everywhere(target, draft))


if __name__ == "__main__":
    for case in CASES.items():
        record(*case)

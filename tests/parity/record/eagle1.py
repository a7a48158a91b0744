"""Records draft logits from `eagle-llm`, and small files in both of torch's pickle formats."""

from types import SimpleNamespace

import torch
from eagle.model.cnets import Model
from eagle.model.configs import EConfig

from tests.parity.record import common
from tests.parity.recordings import FIXTURES, Recording, untidy

TARGET = "llama"
BASE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": common.VOCAB,
    "hidden_size": 32,
    "intermediate_size": 36,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-4,
}
CASES = {"eagle1": BASE, "eagle1_deep": BASE | {"num_hidden_layers": 2, "bias": False}}


def record(name, config, target):
    # The library predates `rope_parameters`, which transformers 5 would hand it as `rope_scaling`.
    settings = SimpleNamespace(**EConfig(**config).to_dict(), rope_scaling=None)
    model = Model(settings, bias=config.get("bias", True)).eval()
    shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
    # EAGLE-1 feeds back a state that no norm bounds, so larger weights would amplify rounding.
    facts = {"library": common.library("eagle-llm"), "target": TARGET, "gain": 0.9}
    recording = Recording(name, config, shapes, facts)
    model.load_state_dict({key: torch.tensor(x) for key, x in recording.tensors().items()})

    def draft(tokens, states):
        return common.chain(lambda x, h: model(h, x), target.lm_head, tokens, states[-1])

    recording.save(**common.draft_everywhere(target, draft))
    return model


def record_pickles(model):
    """The drafter itself as EAGLE publishes it, and tensors in every awkward arrangement."""
    matrix = torch.tensor(untidy("matrix", (4, 6)))
    awkward = {
        "matrix": matrix,
        "transposed": matrix.T,
        "window": matrix[1:3, 2::2],
        "parameter": torch.nn.Parameter(matrix),
        "half": matrix.half(),
        "bfloat": matrix.bfloat16(),
        "positive": matrix > 0,
        "count": torch.tensor(7),
    }
    torch.save(model.state_dict(), FIXTURES / "eagle1.bin")
    torch.save(awkward, FIXTURES / "awkward_zip.bin")
    torch.save(awkward, FIXTURES / "awkward_legacy.bin", _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    target = common.load_target(TARGET)
    models = {name: record(name, config, target) for name, config in CASES.items()}
    record_pickles(models["eagle1"])

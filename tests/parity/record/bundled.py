"""Records the bundled drafter's logits from `speculators`, given a full export of it."""

import sys

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from tests.parity.record.redhat_speculators import drafter, load
from tests.parity.recordings import FIXTURES

PROMPT = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]

if __name__ == "__main__":
    folder = snapshot_download(sys.argv[2], allow_patterns=["*.json", "model.safetensors"])
    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    with torch.no_grad():
        output = target(torch.tensor([PROMPT]), output_hidden_states=True)
        tokens = torch.tensor([[*PROMPT, output.logits[0, -1].argmax()]])
        logits = drafter(load(sys.argv[1], folder))(tokens, output.hidden_states)
    np.savez_compressed(FIXTURES / "bundled.npz", prompt=PROMPT, logits=logits[:, ::16].numpy())

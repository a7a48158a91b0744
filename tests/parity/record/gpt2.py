"""Records transformers' greedy text for GPT-2, in float32."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.parity.record import common
from tests.parity.recordings import FIXTURES

MODEL = "openai-community/gpt2"
PROMPTS = [
    "The river runs north, past the old mill and the church, until it",
    "In 1969, the first people to walk on the Moon",
]

if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    rows = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0].tolist()
        new = tokens[inputs["input_ids"].shape[1] :]
        rows.append({"prompt": prompt, "token_ids": new, "text": tokenizer.decode(new)})
    recording = {"library": common.library("transformers"), "model": MODEL, "rows": rows}
    (FIXTURES / "gpt2_greedy.json").write_text(json.dumps(recording) + "\n")

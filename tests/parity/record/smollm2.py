"""Records transformers' greedy tokens for the default model, in float32."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.parity.record import common
from tests.parity.recordings import FIXTURES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "What is the capital of France? Answer in one sentence.",
]

if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    rows = []
    for prompt in PROMPTS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0].tolist()
        length = inputs["input_ids"].shape[1]
        rows.append({"prompt": prompt, "prompt_ids": tokens[:length], "token_ids": tokens[length:]})
    recording = {"library": common.library("transformers"), "model": MODEL, "rows": rows}
    (FIXTURES / "smollm2.json").write_text(json.dumps(recording) + "\n")

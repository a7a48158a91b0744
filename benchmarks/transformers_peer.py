"""transformers' `generate` on the prompts that `specdec bench` runs. It needs torch, not specdec.

    python benchmarks/transformers_peer.py PROMPTS.jsonl

Rows have `turns` or `prompt`. Greedy, float32, one prompt at a time, 128 new tokens.
"""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    model = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)

    def generate(text: str, count: int) -> int:
        chat = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=count, do_sample=False)
        return output.shape[1] - inputs["input_ids"].shape[1]

    rows = map(json.loads, Path(sys.argv[1]).read_text().splitlines())
    texts = [row.get("prompt") or row["turns"][0] for row in rows]
    generate("Warm up.", 8)
    start = time.perf_counter()
    tokens = sum(generate(text, 128) for text in texts)
    seconds = time.perf_counter() - start
    print(json.dumps({"tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}))


if __name__ == "__main__":
    main()

"""Speculative against plain decoding with a `generate` call for each prompt, as in a chat.

    python -m benchmarks.one_at_a_time FILE [TARGET [DRAFTER]]

`specdec bench` queues all its prompts, so the next is prefilled while one decodes. Here nothing
hides the host's work between requests.
"""

import sys
import time

import specdec
from specdec.text.prompts import read_prompts


def tokens_per_second(engine: specdec.Engine, prompts: list[list[int]]) -> float:
    engine.warm_up()
    start = time.perf_counter()
    results = [engine.generate([prompt], max_new_tokens=128)[0] for prompt in prompts]
    return sum(len(result.token_ids) for result in results) / (time.perf_counter() - start)


def main() -> None:
    path, *models = sys.argv[1:]
    engine = specdec.Engine.from_pretrained(
        *models, batch_size=1, greedy_only=True, prefix_cache=False
    )
    prompts = engine.encode([prompt.content for prompt in read_prompts(path)])
    plain = tokens_per_second(engine.replace(drafter=None), prompts)
    speculative = tokens_per_second(engine, prompts)
    print(f"plain {plain:.0f} tokens/s, speculative {speculative:.0f}: {speculative / plain:.2f} ×")


if __name__ == "__main__":
    main()

"""What an FP8 cache does to a real model's log-probabilities, and to its drafter's acceptance.

    python -m benchmarks.fp8_cache [--tokens 64]

SmolLM2-135M-Instruct answers twelve prompts greedily, with the bundled drafter. Both caches then
score the wider cache's answers, so that they are compared on the same text.
"""

import argparse

import numpy as np

import specdec
from specdec.bench.prompts import SHORT
from specdec.engine.metrics import acceptance_length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=64, help="the most in an answer")
    tokens, prompts = parser.parse_args().tokens, [text for _, text in SHORT]
    wide = specdec.Engine.from_pretrained(
        draft_tokens=3, batch_size=len(prompts), max_length=512, greedy_only=True
    )
    engines = {str(wide.target.dtype): wide, "fp8": wide.replace(cache_dtype="fp8")}
    runs = [engine.generate(prompts, max_new_tokens=tokens) for engine in engines.values()]
    answers = [result.token_ids for result in runs[0]]
    expected = np.concatenate([result.logprobs for result in runs[0]])

    print(f"{len(expected)} tokens")
    for (name, engine), run in zip(engines.items(), runs, strict=True):
        scores = engine.score(prompts, answers, top_logprobs=1)
        found = np.concatenate([score.logprobs for score in scores])
        likeliest = [next(iter(top)) for score in scores for top in score.top_logprobs]
        errors = abs(found - expected)
        print(
            f"{name}: mean log-probability {found.mean():.4f}, "
            f"change {errors.mean():.4f} on average and {errors.max():.3f} at most, "
            f"same likeliest token {np.mean(likeliest == np.concatenate(answers)):.1%}, "
            f"acceptance length {acceptance_length(one for r in run for one in r.trace):.3f}"
        )


if __name__ == "__main__":
    main()

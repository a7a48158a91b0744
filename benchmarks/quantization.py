"""What rounding costs a real model: its log-probabilities, and its drafter's acceptance.

    python -m benchmarks.quantization

Each rounded model runs widened, which gives the same results and needs no new program. A product's
time is measured apart, on weights that stay quantised.
"""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specdec
from pallas_kernels import quantize
from pallas_kernels.rounding import SCHEMES
from specdec.drafters.rounded import rounded_drafter
from specdec.engine.loading import DEFAULT_TARGET
from specdec.engine.metrics import acceptance_length
from specdec.layers.linear import project

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list.",
    "A train covers 180 km in two and a half hours. What is its average speed?",
    "Write a short story about a lighthouse keeper.",
    "Explain how a vaccine works.",
    "Give me a recipe for tomato soup.",
    "What caused the French Revolution?",
    "Write an email that asks a colleague to move a meeting.",
    "Compare TCP with UDP.",
    "Plan a day in Lisbon for a family.",
    "How does compound interest work?",
    "Suggest five ways to sleep better.",
]
NEW_TOKENS = 64


@jax.jit
def logprobs(target: specdec.Target, tokens: jax.Array, start: int) -> jax.Array:
    hidden = target.uncached(tokens[None]).hidden[0]
    return jax.nn.log_softmax(target.logits(hidden[start - 1 + jnp.arange(NEW_TOKENS)]))


def along(target: specdec.Target, results: list[specdec.Result]) -> np.ndarray:
    """Its log-probabilities at each token of these answers."""
    rows = [np.array([*x.prompt_token_ids, *x.token_ids]) for x in results]
    longest = max(map(len, rows))
    padded = ((np.pad(row, (0, longest - len(row))), len(row) - NEW_TOKENS) for row in rows)
    return np.concatenate([logprobs(target, *row) for row in padded])


def differences(exact: np.ndarray, found: np.ndarray) -> dict[str, Any]:
    best = exact.argmax(axis=1)
    return {
        "KL": (np.exp(exact) * (exact - found)).sum(axis=1).mean(),
        "change of log-probability": abs(exact - found)[np.arange(len(best)), best].mean(),
        "same best token": (found.argmax(axis=1) == best).mean(),
    }


def acceptance(results: list[specdec.Result]) -> float:
    return acceptance_length(one for result in results for one in result.trace)


def megabytes(model: Any) -> int:
    return round(sum(x.nbytes for x in jax.tree.leaves(model)) / 1e6)


def product_ms(weight: Any) -> float:
    """Processor time, over all cores, to multiply four rows."""
    rows, run = jnp.ones((4, weight.shape[1])), jax.jit(project)
    run(rows, weight).block_until_ready()
    start = time.process_time()
    jax.block_until_ready([run(rows, weight) for _ in range(5)])
    return round(200 * (time.process_time() - start), 1)


def main() -> None:
    loaded = specdec.Engine.from_pretrained(DEFAULT_TARGET, dtype="float32", max_length=128)
    target, drafter = loaded.target, loaded.drafter.prepared(loaded.target)
    options: dict[str, Any] = {"batch_size": len(PROMPTS), "max_length": 128, "greedy_only": True}
    engine = specdec.Engine(target, drafter, loaded.tokenizer, draft_tokens=3, **options)

    def answers(*models: Any) -> list[specdec.Result]:
        engine.update_weights(*specdec.dequantized(models))
        return engine.generate(PROMPTS, max_new_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)

    exact = answers(target, drafter)
    expected = along(target, exact)
    print("none", megabytes(target), "MB;", f"acceptance {acceptance(exact):.2f};", end=" ")
    print("product", product_ms(target.head), "ms", flush=True)
    for scheme in SCHEMES:
        rounded = specdec.quantized(target, scheme)
        drafted = answers(target, rounded_drafter(drafter, target, scheme))
        assert [x.token_ids for x in drafted] == [x.token_ids for x in exact]
        figures = {
            "MB": megabytes(rounded),
            **differences(expected, along(specdec.dequantized(rounded), exact)),
            "acceptance": acceptance(answers(rounded, drafter)),
            "acceptance with only the drafter rounded": acceptance(drafted),
            "product ms": product_ms(quantize(target.head, scheme)),
        }
        print(scheme, {name: round(float(x), 3) for name, x in figures.items()}, flush=True)


if __name__ == "__main__":
    main()

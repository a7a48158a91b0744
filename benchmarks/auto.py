"""`draft_tokens="auto"` against every fixed length, and with a useless drafter against none.

    python -m benchmarks.auto FILE --batch-sizes 1 8 64 256

Greedy tokens a second, prefill included. Each arm runs once in each pass, after `"auto"` has had
one untimed run in which to settle.
"""

import argparse
import gc
import itertools
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import specdec
from benchmarks.turns import Measure, finish, take_turns
from specdec.engine.loading import DEFAULT_TARGET
from specdec.engine.tuner import Tuner
from specdec.text.prompts import read_prompts

_CONTEXT = 2048


def prepare(args: argparse.Namespace, batch: int) -> Measure:
    options: dict[str, Any] = {"greedy_only": True, "prefix_cache": False, "max_length": _CONTEXT}
    options |= {"draft_tokens": "auto", "batch_size": batch, "cache_pages": 24 * batch + 64}
    engine = specdec.Engine.from_pretrained(args.target, args.drafter, **options)
    plain, runner, useful = engine.replace(drafter=None), engine._runner, engine.drafter
    useless = jax.tree.map(
        lambda x: x[::-1] if jnp.issubdtype(x.dtype, jnp.floating) else x, useful
    )
    roomy = plain.replace(max_length=None, cache_pages=None, batch_size=1)
    rows = roomy.encode([x.content for x in read_prompts(args.prompts)])
    rows, count = [row for row in rows if len(row) < _CONTEXT - 128], args.requests + 4 * batch
    prompts = list(itertools.islice(itertools.cycle(rows[:: max(len(rows) // count, 1)]), count))

    # A request that sets its length runs the program that a fixed engine would.
    every = Tuner(useful, "auto")
    runner.tuner, every.lengths = every, tuple(range(engine.draft_tokens + 1))
    engine.warm_up(batch)
    plain.warm_up(batch)
    gc.freeze()

    def run(engine: specdec.Engine, **settings: Any) -> tuple[int, float, list[specdec.Result]]:
        gc.collect()  # or a full collection would fall into one arm's time
        start = time.perf_counter()
        results = engine.generate(prompts, max_new_tokens=args.tokens, progress=False, **settings)
        return sum(len(x.token_ids) for x in results), time.perf_counter() - start, results

    def measure() -> dict[str, Any]:
        tokens, seconds, chosen = Counter[str](), Counter[str](), Counter[int]()

        def note(name: str, count: int, spent: float, results: list[specdec.Result]) -> None:
            tokens[name] += count
            seconds[name] += spent
            if name == "auto":
                chosen.update(len(one.drafted) for x in results for one in x.trace)

        tuners = {name: Tuner(useful, "auto") for name in ("useless", "auto")}
        for number in range(args.passes):
            note("plain", *run(plain))
            for name, drafter in ("useless", useless), ("auto", useful):
                engine.update_weights(drafter=drafter)
                runner.tuner = tuners[name]
                if not number:
                    run(engine)
                note(name, *run(engine))
            runner.tuner = every
            for length in every.lengths:
                note(str(length), *run(engine, draft_tokens=length))

        rates = {name: round(tokens[name] / seconds[name], 1) for name in tokens}
        best = max(rates[str(length)] for length in every.lengths)
        return {
            "tokens_per_second": rates,
            "auto_over_best": round(rates["auto"] / best, 3),
            "useless_over_plain": round(rates["useless"] / rates["plain"], 3),
            "rounds_of_each_length": dict(sorted(chosen.items())),
        }

    return measure


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", metavar="FILE")
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1])
    parser.add_argument("--requests", type=int, default=24, help="besides four full batches")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--passes", type=int, default=1)
    parser.add_argument("--output", type=Path)
    return parser.parse_args()


def main() -> None:
    args = arguments()
    work = {f"batch {size}": partial(prepare, args, size) for size in args.batch_sizes}
    finish(work, take_turns(work), args.output)


if __name__ == "__main__":
    main()

"""Trains the bundled drafter further, with a lookup head, and measures it after each stage.

    python -m benchmarks.bundled --prompts FILE --work DIR --output benchmarks/results/bundled.json

The target answers each of its own prompts twice, greedily and at temperature 1. Each kind of answer
gets the labels that suit its kind of decoding, since a drafter can tell them apart by their text.
The drafters are saved in DIR, and `benchmarks.methods` can use the same answers from there.
"""

import argparse
import gc
import itertools
import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from filelock import FileLock

from benchmarks import drafter_runs as runs
from benchmarks.drafter_runs import HELD_BACK, say, started
from specdec import BlockVerification, Engine, SamplingParams, bench, checkpoints, train
from specdec.engine.loading import BUNDLED_DRAFTER, DEFAULT_TARGET
from specdec.train import shards
from specdec.train.answers import SHARD
from specdec.train.self_prompts import write_prompts
from specdec.train.step import cast

ANSWERERS, IN_FLIGHT, CACHE_BYTES, ANSWER_TOKENS = 3, 1024, 11 << 30, 160
ROWS, LENGTH, ANCHORS, TRAINED_DRAFTS, LOOKUP = 2, 2048, 896, 4, 8
KINDS = {"greedy": (0, 0.5), "sampled": (1, 1)}
"""The temperature of the answers, and that of their labels. A batch has `ROWS` rows of each."""
STAGES = {"ce": 1.5e-3, "lk-hybrid": 2e-4}
"""Each objective in turn, and its peak learning rate."""
SEEDS = 2


def answer(args: argparse.Namespace, first: int) -> None:
    target, tokenizer = runs.load(DEFAULT_TARGET)
    options: Any = {"batch_size": IN_FLIGHT, "max_length": LENGTH, "memory_budget": CACHE_BYTES}
    engine = Engine(target, copy_weights=False, **options)
    engine.warm_up(IN_FLIGHT)
    gc.freeze()
    with FileLock(args.work / "card"):  # Whoever has it is timing something.
        end = time.perf_counter() + args.answering
    for shard in itertools.count(first, ANSWERERS):
        if time.perf_counter() > end:
            break
        rng = np.random.default_rng([3, shard])
        prompts = write_prompts(engine, tokenizer, SHARD, rng)
        params = {
            kind: SamplingParams(max_new_tokens=ANSWER_TOKENS, temperature=heat, seed=shard)
            for kind, (heat, _) in KINDS.items()
        }
        jobs = {kind: [engine.submit(x, one) for x in prompts] for kind, one in params.items()}
        for kind in KINDS:
            answers = (job.result().token_ids for job in jobs[kind])
            examples = list(map(train.Example.of, prompts, answers))
            shards.save(args.work / "answers" / f"{shard:04}-{kind}.npz", examples)
        say(f"shard {shard} is answered")


def stored(work: Path, kind: str) -> list[train.Example]:
    return [x for path in sorted(work.glob(f"answers/*-{kind}.npz")) for x in shards.load(path)]


def batches(examples: dict[str, list[train.Example]], seed: int) -> Iterator[train.Batch]:
    sizes: Any = {"batch_size": ROWS, "length": LENGTH, "anchors": ANCHORS}
    seeds = itertools.count(len(KINDS) * seed)
    streams = (train.batches(one, seed=next(seeds), **sizes) for one in examples.values())
    return map(partial(jax.tree.map, lambda *rows: np.concatenate(rows)), *streams)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--init", default=BUNDLED_DRAFTER)
    add("--prompts", required=True, help="to measure on")
    add("--work", required=True, type=Path, help="for the answers and the drafters")
    add("--output", required=True, type=Path)
    add("--answering", type=float, default=170, help="seconds after which no shard is begun")
    add("--seconds", type=float, nargs=len(STAGES), default=[370, 35], help="of each stage")
    return parser.parse_args()


def main() -> None:
    args = arguments()
    (args.work / "answers").mkdir(parents=True, exist_ok=True)
    answered = args.work / "answered"
    answerers = [] if answered.exists() else [started(answer, args, n) for n in range(ANSWERERS)]

    target, tokenizer = runs.load(DEFAULT_TARGET)
    first: Any = checkpoints.load_drafter(args.init, target)[0]
    drafter = first.with_lookup(LOOKUP)
    batch = next(batches({kind: [train.Example.of([1], [2, 3])] for kind in KINDS}, 0))
    labels: Any = np.float32([label for _, label in KINDS.values()]).repeat(ROWS)
    labels = labels.reshape(-1, 1, 1, 1)
    loss = partial(train.recurrent_loss, steps=TRAINED_DRAFTS, temperature=labels)
    trainers = {
        name: runs.timed_trainer(target, drafter, batch, partial(loss, objective=name), rate)
        for name, rate in STAGES.items()
    }
    engine = runs.compiled_engine(target, drafter, tokenizer)
    in_blocks = runs.compiled_engine(target, drafter, tokenizer, BlockVerification())
    say("compiled")
    for process in answerers:
        process.join()
    answered.touch()

    examples = {kind: stored(args.work, kind) for kind in KINDS}
    sets = {
        "prompts": engine.encode([row.content for row in bench.read_prompts(args.prompts)]),
        "held back": [x.tokens[~x.supervised].tolist() for x in examples["greedy"][-HELD_BACK:]],
    }
    examples = {kind: x[:-HELD_BACK] for kind, x in examples.items()}
    tokens = {kind: sum(int(x.supervised.sum()) for x in one) for kind, one in examples.items()}
    facts = {"own_prompts": len(examples["greedy"]), "tokens": tokens}
    say(str(facts))
    recipe = train.Recipe(draft_vocab=len(drafter.vocab))
    drafter.d2t = train.new_drafter(target, [*itertools.chain(*examples.values())], recipe).d2t
    gc.collect()
    gc.freeze()

    rows = {}

    def note(name: str, engine: Engine, drafter: Any, kinds: Any = KINDS) -> None:
        engine.update_weights(drafter=drafter)
        for (where, prompts), kind in itertools.product(sets.items(), kinds):
            key, heat = f"{name} | {where} | {kind}", KINDS[kind][0]
            rows[key] = runs.measure(engine, prompts, heat, SEEDS if heat else 1)
            say(f"{key}: {rows[key]['length']:.3f}")

    with FileLock(args.work / "card"):
        for seed, (name, seconds) in enumerate(zip(STAGES, args.seconds, strict=True)):
            drafter, facts[name] = trainers[name](drafter, batches(examples, seed), seconds)
            say(f"{name}: {facts[name]}")
            served = cast(drafter, target.dtype)
            runs.save(served, target, args.work / name)
            note(name, engine, served)
        note("block verification", in_blocks, served, ["sampled"])
    facts |= {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    pairs = [("lk-hybrid", "ce"), ("block verification", "lk-hybrid")]
    args.output.write_text(json.dumps(facts | runs.compared(rows, pairs), indent=1) + "\n")


if __name__ == "__main__":
    main()

"""Trains every method on the same answers for the same seconds of one GPU, and measures each.

    python -m benchmarks.methods --prompts FILE --work DIR --output benchmarks/results/methods.json

Each drafter has a process, so that all compile side by side while the target writes its answers.
They then take turns at the card. A second run in the same `--work` does only what is missing.
"""

import argparse
import dataclasses
import gc
import itertools
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
from filelock import FileLock

from benchmarks import drafter_runs as runs
from benchmarks.drafter_runs import DRAFTS, HELD_BACK, say, started
from specdec import Tree, bench, train
from specdec.engine.loading import DEFAULT_TARGET
from specdec.train import shards
from specdec.train.losses import default_loss
from specdec.train.recipe import OBJECTIVES
from specdec.train.step import cast

ANSWERERS, RATE, TREE = 2, 3e-3, (16, 32)
SHARED = {"draft_tokens": DRAFTS, "batch_size": 2, "anchors": 896, "learning_rate": RATE}
SHARED |= {"label_temperature": 0.7}
BLOCK = {"layers": 2, "anchors": 512}
RECIPES: dict[str, dict[str, Any]] = {
    "eagle3": {},
    **{f"eagle3-{name}": {"objective": name} for name in OBJECTIVES},
    "eagle3-lookup": {"lookup": 8},
    "mtp": {"method": "mtp"},
    **{method: {"method": method, **BLOCK} for method in ("peagle", "dflash", "dflash2", "dspark")},
}
WITH_TREES = "dflash", "dflash2", "dspark"
PAIRS = [("dflash2", "dflash"), *((f"{name}, tree", name) for name in WITH_TREES)]
PAIRS += [(f"eagle3-{name}", "eagle3") for name in (*OBJECTIVES, "lookup")]


def answer(args: argparse.Namespace) -> None:
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.15"  # of which its cache takes half
    target, tokenizer = runs.load(args.target)
    answers = train.Answers(target, tokenizer, args.work / "answers", max_new_tokens=192, seed=2)
    answers.to_own_prompts(args.own_prompts)


def train_and_measure(args: argparse.Namespace, name: str) -> None:
    recipe = train.Recipe(**SHARED | {"objective": args.objective} | RECIPES[name])
    target, tokenizer = runs.load(args.target)
    sizes: Any = {"batch_size": recipe.batch_size, "length": recipe.length}
    batches = partial(train.batches, **sizes, anchors=recipe.anchors_a_row)
    token = [train.Example.of([1], [2, 3])]
    blank = train.new_drafter(target, token, recipe)
    loss = default_loss(blank, recipe)
    trained = runs.timed_trainer(target, blank, next(batches(token)), loss, RATE)
    engines = {
        row: (runs.compiled_engine(target, made_of(cast(blank, target.dtype)), tokenizer), made_of)
        for row, made_of in _rows(name).items()
    }
    sets = {
        "prompts": engines[name][0].encode([x.content for x in bench.read_prompts(args.prompts)])
    }
    say(f"{name} is compiled")
    while not (args.work / "answered").exists():
        time.sleep(0.2)
    examples = [x for path in sorted(args.work.glob("answers/*.npz")) for x in shards.load(path)]
    examples, held_back = examples[:-HELD_BACK], examples[-HELD_BACK:]
    if name.startswith("eagle3"):  # Whatever is chosen is chosen on these.
        sets["held back"] = [x.tokens[~x.supervised].tolist() for x in held_back]
    facts = {"examples": len(examples), "tokens": sum(int(x.supervised.sum()) for x in examples)}

    first, stream = train.new_drafter(target, examples, recipe), batches(examples)
    gc.collect()
    gc.freeze()  # or a collection would stop a timed run for most of a second
    with FileLock(args.work / "card"):
        drafter, run = trained(first, stream, args.seconds)
        drafter, measured = cast(drafter, target.dtype), {}
        say(f"{name} is trained: {facts | run}")
        for row, (engine, made_of) in engines.items():
            engine.update_weights(drafter=made_of(drafter))
            for (kind, prompts), heat in itertools.product(sets.items(), (0, 1)):
                key = f"{row} | {kind} | {'sampled' if heat else 'greedy'}"
                measured[key] = runs.measure(engine, prompts, heat)
                say(f"{key}: {measured[key]['length']:.3f}")
    runs.save(drafter, target, args.work / name)
    result = {"recipe": vars(dataclasses.replace(recipe, steps=run["steps"])), **facts, **run}
    result |= {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "rows": measured}
    (args.work / f"{name}.json").write_text(json.dumps(result))


def _rows(name: str) -> dict[str, Callable[[Any], Any]]:
    """For each row of the table, its drafter given the trained one."""
    rows: dict[str, Callable[[Any], Any]] = {name: lambda drafter: drafter}
    if name in WITH_TREES:
        rows[f"{name}, tree"] = lambda drafter: Tree(drafter, *TREE)
    if name == "mtp":
        rows["plain"] = lambda drafter: None
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", choices=RECIPES, help="default: all")
    add("--target", default=DEFAULT_TARGET)
    add("--prompts", required=True, help="to measure on")
    add("--work", required=True, type=Path, help="for the answers and the drafters")
    add("--output", required=True, type=Path)
    add("--own-prompts", type=int, default=65536, help="which the target writes and answers")
    add("--objective", choices=OBJECTIVES, default=train.Recipe.objective)
    add("--seconds", type=float, default=25, help="of training for each method")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)

    answered = args.work / "answered"
    names = args.names or [name for name in RECIPES if name != f"eagle3-{args.objective}"]
    answerers = [] if answered.exists() else [started(answer, args) for _ in range(ANSWERERS)]
    # The answerers compile first. Among a dozen others they would take twice as long.
    while any(x.is_alive() for x in answerers) and not any(args.work.glob("answers/*.npz")):
        time.sleep(0.2)
    missing = [name for name in names if not (args.work / f"{name}.json").exists()]
    workers = [started(train_and_measure, args, name) for name in missing]
    for process in answerers:
        process.join()
    if any(process.exitcode for process in answerers):
        raise SystemExit("answering failed")
    answered.touch()
    for process in workers:
        process.join()

    done = {path.stem: json.loads(path.read_text()) for path in sorted(args.work.glob("*.json"))}
    rows = {key: row for run in done.values() for key, row in run.pop("rows").items()}
    args.output.write_text(json.dumps({"runs": done} | runs.compared(rows, PAIRS), indent=1))
    if failed := [name for name in names if name not in done]:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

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
import multiprocessing
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from filelock import FileLock

from specdec import BlockVerification, Engine, SamplingParams, Tree, bench, checkpoints, train
from specdec.bench.acceptance import Acceptance, Answer
from specdec.engine.loading import BUNDLED_DRAFTER, DEFAULT_TARGET
from specdec.engine.metrics import repetition
from specdec.text.tokenizer import Tokenizer
from specdec.train import shards
from specdec.train.losses import default_loss
from specdec.train.recipe import OBJECTIVES
from specdec.train.step import cast, compiled_step, default_optimizer

DRAFTS, BATCH, NEW_TOKENS, HELD_BACK, ANSWERERS = 5, 16, 128, 256, 2
SHARED = {"draft_tokens": DRAFTS, "batch_size": 2, "anchors": 896, "learning_rate": 3e-3}
SHARED |= {"label_temperature": 0.7}
BLOCK = {"layers": 2, "anchors": 512}
RECIPES: dict[str, dict[str, Any]] = {
    "bundled": {"lookup": 8, "batch_size": 4, "learning_rate": 1e-3},
    "eagle3": {},
    **{f"eagle3-{name}": {"objective": name} for name in OBJECTIVES},
    "eagle3-lookup": {"lookup": 8},
    "mtp": {"method": "mtp"},
    **{method: {"method": method, **BLOCK} for method in ("peagle", "dflash", "dflash2", "dspark")},
}
"""The first goes on from the bundled drafter, for longer. The others start afresh."""
TREES = {"dflash": (16, 32), "dflash2": (16, 32), "dspark": (16, 32), "bundled": (4, 15)}
TIMED_STEPS = range(20, 100)
"""Those whose rate decides how many a run gets."""


def answer(args: argparse.Namespace) -> None:
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.15"  # of which its cache takes half
    target, tokenizer = _load(args)
    answers = train.Answers(target, tokenizer, args.work / "answers", max_new_tokens=192, seed=2)
    answers.to_own_prompts(args.own_prompts)


def train_and_measure(args: argparse.Namespace, name: str) -> None:
    recipe = train.Recipe(**SHARED | {"objective": args.objective} | RECIPES[name])
    target, tokenizer = _load(args)

    def untrained(examples: list[train.Example]) -> Any:
        if name != "bundled":
            return train.new_drafter(target, examples, recipe)
        drafter: Any = checkpoints.load_drafter(BUNDLED_DRAFTER, target)[0]
        return drafter.with_lookup(recipe.lookup)

    blank = untrained([train.Example.of([1], [2, 3])])
    trained_on = _trainer(target, blank, recipe)
    engines = _engines(name, target, cast(blank, target.dtype), tokenizer)
    rows = bench.read_prompts(args.prompts)
    sets = {"prompts": [engines[name][0].encode([row.content])[0] for row in rows]}
    _say(f"{name} is compiled")
    while not (args.work / "answered").exists():
        time.sleep(0.2)
    examples = [x for path in sorted(args.work.glob("answers/*.npz")) for x in shards.load(path)]
    examples, held_back = examples[:-HELD_BACK], examples[-HELD_BACK:]
    if name.startswith(("eagle3", "bundled")):  # Whatever is chosen is chosen on these.
        sets["held back"] = [x.tokens[~x.supervised].tolist() for x in held_back]
    facts = {"examples": len(examples), "tokens": sum(int(x.supervised.sum()) for x in examples)}

    first, seconds = untrained(examples), args.bundled if name == "bundled" else args.seconds
    gc.collect()
    gc.freeze()  # or a collection would stop a timed run for most of a second
    with FileLock(args.work / "card"):
        drafter, run = trained_on(first, examples, seconds)
        if name == "bundled":
            drafter = blended(first, drafter, args.share)
        drafter = cast(drafter, target.dtype)
        _say(f"{name} is trained: {facts | run}")
        how: dict[str, Any] = {"target_name": DEFAULT_TARGET, "dtype": "bfloat16", "compact": True}
        checkpoints.save_drafter(drafter, target, args.work / name, **how)
        measured = {}
        for row, (engine, made_of) in engines.items():
            engine.update_weights(drafter=made_of(drafter))
            for (kind, prompts), heat in itertools.product(sets.items(), (0, 1)):
                key = f"{row} | {kind} | {'sampled' if heat else 'greedy'}"
                closer = (
                    heat and kind == "prompts" and row in ("bundled", "bundled, block verification")
                )
                measured[key] = _measure(engine, prompts, heat, seeds=4 if closer else 1)
                _say(f"{key}: { ({k: x for k, x in measured[key].items() if k != 'counts'}) }")
    result = {"recipe": vars(dataclasses.replace(recipe, steps=run["steps"])), **facts, **run}
    result |= {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "rows": measured}
    (args.work / f"{name}.json").write_text(json.dumps(result))


def blended(first: Any, trained: Any, share: float) -> Any:
    """Goes only `share` of the way, which undoes overfitting. The lookup head goes all of it."""

    def between(a: jax.Array, b: jax.Array) -> jax.Array:
        return b if b.dtype == np.int32 else (1 - share) * a.astype(b.dtype) + share * b

    drafter = jax.tree.map(between, first, trained)
    drafter.lookup = trained.lookup
    return drafter


def _load(args: argparse.Namespace) -> tuple[Any, Any]:
    folder = checkpoints.resolve(args.target)
    return checkpoints.load_target(folder), Tokenizer.from_folder(folder)


def _trainer(target: Any, blank: Any, recipe: train.Recipe) -> Callable[..., Any]:
    """Compiles `fit`'s step, for a run whose number of steps is found by timing some."""
    optimizer = default_optimizer(recipe.learning_rate, recipe.steps)
    sizes: Any = {"batch_size": recipe.batch_size, "length": recipe.length}
    sizes["anchors"] = recipe.anchors_a_row
    batch = next(train.batches([train.Example.of([1], [2, 3])], **sizes))
    given = train.TrainState.create(blank, optimizer), target, batch
    jitted: Any = compiled_step(jax.default_backend())
    step = jitted.lower(*given, loss=default_loss(blank, recipe), optimizer=optimizer).compile()

    def trained_on(drafter: Any, examples: list[train.Example], seconds: float) -> tuple[Any, Any]:
        state: Any = train.TrainState.create(drafter, optimizer)
        steps, log, times = max(round(50 * seconds), TIMED_STEPS.stop + 1), [], []
        for batch in train.batches(examples, **sizes):
            times.append(time.perf_counter())
            if len(log) == TIMED_STEPS.stop:
                each = (times[-1] - times[TIMED_STEPS.start]) / len(TIMED_STEPS)
                steps = len(log) + max(round((seconds - times[-1] + times[0]) / each), 0)
            if len(log) == steps:
                break
            if len(log) in (0, TIMED_STEPS.stop):
                settings = state.optimizer_state.hyperparams
                settings["steps"] = jax.device_put(np.float32(steps))
            state, metrics = step(state, target, batch)
            log.append(metrics)
            jax.block_until_ready(log[-3:][0])  # the host stays two steps ahead
        accuracy = np.mean([x.accuracy for x in jax.device_get(log[-50:])], axis=0).tolist()
        took = time.perf_counter() - times[0]
        return state.drafter, {"steps": steps, "seconds": took, "accuracy": accuracy}

    return trained_on


def _engines(name: str, target: Any, blank: Any, tokenizer: Any) -> dict[str, Any]:
    """For each row of the table, a compiled engine and its drafter given the trained one."""
    rows: dict[str, tuple[Callable[[Any], Any], Any]] = {name: (lambda drafter: drafter, None)}
    if name in TREES:
        rows[f"{name}, tree"] = lambda drafter: Tree(drafter, *TREES[name]), None
    if name == "bundled":
        before = checkpoints.load_drafter(BUNDLED_DRAFTER, target)[0]
        rows["bundled, block verification"] = lambda drafter: drafter, BlockVerification()
        rows["bundled, no lookup"] = lambda drafter: drafter.with_lookup(0), None
        rows["bundled, before"] = lambda drafter: before, None
    if name == "mtp":
        rows["plain"] = lambda drafter: None, None
    options: dict[str, Any] = {"batch_size": BATCH, "max_length": 2048, "prefix_cache": False}
    options |= {"cache_pages": BATCH * 24, "copy_weights": False}
    engines = {}
    for row, (made_of, policy) in rows.items():
        drafts = None if row == "plain" else DRAFTS
        engine = Engine(
            target, made_of(blank), tokenizer, draft_tokens=drafts, policy=policy, **options
        )
        engine.warm_up(BATCH)
        engine.generate([[1, 2]] * BATCH, max_new_tokens=2, progress=False)
        engines[row] = engine, made_of
    return engines


def _measure(engine: Engine, prompts: Any, temperature: float, seeds: int) -> dict[str, Any]:
    answers, start = [], time.perf_counter()
    for seed in range(seeds):
        params = SamplingParams(max_new_tokens=NEW_TOKENS, temperature=temperature, seed=seed)
        results = engine.generate(prompts, params, progress=False)
        answers += [Answer(index, 0, result) for index, result in enumerate(results)]
    seconds, counts = time.perf_counter() - start, np.zeros((len(prompts), 2), int)
    for one in answers:
        counts[one.prompt] += sum(x.added for x in one.result.trace), len(one.result.trace)
    overall = Acceptance.of(answers, engine.draft_tokens)
    return {
        "length": overall.length,
        "interval": overall.interval,
        "tokens_per_second": sum(len(one.result.token_ids) for one in answers) / seconds,
        "repetition": repetition(one.result.token_ids for one in answers),
        "seeds": seeds,
        "counts": counts.tolist(),
    }


def gains(rows: dict[str, Any]) -> dict[str, Any]:
    """Ratios of acceptance lengths. Their 95% intervals redraw the prompts, for both at once."""
    pairs = [("dflash2", "dflash"), *((f"{name}, tree", name) for name in TREES)]
    pairs += [(f"bundled, {x}", "bundled") for x in ("block verification", "no lookup", "before")]
    pairs += [(f"eagle3-{name}", "eagle3") for name in (*OBJECTIVES, "lookup")]
    found = {}
    for (above, below), key in itertools.product(pairs, rows):
        row, _, rest = key.partition(" | ")
        if row == above and (other := rows.get(f"{below} | {rest}")):
            counts = np.array([rows[key]["counts"], other["counts"]])
            draws = np.random.default_rng(0).integers(counts.shape[1], size=(4000, counts.shape[1]))
            redrawn = np.divide(*np.divide(*counts[:, draws].sum(axis=2).transpose(2, 0, 1)))
            found[f"{above} / {below} | {rest}"] = {
                "ratio": rows[key]["length"] / other["length"],
                "interval": np.percentile(redrawn, [2.5, 97.5]).tolist(),
            }
    return found


def _say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, flush=True)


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
    add("--bundled", type=float, default=170, help="seconds of training for the bundled drafter")
    add("--share", type=float, default=0.5, help="of that training which its weights keep")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    def started(work: Callable[..., None], *more: str) -> Any:
        process = multiprocessing.get_context("spawn").Process(target=work, args=(args, *more))
        process.start()
        return process

    answered = args.work / "answered"
    names = args.names or [name for name in RECIPES if name != f"eagle3-{args.objective}"]
    answerers = [] if answered.exists() else [started(answer) for _ in range(ANSWERERS)]
    # The answerers compile first. Among a dozen others they would take twice as long.
    while any(x.is_alive() for x in answerers) and not any(args.work.glob("answers/*.npz")):
        time.sleep(0.2)
    missing = [name for name in names if not (args.work / f"{name}.json").exists()]
    workers = [started(train_and_measure, name) for name in missing]
    for process in answerers:
        process.join()
    if any(process.exitcode for process in answerers):
        for process in workers:
            process.kill()
        raise SystemExit("answering failed")
    answered.touch()
    for process in workers:
        process.join()

    runs = {path.stem: json.loads(path.read_text()) for path in sorted(args.work.glob("*.json"))}
    rows = {key: row for run in runs.values() for key, row in run.pop("rows").items()}
    ratios = gains(rows)
    for row in rows.values():
        del row["counts"]
    args.output.write_text(json.dumps({"runs": runs, "rows": rows, "gains": ratios}, indent=1))
    if failed := [name for name in names if name not in runs]:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

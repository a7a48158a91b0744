"""Training a drafter for so many seconds, and measuring it, in processes that share one card."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specdec import Engine, SamplingParams, checkpoints, train
from specdec.bench.acceptance import Acceptance, Answer
from specdec.engine.loading import DEFAULT_TARGET
from specdec.engine.metrics import repetition
from specdec.text.tokenizer import Tokenizer
from specdec.train.losses import Loss
from specdec.train.step import compiled_step, default_optimizer

DRAFTS, BATCH, NEW_TOKENS, HELD_BACK = 5, 16, 128, 256
TIMED_STEPS = range(20, 100)
"""Those whose rate decides how many a run gets."""

type Trainer = Callable[[Any, Iterator[train.Batch], float], tuple[Any, dict[str, Any]]]
"""From a drafter, its batches and some seconds to the trained one, and facts about the run."""


def load(name: str) -> tuple[Any, Any]:
    folder = checkpoints.resolve(name)
    return checkpoints.load_target(folder), Tokenizer.from_folder(folder)


def save(drafter: Any, target: Any, folder: Path) -> None:
    checkpoints.save_drafter(
        drafter, target, folder, target_name=DEFAULT_TARGET, dtype="bfloat16", compact=True
    )


def started(work: Callable[..., None], *args: Any) -> Any:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    process = multiprocessing.get_context("spawn").Process(target=work, args=args, daemon=True)
    process.start()
    return process


def say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, flush=True)


def timed_trainer(target: Any, blank: Any, batch: train.Batch, loss: Loss, rate: float) -> Trainer:
    """Compiles `fit`'s step, for a run whose number of steps is found by timing some."""
    optimizer = default_optimizer(rate, train.Recipe.steps)
    given = train.TrainState.create(blank, optimizer), target, batch
    jitted: Any = compiled_step(jax.default_backend())
    step = jitted.lower(*given, loss=loss, optimizer=optimizer).compile()

    def trained(drafter: Any, batches: Iterator[train.Batch], seconds: float) -> tuple[Any, Any]:
        state: Any = train.TrainState.create(drafter, optimizer)
        steps, log, times = max(round(50 * seconds), TIMED_STEPS.stop + 1), [], []
        for batch in batches:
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

    return trained


def compiled_engine(target: Any, drafter: Any, tokenizer: Any, policy: Any = None) -> Engine:
    options: dict[str, Any] = {"batch_size": BATCH, "max_length": 2048, "prefix_cache": False}
    options |= {"cache_pages": BATCH * 24, "copy_weights": False, "policy": policy}
    drafts = None if drafter is None else DRAFTS
    engine = Engine(target, drafter, tokenizer, draft_tokens=drafts, **options)
    engine.warm_up(BATCH)
    engine.generate([[1, 2]] * BATCH, max_new_tokens=2, progress=False)
    return engine


def measure(engine: Engine, prompts: Any, temperature: float, seeds: int = 1) -> dict[str, Any]:
    """Under "counts" are each prompt's tokens and rounds, for `compared`."""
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


def compared(rows: dict[str, Any], pairs: list[tuple[str, str]]) -> dict[str, Any]:
    """The rows, which are named "drafter | setting", and ratios of some drafters' lengths."""
    gains = {}
    for key in rows:
        name, _, setting = key.partition(" | ")
        for above, below in pairs:
            if name == above and (other := rows.get(f"{below} | {setting}")):
                gains[f"{above} / {below} | {setting}"] = _gain(rows[key], other)
    brief = {key: {k: x for k, x in row.items() if k != "counts"} for key, row in rows.items()}
    return {"rows": brief, "gains": gains}


def _gain(above: dict[str, Any], below: dict[str, Any]) -> dict[str, Any]:
    """Its 95% interval redraws the prompts, for both at once."""
    counts = np.array([above["counts"], below["counts"]])
    draws = np.random.default_rng(0).integers(counts.shape[1], size=(4000, counts.shape[1]))
    redrawn = np.divide(*np.divide(*counts[:, draws].sum(axis=2).transpose(2, 0, 1)))
    interval = np.percentile(redrawn, [2.5, 97.5]).tolist()
    return {"ratio": above["length"] / below["length"], "interval": interval}

"""Measurements compile side by side, each in a process, and then take turns on the card."""

import contextlib
import json
import multiprocessing
import os
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jax

from specdec.round.compiling import GPU_OPTIONS

IN_ORDER = {name: value for name, value in GPU_OPTIONS.items() if value != "CONCURRENT"}
"""The engine's options, but calls that a benchmark only repeats must not overlap."""

type Measure = Callable[[], dict[str, Any]]
type Work = Mapping[str, Callable[[], Measure]]
"""For each name, what compiles its measurement and returns it."""


def take_turns(work: Work) -> dict[str, Any]:
    """The device's name, and under "shapes" the figures of each measurement that succeeded."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.92"
    spawn, workers, machine, shapes = multiprocessing.get_context("spawn"), {}, {}, {}
    for name, prepare in work.items():
        ours, theirs = spawn.Pipe()
        workers[name] = ours, spawn.Process(target=_serve, args=(prepare, theirs), daemon=True)
        workers[name][1].start()
        theirs.close()
    for pipe, _ in workers.values():
        pipe.poll(None)
    for name, (pipe, process) in workers.items():
        with contextlib.suppress(EOFError):  # The process has printed why.
            machine |= pipe.recv()
            pipe.send("go")
            shapes[name] = pipe.recv()
            print(name, shapes[name], flush=True)
        process.kill()  # which frees its memory for the next
        process.join()
    return machine | {"shapes": shapes}


def finish(work: Work, report: dict[str, Any], output: Path | None) -> None:
    if output:
        output.write_text(json.dumps(report, indent=1) + "\n")
    if failed := [name for name in work if name not in report["shapes"]]:
        raise SystemExit(f"failed: {', '.join(failed)}")


def _serve(prepare: Callable[[], Measure], parent: Connection) -> None:
    measure = prepare()
    parent.send({"device": jax.devices()[0].device_kind, "jax": jax.__version__})
    parent.recv()
    parent.send(measure())

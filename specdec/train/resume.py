"""A run's state on disk, from which it goes on exactly as if it had never stopped."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from specdec.errors import SpecdecError
from specdec.train.step import TrainState

VERSION = 1
"""Raise it when old state would resume differently: new leaves, packing or optimiser."""


class Saved:
    """The newest state of the run that `run` describes. A state counts once it is all written."""

    def __init__(self, folder: Path, run: dict[str, Any]):
        self._folder, self._run = folder, json.loads(json.dumps(run))
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(folder.absolute(), options=options)

    def save(self, state: TrainState, history: list[Any]) -> None:
        notes = {"version": VERSION, "run": self._run, "history": history}
        items = {"leaves": ocp.args.StandardSave(_named(state)), "notes": ocp.args.JsonSave(notes)}
        self._manager.save(int(state.step), args=ocp.args.Composite(**items), force=True)

    def restore(self, fresh: TrainState) -> tuple[TrainState, list[Any]]:
        """The saved state, placed as `fresh` is, and its history; or `fresh` if there is none."""
        if self._manager.latest_step() is None:
            return fresh, []
        notes = self._read("notes", ocp.args.JsonRestore())
        if notes["version"] != VERSION:
            raise self._refusal(f"is in format {notes['version']}, and this release has {VERSION}")
        if changed := [key for key, value in self._run.items() if notes["run"].get(key) != value]:
            raise self._refusal(f"is from a run with other settings ({', '.join(changed)})")
        leaves = self._read("leaves", ocp.args.StandardRestore(names := _named(fresh)))
        state = jax.tree.unflatten(jax.tree.structure(fresh), map(leaves.get, names))
        return state, notes["history"]

    def _read(self, item: str, how: Any) -> Any:
        try:
            return self._manager.restore(None, args=ocp.args.Composite(**{item: how}))[item]
        except Exception as error:  # orbax and tensorstore raise many kinds, plain ones too
            raise self._refusal(f"cannot be read: {str(error)[:200]}") from error

    def _refusal(self, cause: str) -> SpecdecError:
        return SpecdecError(
            f"the training state in {self._folder} {cause}; empty that folder to start afresh,"
            " or write to another"
        )


def _named(state: TrainState) -> dict[str, jax.Array]:
    """By path, not by position, so that a later release can tell what each array is."""
    name = partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(path).removesuffix(".value"): x for path, x in jax.tree.leaves_with_path(state)}

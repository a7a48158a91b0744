"""A run's state on disk, from which it goes on exactly as if it had never stopped."""

import logging
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from specdec.errors import SpecdecError
from specdec.train.folder import RunFolder, cause, sealed, writing
from specdec.train.step import TrainState


class Saved:
    """The newest state of the run that `run` and `settings` describe.

    Orbax is given one state's path at a time. Its manager would delete any numbered folder.
    """

    def __init__(
        self, folder: RunFolder, run: Mapping[str, Any], settings: Mapping[str, Any] | None
    ):
        folder.check_same(run, settings)
        self._folder, self._notes = folder, folder.notes()
        # A run keeps the settings that it began with. The first release stored none.
        settings = dict(settings or {}) if self._notes is None else self._notes.get("settings")
        self._about = {"run": run, "settings": settings}
        self._orbax = ocp.Checkpointer(ocp.CompositeCheckpointHandler())

    def save(self, state: TrainState, history: list[Any]) -> None:
        leaves, path = _named(state), self._folder.path / str(int(state.step))
        notes = sealed(**self._about, history=history, leaves=_checksum(leaves))
        items = {"leaves": ocp.args.StandardSave(leaves), "notes": ocp.args.JsonSave(notes)}
        try:
            with writing(path, Exception), _raising_only():  # it raises many kinds, plain ones too
                self._orbax.save(path.absolute(), args=ocp.args.Composite(**items))
                if jax.process_index() == 0:
                    for marker in path.rglob("commit_success.txt"):
                        marker.write_bytes(b"")  # it named this machine's path, and need only exist
        except SpecdecError:
            with suppress(SpecdecError):  # orbax may still be writing; the next start deletes that
                self._tidy()
            raise
        self._tidy()

    def restore(self, fresh: TrainState) -> tuple[TrainState, list[Any]]:
        """The saved state, placed as `fresh` is, and its history; or `fresh` if there is none."""
        if self._notes is None or (path := self._folder.newest) is None:
            self._tidy()
            return fresh, []
        how = ocp.args.Composite(leaves=ocp.args.StandardRestore(names := _named(fresh)))
        try:
            leaves = self._orbax.restore(path.absolute(), args=how)["leaves"]
        except Exception as error:
            raise self._folder.refusal(f"cannot be read: {cause(error)}") from error
        if "leaves" in self._notes and self._notes["leaves"] != _checksum(leaves):
            raise self._folder.refusal("is damaged: its arrays fail their checksum")
        self._tidy()
        state = jax.tree.unflatten(jax.tree.structure(fresh), map(leaves.get, names))
        return state, self._notes["history"]

    def _tidy(self) -> None:
        if jax.process_index() == 0:
            self._folder.tidy()


@contextmanager
def _raising_only() -> Iterator[None]:
    """Orbax raises a failed write, but each of its threads would also print a traceback."""
    logger, hook = logging.getLogger("absl"), sys.unraisablehook
    logger.addFilter(quiet := lambda record: "os_error_code" not in record.getMessage())
    sys.unraisablehook = lambda x: str(x.exc_value) == "Event loop is closed" or hook(x)
    yield
    # Not after a failure, when writes that are still under way have yet to fail.
    logger.removeFilter(quiet)
    sys.unraisablehook = hook


def _named(state: TrainState) -> dict[str, jax.Array]:
    """By path, not by position, so that a later release can tell what each array is."""
    name = partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(path).removesuffix(".value"): x for path, x in jax.tree.leaves_with_path(state)}


def _checksum(leaves: Mapping[str, jax.Array]) -> int:
    total = 0
    for name in sorted(leaves):
        x = leaves[name]
        x = jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        total = zlib.crc32(np.asarray(x).tobytes(), total)
    return total

"""A run's folder: which files in it are ours, and the notes that say which run it holds."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError

VERSION = 1
"""Raise it when old state would resume differently: new leaves, packing or optimiser."""

_STATE = re.compile(r"[0-9]+(\.orbax-checkpoint-tmp.*)?")
_FOLDERS_OF_A_STATE = re.compile(r"(leaves|notes)(\.orbax-checkpoint-tmp.*)?")
_FILES_OF_A_STATE = re.compile(r"_CHECKPOINT_METADATA.*|commit_success\.txt|\.DS_Store")
_ANSWERS = re.compile(r"v[0-9]+(-[0-9a-f]{16}){2}\.(npz|lock|partial)")
_FIRST_NOTES = {"version", "run", "history"}
"""All that the first release noted. Its states have no checksums."""
_UNNOTED = {"objective": "ce", "lookup": 0}
"""How a run was trained if its notes do not say."""


class RunFolder:
    """Holds a state for each of some steps, under its number. Only the newest counts.

    A folder that is neither empty nor a run's is refused. Nothing is written until a state is.
    """

    def __init__(self, path: str | os.PathLike[str]):
        self.path = Path(path).expanduser()
        check_can_write(self.path)
        others = [x for x in visible(self.path) if not (_is_state(x) or is_answers(x))]
        if self.newest:  # the user may keep other things beside a run, but not under our names
            others = [x for x in others if _STATE.fullmatch(x.name)]
        if others:
            raise SpecdecError(
                f"{self.path} holds {others[0].name}, which is not from a training run of"
                " specdec; choose a new or empty folder"
            )

    @property
    def newest(self) -> Path | None:
        whole = [x for x in visible(self.path) if x.name.isdecimal() and _is_state(x)]
        return max(whole, key=lambda x: int(x.name), default=None)

    def notes(self) -> dict[str, Any] | None:
        """Those of the newest state, if there is one."""
        if (newest := self.newest) is None:
            return None
        try:
            notes = json.loads((newest / "notes" / "metadata").read_bytes())
            version, whole = notes["version"], notes.keys() == _FIRST_NOTES
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self.refusal(f"cannot be read: {cause(error)}") from error
        if version != VERSION:
            raise self.refusal(f"is in format {version!r}, and this release has {VERSION}")
        if not whole and notes.pop("checksum", None) != _checksum(notes):
            raise self.refusal("is damaged: its notes fail their checksum")
        return notes | {"run": _UNNOTED | notes["run"]}

    def check_same(self, run: Mapping[str, Any], settings: Mapping[str, Any] | None) -> None:
        """Refuses a stored run that differs in any of these."""
        if (notes := self.notes()) is None:
            return
        changed = [key for key, value in _as_stored(run).items() if notes["run"].get(key) != value]
        if (stored := notes.get("settings")) is not None:
            given = _as_stored(settings or {})
            changed += [key for key in stored | given if stored.get(key) != given.get(key)]
        if changed:
            raise self.refusal(f"is from a run with other settings ({', '.join(changed)})")

    def tidy(self) -> None:
        """Deletes the older states, and any that was left half written."""
        newest = self.newest
        for path in visible(self.path):
            if path != newest and _is_state(path):
                with writing(path):
                    shutil.rmtree(path)

    def refusal(self, fault: str) -> SpecdecError:
        return SpecdecError(
            f"the training state in {self.path} {fault}; empty that folder to start afresh,"
            " or write to another"
        )


def sealed(**notes: Any) -> dict[str, Any]:
    """Notes as they are stored: with the format's version, and a checksum."""
    notes = _as_stored({"version": VERSION, **notes})
    return notes | {"checksum": _checksum(notes)}


def is_answers(path: Path) -> bool:
    """Whether it is a file that `Answers` wrote, or a folder of nothing else."""
    paths = visible(path) if path.is_dir() else [path]
    return all(_ANSWERS.fullmatch(x.name) for x in paths) and not _STATE.fullmatch(path.name)


def visible(folder: Path) -> list[Path]:
    """What a folder holds, less what file systems and browsers leave in empty ones."""
    return sorted(x for x in folder.glob("[!.]*") if x.name != "lost+found")


def check_can_write(folder: Path) -> None:
    nearest = next(x for x in (folder, *folder.absolute().parents) if os.path.lexists(x))
    if not nearest.is_dir():
        raise SpecdecError(f"cannot write in {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise SpecdecError(f"cannot write in {folder}: {nearest} is not writable")


@contextmanager
def writing(path: Path, errors: type[Exception] = OSError) -> Iterator[None]:
    """Turns a failure into one line that names the file."""
    try:
        yield
    except errors as error:
        raise SpecdecError(f"cannot write {path}: {cause(error)}") from error


def cause(error: Exception) -> str:
    """In one short line. TensorStore puts the system's error after long paths."""
    if code := re.search(r"os_error_code='E?([0-9]+)'|OS error ([0-9]+)", str(error)):
        return os.strerror(int(code[1] or code[2]))
    return getattr(error, "strerror", None) or " ".join(str(error).split())[:200]


def _is_state(path: Path) -> bool:
    """Whole or not: a kill may come while one is written, or while one is deleted."""
    if not _STATE.fullmatch(path.name) or not path.is_dir() or path.is_symlink():
        return False
    return all(
        (_FOLDERS_OF_A_STATE if x.is_dir() else _FILES_OF_A_STATE).fullmatch(x.name)
        for x in path.glob("*")
    )


def _as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(values), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise SpecdecError(f"a run's settings must be JSON: {error}") from error


def _checksum(notes: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(notes, sort_keys=True).encode())

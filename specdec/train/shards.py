"""Files of examples. They are zip files, so each array has a CRC-32."""

import os
import zipfile
from pathlib import Path

import filelock
import numpy as np

from specdec.errors import SpecdecError
from specdec.train.batches import Example
from specdec.train.folder import writing

VERSION = 1
"""Of a shard's name and arrays. Its name starts with it."""

ANY = f"v{VERSION}-{'?' * 16}-{'?' * 16}"
"""Matches every shard's name, without its suffix."""


def lock(path: Path, timeout: float) -> filelock.BaseFileLock:
    """Held by the process that is making the shard. A negative `timeout` waits for ever."""
    return filelock.FileLock(path.with_suffix(".lock"), timeout=timeout)


def save(path: Path, examples: list[Example]) -> None:
    tokens, supervised = map(np.concatenate, zip(*examples, strict=True))
    ends = np.cumsum([len(example.tokens) for example in examples])
    partial = path.with_suffix(".partial")
    try:
        with writing(path):
            with partial.open("wb") as file:
                np.savez_compressed(file, tokens=tokens, supervised=supervised, ends=ends)
                file.flush()
                os.fsync(file)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path) -> list[Example]:
    with path.open("rb") as file:
        try:
            # NumPy reads only as far as an array's header says, which may be short of the CRC.
            if member := zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile(member)
            file.seek(0)
            shard = np.load(file)
            columns = (np.split(shard[name], shard["ends"][:-1]) for name in Example._fields)
            return list(map(Example, *columns))
        except Exception as error:  # zipfile, zlib and NumPy each raise several kinds
            raise refusal(path, "is damaged") from error


def refusal(path: Path, fault: str) -> SpecdecError:
    return SpecdecError(f"{path} {fault}; delete it to have it answered again")


def tidy(folder: Path) -> None:
    """Deletes what killed processes left half written."""
    for path in folder.glob(f"{ANY}.partial"):
        try:
            with lock(path, 0):
                path.unlink(missing_ok=True)
        except OSError:  # someone is writing it, or the folder is only ours to read
            continue

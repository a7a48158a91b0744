"""Other people's files, and disks that fill."""

import resource
from contextlib import contextmanager


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant(folder, name):
    """Puts a stranger's file in a folder, and returns all that the folder holds."""
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("mine")
    return contents(folder)


@contextmanager
def flipped(path, at, bit=1):
    data = bytearray(whole := path.read_bytes())
    data[at] ^= bit
    path.write_bytes(data)
    yield
    path.write_bytes(whole)


@contextmanager
def files_of_at_most(size):
    """A longer write fails, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)

"""Reads `torch.save` files without torch, and without running anything that they name.

Such a file is a pickle whose tensors point into raw storages kept beside it: as members of a zip
archive, or, before torch 1.6, one after another behind the pickle. The unpickler here knows a few
of torch's names and answers each with a plain record of its own. Any other name is an error.
"""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from specdec.errors import CheckpointError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "BoolStorage": "bool",
}


class _View(NamedTuple):
    """A tensor as torch describes it. The offset and strides count elements."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *fields: _View(*fields[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and pickled code is never run")

    def persistent_load(self, pid: Any) -> str:
        _, dtype, key, *_ = pid
        if dtype not in _STORAGE_TYPES.values():
            raise pickle.UnpicklingError(f"it has a storage of type {dtype}")
        self.dtypes[key] = jnp.dtype(dtype)
        return key


type _Contents = tuple[dict[str, _View], dict[str, np.ndarray]]


def read_pickle(path: Path) -> dict[str, np.ndarray]:
    """The tensors of a state dict saved by `torch.save`."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            views, storages = _read_zip(file) if is_zip else _read_legacy(file)
        if not isinstance(views, dict) or not all(
            isinstance(name, str) and isinstance(view, _View) for name, view in views.items()
        ):
            raise pickle.UnpicklingError("it holds something other than tensors by name")
        return {name: _array(view, storages[view.storage]) for name, view in views.items()}
    except Exception as error:  # the pickle module documents that bad data may raise anything
        raise CheckpointError(f"cannot read {path} as a torch state dict: {error}") from error


def _read_zip(file: IO[bytes]) -> _Contents:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        order = f"{root}/byteorder"
        if order in archive.namelist() and archive.read(order) != b"little":
            raise pickle.UnpicklingError("it is big-endian")
        with archive.open(f"{root}/data.pkl") as member:
            unpickler = _Unpickler(member)
            views = unpickler.load()
        return views, {
            key: np.frombuffer(archive.read(f"{root}/data/{key}"), dtype)
            for key, dtype in unpickler.dtypes.items()
        }


def _read_legacy(file: IO[bytes]) -> _Contents:
    if _Unpickler(file).load() != _LEGACY_MAGIC:
        raise pickle.UnpicklingError("it does not begin as torch's files do")
    _Unpickler(file).load()  # the format's version, which never changed
    if not _Unpickler(file).load()["little_endian"]:
        raise pickle.UnpicklingError("it is big-endian")
    unpickler = _Unpickler(file)
    views, storages = unpickler.load(), {}
    for key in _Unpickler(file).load():
        dtype, count = unpickler.dtypes[key], int.from_bytes(file.read(8), "little")
        storages[key] = np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
    return views, storages


def _array(view: _View, storage: np.ndarray) -> np.ndarray:
    last = view.offset + sum((n - 1) * s for n, s in zip(view.shape, view.strides, strict=True))
    if min(view.offset, 0, *view.strides) < 0 or (all(view.shape) and last >= len(storage)):
        raise pickle.UnpicklingError("a tensor reaches outside its storage")
    size = storage.itemsize
    strides = [stride * size for stride in view.strides]
    return np.ndarray(view.shape, storage.dtype, storage.view("uint8"), view.offset * size, strides)

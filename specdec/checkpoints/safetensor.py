"""Safetensors files. Those written here carry a checksum of each tensor in their metadata."""

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np
import safetensors

from specdec.errors import CheckpointError

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
    "C64": "complex64",
    **{f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _DTYPES.items()}
_METADATA, _CHECKSUM = "__metadata__", "specdec.crc32."


def read_safetensors(path: Path, verified: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """Views of the mapped file. The `verified` ones are compared with their checksums, if any."""
    header, data = _mapped(path)
    metadata, tensors = header.pop(_METADATA, None) or {}, {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(f"{path}: {name} has the unsupported type {entry['dtype']}")
        stored, checksum = data[slice(*entry["data_offsets"])], metadata.get(_CHECKSUM + name)
        if checksum and verified(name) and checksum != _checksum(stored):
            raise CheckpointError(f"{path} is damaged: {name} does not match its checksum")
        tensors[name] = stored.view(jnp.dtype(_DTYPES[entry["dtype"]])).reshape(entry["shape"])
    return tensors


def lacks_checksums(path: Path) -> bool:
    """Whether this is a sound file with tensors that something else wrote."""
    try:
        header, _ = _mapped(path)
    except CheckpointError:
        return False
    metadata = header.pop(_METADATA, None) or {}
    return any(_CHECKSUM + name not in metadata for name in header)


def write_safetensors(file: IO[bytes], tensors: Mapping[str, np.ndarray]) -> None:
    """The library shuffles metadata, and here equal tensors must give equal files."""
    header: dict[str, Any] = {_METADATA: {"format": "pt"}}
    names, end = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)), 0
    for name in names:  # the widest types come first, so that every tensor is aligned
        x = tensors[name]
        if x.dtype.name not in _CODES:
            raise CheckpointError(f"{name} has the type {x.dtype}, which cannot be stored")
        offsets = [end, end := end + x.nbytes]
        header[name] = {"dtype": _CODES[x.dtype.name], "shape": x.shape, "data_offsets": offsets}
        header[_METADATA][_CHECKSUM + name] = _checksum(_bytes(x))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    file.writelines(_bytes(tensors[name]).data for name in names)


def _mapped(path: Path) -> tuple[dict[str, Any], np.ndarray]:
    # The library checks the file, but cannot give FP8 tensors to NumPy; so the views are made here.
    try:
        with safetensors.safe_open(path, "numpy"):
            data = np.asarray(np.memmap(path, np.uint8, "r"))
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is corrupt or incomplete: {error}") from error
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    return json.loads(data[8:start].tobytes()), data[start:]


def _bytes(tensor: np.ndarray) -> np.ndarray:
    return tensor.ravel().view(np.uint8)


def _checksum(data: np.ndarray) -> str:
    return f"{zlib.crc32(data.data):08x}"

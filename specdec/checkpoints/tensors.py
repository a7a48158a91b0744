"""A checkpoint's tensors by name. Their data stays on disk until they are sliced."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from specdec.checkpoints.pickles import read_pickle
from specdec.checkpoints.quantized import weight_name, with_scales
from specdec.checkpoints.safetensor import read_safetensors
from specdec.checkpoints.schemes import read_scheme
from specdec.errors import CheckpointError
from specdec.families.keys.json_config import JsonConfig

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In order of preference."""


class Tensor(Protocol):
    """An array that is read by indexing it with one slice an axis."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, index: Any, /) -> np.ndarray: ...


def whole(tensor: Tensor) -> np.ndarray:
    return tensor[(slice(None),) * len(tensor.shape)]


def same(a: Tensor, b: Tensor) -> bool:
    """Compares two matrices a few rows at a time, since either may be widened as it is read."""
    if a.shape != b.shape or len(a.shape) != 2:
        return False
    runs = (np.s_[start : start + 1024, :] for start in range(0, a.shape[0], 1024))
    return all(np.array_equal(a[rows], b[rows]) for rows in runs)


@dataclass(frozen=True)
class Stacked:
    """Tensors of one shape along a new first axis."""

    parts: Sequence[Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.parts), *self.parts[0].shape)

    @property
    def dtype(self) -> np.dtype:
        return self.parts[0].dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return np.stack([part[index[1:]] for part in self.parts[index[0]]])


@dataclass(frozen=True)
class Transposed:
    """Each matrix of a stack, or a single one."""

    stored: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.stored.shape[:-2], *self.stored.shape[:-3:-1]

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return self.stored[*index[:-2], *index[:-3:-1]].swapaxes(-1, -2)


@dataclass(frozen=True)
class Half:
    """The first or the second half of the rows of each matrix in a stack."""

    stored: Tensor
    second: bool

    @property
    def shape(self) -> tuple[int, ...]:
        count, rows, columns = self.stored.shape
        return count, rows // 2, columns

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        size = self.shape[1]
        rows = range(size * self.second, size * (1 + self.second))[index[1]]
        return self.stored[index[0], rows.start : rows.stop : rows.step, index[2]]


def read_tensors(
    folder: Path, config: JsonConfig, wanted: Callable[[str], bool] = lambda name: True
) -> dict[str, Tensor]:
    """The `wanted` tensors, joined to any scales. A shard with none of them may be absent."""
    grains, path = read_scheme(config), _weights_file(folder)

    def is_needed(name: str) -> bool:
        return wanted(weight_name(name))

    stored = (_read_shards if path.suffix == ".json" else _read_file)(path, is_needed)
    return with_scales({name: x for name, x in stored.items() if is_needed(name)}, grains)


def tensor_names(folder: Path) -> list[str]:
    """The tensors that are really there: an index may outlive its shards."""
    path = _weights_file(folder)
    if path.suffix != ".json":
        return list(_read_file(path))
    shards = (folder / name for name in shard_names(path))
    return [name for shard in shards if shard.is_file() for name in _read_file(shard)]


def shard_names(index_file: Path) -> list[str]:
    index = JsonConfig.read(index_file).section("weight_map")
    return sorted(name for name in set(map(index.text, index.values)) if Path(name).name == name)


def _weights_file(folder: Path) -> Path:
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return folder / name
    raise CheckpointError(f"{folder} has no weights: neither {' nor '.join(WEIGHT_FILES[::2])}")


def _read_shards(path: Path, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    index = JsonConfig.read(path).section("weight_map")
    homes = {name: index.text(name) for name in index.values if wanted(name)}
    tensors: dict[str, np.ndarray] = {}
    for shard in sorted(set(homes.values())):
        if Path(shard).name != shard or not (path.parent / shard).is_file():
            example = next(name for name, home in homes.items() if home == shard)
            raise index.error(f"the shard {shard}, which holds {example}, is not in the folder")
        for name, tensor in _read_file(path.parent / shard, wanted).items():
            # A tensor that the index forgot is kept, so that it is used or reported.
            if wanted(name) and homes.get(name, shard) == shard:
                tensors[name] = tensor
    return tensors


def _read_file(
    path: Path, verified: Callable[[str], bool] = lambda name: False
) -> dict[str, np.ndarray]:
    return read_safetensors(path, verified) if path.suffix == ".safetensors" else read_pickle(path)

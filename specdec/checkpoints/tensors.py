"""A checkpoint's tensors by name. Their data stays on disk until they are sliced."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from specdec.checkpoints.pickles import read_pickle
from specdec.checkpoints.safetensor import read_safetensors
from specdec.errors import CheckpointError
from specdec.families.keys.json_config import JsonConfig

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In order of preference."""
_SCALE = "_scale_inv"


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
    return a.shape == b.shape and np.array_equal(whole(a), whole(b))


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
    stored: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1]

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return self.stored[index[::-1]].T


@dataclass(frozen=True)
class BlockScaled:
    """An FP8 matrix with one scale a block. The blocks at its far edges may be partial."""

    values: np.ndarray
    scales: np.ndarray
    block: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        rows, columns = (np.arange(self.shape[i])[index[i]] // self.block[i] for i in (0, 1))
        scales = self.scales.astype(np.float32)[:, columns][rows]
        return self.values[index].astype(np.float32) * scales


def read_tensors(
    folder: Path, config: JsonConfig, wanted: Callable[[str], bool] = lambda name: True
) -> dict[str, Tensor]:
    """The `wanted` tensors, with FP8 scales folded in. A shard with none of them may be absent."""
    block, path = fp8_block(config), _weights_file(folder)
    if path.suffix == ".json":
        return _with_scales(_read_shards(path, wanted), block)
    stored = _read_file(path, wanted)
    return _with_scales({name: x for name, x in stored.items() if wanted(name)}, block)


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


def fp8_block(config: JsonConfig) -> tuple[int, ...]:
    quantization = config.section("quantization_config")
    if quantization.values and (method := quantization.values.get("quant_method")) != "fp8":
        named = quantization.values.get("quant_algo", method)
        raise config.error(f"quantization_config: {named!r} is not supported (only block FP8)")
    block = quantization.counts("weight_block_size", (128, 128))
    if len(block) != 2 or 0 in block:
        raise config.error(f"weight_block_size must be two positive integers, not {list(block)}")
    return block


def _with_scales(stored: Mapping[str, np.ndarray], block: tuple[int, ...]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = dict(stored)
    for name, values in stored.items():
        if values.dtype != jnp.float8_e4m3fn:
            continue
        if name + _SCALE not in stored:
            raise CheckpointError(f"{name} is FP8, but its scale {name + _SCALE} is missing")
        scales = stored[name + _SCALE]
        blocks = tuple(-(-size // step) for size, step in zip(values.shape, block, strict=False))
        if values.ndim != 2 or scales.shape != blocks:
            raise CheckpointError(
                f"{name + _SCALE} has shape {scales.shape}, which is not one scale "
                f"for each {block} block of a {values.shape} matrix"
            )
        tensors[name] = BlockScaled(values, scales, block)
        del tensors[name + _SCALE]
    return tensors

"""Quantised matrices, which are widened as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from specdec.errors import CheckpointError
from specdec.families.keys.json_config import JsonConfig

_SCALE, _PACKED = "_scale_inv", "_packed"


@dataclass(frozen=True)
class Int4:
    """A matrix with two values in each byte. The low half is the earlier, and 8 stands for 0."""

    pairs: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.pairs), 2 * self.pairs.shape[1]

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        pairs = self.pairs[index[0]]
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)
        return codes[:, index[1]].view(np.int8) - 8


@dataclass(frozen=True)
class BlockScaled:
    """Values with one scale a block. The blocks at the far edges may be partial."""

    values: np.ndarray | Int4
    scales: np.ndarray
    block: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        scales = self.scales.astype(np.float32)
        for axis, (size, step) in enumerate(zip(self.shape, self.block, strict=True)):
            scales = scales.take(np.arange(size)[index[axis]] // step, axis)
        return self.values[index].astype(np.float32) * scales


def scale_block(config: JsonConfig) -> tuple[int, ...]:
    """The rows and columns that share a scale. It refuses any scheme that is not read here."""
    quantization = config.section("quantization_config")
    method = quantization.values.get("quant_method")
    if method == "compressed-tensors":
        return 1, _int4_group(quantization)
    if quantization.values and method != "fp8":
        raise config.error(
            f"quantization_config: {quantization.values.get('quant_algo', method)!r} is not "
            "supported (only block FP8, and the int4 of compressed-tensors)"
        )
    block = quantization.counts("weight_block_size", (128, 128))
    if len(block) != 2 or 0 in block:
        raise config.error(f"weight_block_size must be two positive integers, not {list(block)}")
    return block


def _int4_group(quantization: JsonConfig) -> int:
    stated = JsonConfig(quantization.values, f"{quantization.where}: compressed-tensors")
    stated.choice("format", "pack-quantized")
    if stated.values.get("transform_config"):
        raise stated.error("transform_config is not supported")
    groups, sizes = stated.section("config_groups"), set()
    for weights in (groups.section(name).section("weights") for name in groups.values):
        for key, value in {"num_bits": 4, "type": "int", "symmetric": True}.items():
            weights.choice(key, value)
        weights.choice("strategy", "group")
        weights.choice("actorder", False, "weight", "static")  # the others permute the columns
        sizes.add(weights.size("group_size"))
    if len(sizes) != 1:
        raise stated.error(f"config_groups must have one group_size, not {sorted(sizes)}")
    return sizes.pop()


def with_scales(
    stored: Mapping[str, np.ndarray], block: tuple[int, ...]
) -> dict[str, np.ndarray | BlockScaled]:
    """Joins each quantised tensor to its scales, under the name that it would have without."""
    tensors: dict[str, np.ndarray | BlockScaled] = dict(stored)

    def scaled(name: str, values: np.ndarray | Int4, scale: str) -> BlockScaled:
        if scale not in stored:
            raise CheckpointError(f"{name} is quantised, but its scale {scale} is missing")
        steps = (1,) * (len(values.shape) - 2) + block  # stacked experts have their own
        blocks = tuple(-(-size // step) for size, step in zip(values.shape, steps, strict=False))
        if len(values.shape) < 2 or stored[scale].shape != blocks:
            raise CheckpointError(
                f"{scale} has shape {stored[scale].shape}, which is not one scale "
                f"for each {block} block of a {values.shape} matrix"
            )
        del tensors[name], tensors[scale]
        return BlockScaled(values, stored[scale], steps)

    for name, values in stored.items():
        if values.dtype == jnp.float8_e4m3fn:
            tensors[name] = scaled(name, values, name + _SCALE)
        elif name.endswith(_PACKED) and values.dtype == np.int32 and values.ndim == 2:
            weight, pairs = name.removesuffix(_PACKED), np.ascontiguousarray(values).view(np.uint8)
            tensors[weight] = scaled(name, Int4(pairs), f"{weight}_scale")
            tensors.pop(f"{weight}_shape", None)
    return tensors

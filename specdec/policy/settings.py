"""Requests' sampling parameters as arrays, so that changing them never recompiles."""

import hashlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key, UInt

from specdec.errors import SpecdecError
from specdec.families.target import TargetConfig
from specdec.policy.params import SamplingParams

MAX_STOP_IDS = 16


class Settings(struct.PyTreeNode):
    """One row a request. Lengths count the prompt; `stop_ids` is padded with -1."""

    temperature: Float[Array, "batch"]
    top_k: Int[Array, "batch"]
    top_p: Float[Array, "batch"]
    repetition_penalty: Float[Array, "batch"]
    frequency_penalty: Float[Array, "batch"]
    key: UInt[Array, "batch 2"]
    prompt_length: Int[Array, "batch"]
    min_length: Int[Array, "batch"]
    max_length: Int[Array, "batch"]
    stop_ids: Int[Array, "batch stops"]
    greedy_only: bool = struct.field(pytree_node=False, default=False)
    """Promises that no row samples or is penalised, so that neither is compiled."""

    @property
    def samples(self) -> Bool[Array, "batch"]:
        return self.temperature > 0

    def keyed_by(self, numbers: Int[Array, "batch"]) -> Self:
        """With keys that are unrelated for each of `numbers`."""
        keys = jax.vmap(jax.random.fold_in)(self.keys, numbers)
        return self.replace(key=jax.random.key_data(keys))

    @property
    def keys(self) -> Key[Array, "batch"]:
        return jax.random.wrap_key_data(self.key, impl="threefry2x32")

    @classmethod
    def of(
        cls,
        prompt: Sequence[int],
        params: SamplingParams,
        model: TargetConfig,
        max_length: int,
        greedy_only: bool = False,
    ) -> Self:
        """One request's settings on the host, with no batch axis. `prompt` has checked ids."""
        checked_ids("stop_token_ids", params.stop_token_ids, model.vocab_size)
        if not len(prompt):
            raise SpecdecError("the prompt is empty")
        if len(prompt) >= max_length:
            raise SpecdecError(
                f"the prompt is too long: its {len(prompt)} tokens leave no room for output "
                f"within the context limit of {max_length}"
            )
        changes = params.temperature, params.frequency_penalty, params.min_new_tokens
        if greedy_only and (any(changes) or params.repetition_penalty != 1):
            raise SpecdecError("greedy_only rules out a temperature, a penalty or min_new_tokens")
        stops = sorted({*params.stop_token_ids, *(() if params.ignore_eos else model.eos_ids)})
        if len(stops) > MAX_STOP_IDS:
            raise SpecdecError(f"at most {MAX_STOP_IDS} stop and EOS ids fit, got {len(stops)}")

        # With the prompt in the key, different prompts under one seed are still independent.
        identity = f"{params.seed or 0}:".encode() + np.asarray(prompt, "<i4").tobytes()
        top_k = params.top_k or 0
        fields: dict[str, Any] = {
            "temperature": np.float32(params.temperature),
            "top_k": np.int32(top_k if 0 < top_k < model.vocab_size else 0),
            "top_p": np.float32(params.top_p),
            "repetition_penalty": np.float32(params.repetition_penalty),
            "frequency_penalty": np.float32(params.frequency_penalty),
            "key": np.frombuffer(hashlib.blake2b(identity, digest_size=8).digest(), "<u4"),
            "prompt_length": np.int32(len(prompt)),
            "min_length": np.int32(min(len(prompt) + params.min_new_tokens, max_length)),
            "max_length": np.int32(min(len(prompt) + params.max_new_tokens, max_length)),
            "stop_ids": np.array(stops + [-1] * (MAX_STOP_IDS - len(stops)), np.int32),
        }
        return cls(**fields, greedy_only=greedy_only)

    @classmethod
    def stack(cls, rows: Sequence[Self]) -> Self:
        return jax.tree.map(lambda *column: np.array(column), *rows)


def checked_ids(what: str, ids: Sequence[int], vocab_size: int) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, bytes) or not isinstance(ids, Sequence):
        raise SpecdecError(f"{what} must be a list of token ids, got {ids!r:.40}")
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, int | np.integer):
            raise SpecdecError(f"{what} must hold whole-number token ids, got {token!r}")
        if not 0 <= token < vocab_size:
            raise SpecdecError(
                f"{what} has token id {token}, outside the vocabulary of {vocab_size}"
            )
    return list(map(int, ids))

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
from specdec.policy.params import MAX_BIASES, SamplingParams

MAX_STOP_IDS = 16
_NO_LIMIT = 1 << 30


class Settings(struct.PyTreeNode):
    """One row a request. Lengths count the prompt; ids are padded with -1, and biases with 0."""

    temperature: Float[Array, "batch"]
    top_k: Int[Array, "batch"]
    top_p: Float[Array, "batch"]
    min_p: Float[Array, "batch"]
    repetition_penalty: Float[Array, "batch"]
    frequency_penalty: Float[Array, "batch"]
    presence_penalty: Float[Array, "batch"]
    biased_ids: Int[Array, "batch biases"]
    biases: Float[Array, "batch biases"]
    key: UInt[Array, "batch 2"]
    prompt_length: Int[Array, "batch"]
    min_length: Int[Array, "batch"]
    max_length: Int[Array, "batch"]
    stop_ids: Int[Array, "batch stops"]
    draft_tokens: Int[Array, "batch"]
    top_logprobs: Int[Array, "batch"]
    parser: Int[Array, "batch"]
    """The number of the `Parser` that follows its grammar, or 0."""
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
        biases = dict(params.logit_bias)
        checked_ids("logit_bias", list(biases), model.vocab_size)
        if not len(prompt):
            raise SpecdecError("the prompt is empty")
        if len(prompt) >= max_length:
            raise SpecdecError(
                f"the prompt is too long: its {len(prompt)} tokens leave no room for output "
                f"within the context limit of {max_length}"
            )
        penalties = params.repetition_penalty - 1, params.frequency_penalty, params.presence_penalty
        if greedy_only and any([params.temperature, *penalties, biases, params.min_new_tokens]):
            raise SpecdecError(
                "greedy_only rules out a temperature, a penalty, a bias or min_new_tokens"
            )
        stops = sorted({*params.stop_token_ids, *(() if params.ignore_eos else model.eos_ids)})
        if len(stops) > MAX_STOP_IDS:
            raise SpecdecError(f"at most {MAX_STOP_IDS} stop and EOS ids fit, got {len(stops)}")

        # With the prompt in the key, different prompts under one seed are still independent.
        identity = f"{params.seed or 0}:".encode() + np.asarray(prompt, "<i4").tobytes()
        top_k, room = params.top_k or 0, min(MAX_BIASES, model.vocab_size)
        drafts = _NO_LIMIT if params.draft_tokens is None else params.draft_tokens
        fields: dict[str, Any] = {
            "temperature": np.float32(params.temperature),
            "top_k": np.int32(top_k if 0 < top_k < model.vocab_size else 0),
            "top_p": np.float32(params.top_p),
            "min_p": np.float32(params.min_p),
            "repetition_penalty": np.float32(params.repetition_penalty),
            "frequency_penalty": np.float32(params.frequency_penalty),
            "presence_penalty": np.float32(params.presence_penalty),
            "biased_ids": _padded(list(biases), room, np.int32(-1)),
            "biases": _padded(list(biases.values()), room, np.float32(0)),
            "key": np.frombuffer(hashlib.blake2b(identity, digest_size=8).digest(), "<u4"),
            "prompt_length": np.int32(len(prompt)),
            "min_length": np.int32(min(len(prompt) + params.min_new_tokens, max_length)),
            "max_length": np.int32(min(len(prompt) + params.max_new_tokens, max_length)),
            "stop_ids": _padded(stops, MAX_STOP_IDS, np.int32(-1)),
            "draft_tokens": np.int32(min(drafts, _NO_LIMIT)),
            "top_logprobs": np.int32(params.top_logprobs),
            "parser": np.int32(0),
        }
        return cls(**fields, greedy_only=greedy_only)

    @classmethod
    def stack(cls, rows: Sequence[Self]) -> Self:
        return jax.tree.map(lambda *column: np.array(column), *rows)


def _padded(values: Sequence[float], size: int, padding: np.generic) -> np.ndarray:
    row = np.full(size, padding)
    row[: len(values)] = values
    return row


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

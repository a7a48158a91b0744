"""A prefilled request on its way from one engine to another."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from specdec.engine.logprobs import Logprobs
from specdec.errors import SpecdecError
from specdec.policy.params import SamplingParams

FORMAT_VERSION = 2
"""It adds settings and `details`. A hand-off that needs neither is written as version 1."""
_HEADER, _CHECKSUM = "header", "checksum"


def padded_length(length: int) -> int:
    """Entries are padded to a power of two, so that moving them compiles few programs."""
    return max(64, 1 << (length - 1).bit_length())


@dataclass(frozen=True, kw_only=True, eq=False)
class Handoff:
    """What `Engine.prefill` returns. Give it to another engine in place of a prompt.

    Attributes:
        model: The identity of the target and the drafter that made it.
        params: With the seed that was used, which is all the random state there is.
        token_ids: The first output token; none if the request failed.
        status: A `Status`: the request may have ended already.
        entries: Each cache layer's, `[padded length, width]` in token order, free of any paging.
        carry: What has one row a request: the drafter's carry, and any recurrent layer's state.
        policy_state: Its arrays.
        details: All its log-probabilities, if the request asks for more than `logprobs`.

    >>> from specdec import Engine, NGram, testing
    >>> engine = Engine(testing.tiny_target(), NGram(), batch_size=1, greedy_only=True)
    >>> sent = engine.prefill([1, 2, 3], max_new_tokens=1).to_bytes()
    >>> Handoff.from_bytes(sent).prompt_token_ids
    [1, 2, 3]
    """

    model: str
    params: SamplingParams
    prompt_token_ids: list[int] = field(repr=False)
    token_ids: list[int]
    logprobs: list[float]
    status: int
    entries: dict[str, Any] = field(repr=False)
    carry: dict[str, Any] = field(repr=False)
    policy_state: Sequence[np.ndarray] = field(default=(), repr=False)
    details: Logprobs | None = field(default=None, repr=False)

    def to_bytes(self) -> bytes:
        """A safetensors file; docs/engine.md gives its layout."""
        length = len(self.prompt_token_ids)
        arrays = {f"entries/{name}": np.asarray(x)[:length] for name, x in self.entries.items()}
        arrays |= {f"carry/{name}": np.asarray(x) for name, x in self.carry.items()}
        arrays |= {f"policy/{i}": np.asarray(x) for i, x in enumerate(self.policy_state)}
        params = {name: getattr(self.params, name) for name in _FIRST_PARAMS}
        first = SamplingParams(**params) == self.params
        header = {name: getattr(self, name) for name in _PLAIN_FIELDS} | {
            "format_version": 1 if first else FORMAT_VERSION,
            "params": params if first else dataclasses.asdict(self.params),
            "arrays": {name: [x.dtype.name, x.shape] for name, x in arrays.items()},
        }
        if self.details:
            header["details"] = dataclasses.asdict(self.details)
        # All as raw bytes, under one checksum: safetensors has none, and NumPy has no bfloat16.
        blobs = {name: x.tobytes() for name, x in arrays.items()}
        blobs[_HEADER] = json.dumps(header, default=lambda number: number.item()).encode()
        blobs[_CHECKSUM] = _checksum(blobs)
        return safetensors.numpy.save({n: np.frombuffer(b, np.uint8) for n, b in blobs.items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            blobs = {name: bytes(x["data"]) for name, x in safetensors.deserialize(bytes(data))}
        except safetensors.SafetensorError as error:
            raise SpecdecError(f"the hand-off is truncated or corrupt: {error}") from error
        if _HEADER not in blobs or _CHECKSUM not in blobs:
            raise SpecdecError("this is not a hand-off: it has no header and checksum")
        if blobs.pop(_CHECKSUM) != _checksum(blobs):
            raise SpecdecError("the hand-off is corrupt: its checksum does not match")
        header = json.loads(blobs[_HEADER])
        if (version := header.get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise SpecdecError(
                f"the hand-off has format version {version}; "
                f"this specdec reads up to {FORMAT_VERSION}"
            )

        groups: dict[str, dict[str, np.ndarray]] = {"entries": {}, "carry": {}, "policy": {}}
        for path, (dtype, shape) in header["arrays"].items():
            group, name = path.split("/", 1)
            groups[group][name] = np.frombuffer(blobs[path], jnp.dtype(dtype)).reshape(shape)
        length = len(header["prompt_token_ids"])
        padding = ((0, padded_length(length) - length), (0, 0))
        return cls(
            **{name: header[name] for name in _PLAIN_FIELDS},
            params=SamplingParams(**header["params"]),
            entries={name: np.pad(x, padding) for name, x in groups["entries"].items()},
            carry=groups["carry"],
            policy_state=list(groups["policy"].values()),
            details=Logprobs.from_json(header["details"]) if "details" in header else None,
        )


_PLAIN_FIELDS = ("model", "prompt_token_ids", "token_ids", "logprobs", "status")
_FIRST_PARAMS = (
    *("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty"),
    *("frequency_penalty", "seed", "stop", "stop_token_ids", "ignore_eos"),
)


def _checksum(blobs: dict[str, bytes]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(blobs):
        digest.update(name.encode())
        digest.update(blobs[name])
    return digest.digest()

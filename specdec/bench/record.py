"""What someone needs to know to repeat a measurement, as JSON's values."""

import dataclasses
import hashlib
import json
import os
import platform
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import jax
from jax.sharding import Mesh

from specdec.engine import Engine
from specdec.policy.params import SamplingParams
from specdec.text.chat import ChatOptions

_PACKAGES = ("specdec-jax", "jax", "jaxlib", "flax", "numpy", "tokenizers", "transformers")


def settings(
    engine: Engine, params: SamplingParams, chat: ChatOptions, prompts: Sequence[Sequence[int]]
) -> dict[str, Any]:
    options = engine.options
    chosen = {"prefill_tokens": options.chunk_tokens, "rounds_per_call": options.rounds}
    return {
        "loaded": engine.notes,
        "drafter": _plain(engine.drafter),
        "engine": _plain(vars(options) | chosen | {"policy": options.rule}),
        "sampling": _plain(vars(params)),
        "chat": _plain(vars(chat)),
        "prompts_sha256": hashlib.sha256(json.dumps(prompts).encode()).hexdigest(),
        "devices": [device.device_kind for device in jax.devices()],
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
    }


def versions() -> dict[str, str]:
    found = {name: one.version for name in _PACKAGES for one in metadata.distributions(name=name)}
    system = {"python": platform.python_version(), "system": platform.platform()}
    return found | system | {"backend": jax.devices()[0].client.platform_version}


def _plain(value: Any) -> Any:
    """Of any other object, its class and those of its attributes that are not weights."""
    match value:
        case None | str() | int() | float():
            return value
        case Mesh():
            return dict(value.shape)
        case Mapping():
            return {str(key): _plain(x) for key, x in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
    own = {
        name: _plain(x)
        for name, x in getattr(value, "__dict__", {}).items()
        if name[0] != "_"
        and (isinstance(x, str | int | float) or name == "inner" or dataclasses.is_dataclass(x))
    }
    return {"type": getattr(value, "__name__", type(value).__name__)} | own

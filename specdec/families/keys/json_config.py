"""Typed access to a JSON config, so that a bad value is reported by its key."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from specdec.errors import CheckpointError

_REQUIRED: Any = object()


@dataclass(frozen=True)
class JsonConfig:
    """A JSON object and the file it came from. A null value counts as an absent one."""

    values: Mapping[str, Any]
    where: str = "config.json"

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes())
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(values, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.where}: {message}")

    def over(self, defaults: Mapping[str, Any]) -> "JsonConfig":
        """These settings, with `defaults` for the keys that are not written at all."""
        return JsonConfig({**defaults, **self.values}, self.where)

    def under(self, overrides: Mapping[str, Any]) -> "JsonConfig":
        return JsonConfig({**self.values, **overrides}, self.where)

    def section(self, key: str) -> "JsonConfig":
        return JsonConfig(self._get(key, {}, "an object", lambda x: type(x) is dict), self.where)

    def sections(self, key: str) -> list["JsonConfig"]:
        def valid(value: Any) -> bool:
            return type(value) is list and all(type(item) is dict for item in value)

        return [JsonConfig(x, self.where) for x in self._get(key, [], "a list of objects", valid)]

    def size(self, key: str, default: int = _REQUIRED) -> int:
        return self._get(key, default, "a positive integer", lambda x: _is_count(x) and x > 0)

    def count(self, key: str, default: int = _REQUIRED) -> int:
        return self._get(key, default, "an integer, 0 or more", _is_count)

    def counts(
        self, key: str, default: tuple[int, ...] = _REQUIRED, *, least: int = 0
    ) -> tuple[int, ...]:
        """A list of integers; a lone integer is a list of one."""

        def valid(value: Any) -> bool:
            return all(type(item) is int and item >= least for item in _listed(value))

        return _listed(self._get(key, default, f"a list of integers, {least} or more", valid))

    def number(self, key: str, default: float = _REQUIRED) -> float:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value < math.inf

        return float(self._get(key, default, "a number, 0 or more", valid))

    def flag(self, key: str, default: bool = False) -> bool:
        return self._get(key, default, "true or false", lambda x: type(x) is bool)

    def flags(self, key: str) -> tuple[bool, ...]:
        def valid(value: Any) -> bool:
            return all(type(item) is bool for item in _listed(value))

        return _listed(self._get(key, _REQUIRED, "a list of true or false", valid))

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return self._get(key, default, "a string", lambda x: type(x) is str)

    def texts(self, key: str, default: tuple[str, ...] = _REQUIRED) -> tuple[str, ...]:
        def valid(value: Any) -> bool:
            return type(value) is list and all(type(item) is str for item in value)

        return tuple(self._get(key, default, "a list of strings", valid))

    def choice(self, key: str, *supported: Any) -> Any:
        """The value, which must be among `supported`. The first of those is the default."""
        value = self.values[key] if key in self else supported[0]
        if value not in supported:
            options = ", ".join(json.dumps(option) for option in dict.fromkeys(supported))
            raise self.error(f"{key} = {json.dumps(value)} is not supported (only {options})")
        return value

    def per_layer(self, key: str, layers: int, *supported: str) -> tuple[str, ...]:
        """One of `supported` for each layer. The first of those is the default."""
        kinds = self.texts(key, supported[:1] * layers)
        if len(kinds) != layers:
            raise self.error(f"{key} has {len(kinds)} entries for {layers} layers")
        for kind in kinds:
            JsonConfig({key: kind}, self.where).choice(key, *supported)
        return kinds

    def _get(self, key: str, default: Any, kind: str, valid: Callable[[Any], bool]) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise self.error(f"{key} is missing")
            return default
        if not valid(self.values[key]):
            raise self.error(f"{key} must be {kind}, not {json.dumps(self.values[key])}")
        return self.values[key]


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)

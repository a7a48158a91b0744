"""Finds a checkpoint: a folder as it is, a Hub id through the Hub's cache."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm

from specdec.checkpoints.tensors import WEIGHT_FILES, shard_names
from specdec.errors import CheckpointError

type Source = str | os.PathLike[str]
"""A folder, a Hub id, or `id@revision` with a branch, a tag or a commit."""

_CONFIGS = ["config.json", "generation_config.json", "hf_quant_config.json"]
_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
_TEMPLATES = ["tokenizer_config.json", "chat_template.jinja"]
TOKENIZER_FILES = [
    *_VOCABULARIES,
    *_TEMPLATES,
    *("chat_template.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
]


class _PatientBar(tqdm):
    """Appears only once there is something to wait for, so a cached model loads in silence."""

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options | {"delay": 2})


class _UnreachableError(CheckpointError):
    """A file is not in the cache, and the Hub does not answer."""


@dataclass(frozen=True)
class Found:
    """A checkpoint whose configs are on disk. The rest comes on request, from the same commit."""

    folder: Path
    repo_id: str | None = None

    def fetch_weights(self) -> Path:
        """One file, or the shards that an index names."""
        try:
            for name in WEIGHT_FILES:
                self._fetch([name])
                if (self.folder / name).exists():
                    break
        except _UnreachableError:
            if not (cached := [name for name in WEIGHT_FILES if (self.folder / name).exists()]):
                raise
            name = cached[0]
        if name.endswith(".json") and (self.folder / name).exists():
            with suppress(_UnreachableError):  # a loader names the shard, if it needs that one
                self._fetch(shard_names(self.folder / name))
        return self.folder

    def fetch_tokenizer(self) -> Path:
        try:
            self._fetch(TOKENIZER_FILES)
        except _UnreachableError:
            # Token ids need no tokenizer, but one that lacked its template would give wrong text.
            if any((self.folder / name).exists() for name in _VOCABULARIES):
                self._fetch(_TEMPLATES)
        return self.folder

    def _fetch(self, names: Iterable[str]) -> None:
        if self.repo_id and (absent := [x for x in names if not (self.folder / x).exists()]):
            _download(self.repo_id, self.folder.name, absent)


def find(source: Source) -> Found:
    """Fetches a Hub model's configs, and nothing else."""
    name = os.fspath(source)
    folder = Path(os.path.expanduser(name))
    if name and folder.is_dir():
        return Found(folder)
    if folder.is_file():
        raise CheckpointError(f"{name} is a file; give the folder that holds it and config.json")
    if not isinstance(source, str) or name.startswith((".", "/", "~")):
        raise CheckpointError(f"the folder {name} does not exist")
    repo_id, at, revision = name.partition("@")
    if at and not revision:
        raise CheckpointError(f"{name!r} lacks a branch, a tag or a commit after the @")
    return Found(_download(repo_id, revision or None, _CONFIGS), repo_id)


def resolve(id_or_folder: Source) -> Path:
    """Returns the folder that holds a checkpoint, downloading it first if it is a Hub id.

    Only the configs, the tokenizer and one copy of the weights are fetched. With no network, an
    earlier download is used. `id@revision` chooses a branch, a tag or a commit.

    >>> resolve(".").is_dir()
    True
    """
    found = find(id_or_folder)
    found.fetch_tokenizer()
    return found.fetch_weights()


def public_name(name: Source | None) -> str | None:
    """The Hub id that `name` is or was downloaded from. A path means nothing on another machine."""
    if name is None:
        return None
    if cached := re.search(r"models--([^/]+)/snapshots/[^/]+$", Path(name).as_posix()):
        return cached[1].replace("--", "/")
    repo = re.fullmatch(r"(\w[\w.-]*(/[\w.-]+)?)(@.+)?", name) if isinstance(name, str) else None
    return repo[1] if repo and not os.path.exists(name) else None


def _download(repo_id: str, revision: str | None, names: list[str]) -> Path:
    patterns = ["config.json", *map(glob.escape, names)]  # the client complains if nothing matches
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repo_id, revision=revision, allow_patterns=patterns, tqdm_class=_PatientBar
            )
        )
    except hub_errors.GatedRepoError as error:
        raise CheckpointError(
            f"{repo_id} is gated: accept its terms on the Hub, then run `hf auth login`"
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{repo_id} has no branch, tag or commit {revision!r}") from error
    except (hub_errors.HFValidationError, hub_errors.RepositoryNotFoundError) as error:
        raise CheckpointError(
            f"{repo_id!r} is neither a folder nor a model on the Hub that you have access to"
        ) from error
    except Exception as error:  # the HTTP client's own errors come through, and it varies
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        answered = isinstance(error.__cause__, hub_errors.HfHubHTTPError)
        unreachable = isinstance(error, hub_errors.LocalEntryNotFoundError) and not answered
        raise (_UnreachableError if unreachable else CheckpointError)(
            f"{repo_id!r} is not a folder, and one of its files ({', '.join(names[:4])}) is not in "
            f"the Hub's local cache and could not be downloaded: {reason}"
        ) from error

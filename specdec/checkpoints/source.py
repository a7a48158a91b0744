"""Finds a checkpoint: a folder as it is, a Hub id through the Hub's cache."""

import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm

from specdec.errors import CheckpointError

type Source = str | os.PathLike[str]

_CONFIGS = ["config.json", "generation_config.json"]
TOKENIZER_FILES = [
    "tokenizer*",
    "chat_template.*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
]
_SAFETENSORS = ["*.safetensors", "model.safetensors.index.json"]
_PICKLES = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
# Repositories often hold the same weights again: as ONNX in a subfolder, or in Mistral's layout.
_COPIES = ["*/*", "consolidated*"]


class _PatientBar(tqdm):
    """Appears only once there is something to wait for, so a cached model loads in silence."""

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options | {"delay": 2})


def resolve(id_or_folder: Source) -> Path:
    """Returns the folder that holds a checkpoint, downloading it first if it is a Hub id.

    Only the configs, the tokenizer and one copy of the weights are fetched. With no network, an
    earlier download is used.
    """
    name = os.fspath(id_or_folder)
    folder = Path(os.path.expanduser(name))
    if name and folder.is_dir():
        return folder
    if folder.is_file():
        raise CheckpointError(f"{name} is a file; give the folder that holds it and config.json")
    if not isinstance(id_or_folder, str) or name.startswith((".", "/", "~")):
        raise CheckpointError(f"the folder {name} does not exist")
    folder = _download(name, _CONFIGS + TOKENIZER_FILES + _SAFETENSORS)
    if not any(folder.glob("*.safetensors")):
        folder = _download(name, _PICKLES)
    return folder


def public_name(name: Source | None) -> str | None:
    """The Hub id that `name` is or was downloaded from. A path means nothing on another machine."""
    if name is None:
        return None
    if cached := re.search(r"models--([^/]+)/snapshots/[^/]+$", Path(name).as_posix()):
        return cached[1].replace("--", "/")
    repo = re.fullmatch(r"(\w[\w.-]*(/[\w.-]+)?)(@.+)?", name) if isinstance(name, str) else None
    return repo[1] if repo and not os.path.exists(name) else None


def _download(repo_id: str, patterns: list[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repo_id, allow_patterns=patterns, ignore_patterns=_COPIES, tqdm_class=_PatientBar
            )
        )
    except hub_errors.GatedRepoError as error:
        raise CheckpointError(
            f"{repo_id} is gated: accept its terms on the Hub, then run `hf auth login`"
        ) from error
    except (hub_errors.HFValidationError, hub_errors.RepositoryNotFoundError) as error:
        raise CheckpointError(
            f"{repo_id!r} is neither a folder nor a model on the Hub that you have access to"
        ) from error
    except Exception as error:  # the HTTP client's own errors come through, and it varies
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{repo_id!r} is not a folder, is not in the Hub's local cache, "
            f"and could not be downloaded: {reason}"
        ) from error

"""Finding checkpoints, against a stand-in for the Hub."""

from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import constants, errors
from huggingface_hub.utils import filter_repo_objects

from specdec.checkpoints import resolve
from tests.checkpoints.helpers import refused

NEEDED = {"config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"}
UNNEEDED = {"README.md", "onnx/model.onnx", "original/model.safetensors", "training_args.bin"}
SHARDS = {"model-00001-of-00002.safetensors", "model.safetensors.index.json"}


@pytest.mark.parametrize(
    ("weights", "copies"),
    [(SHARDS, {"pytorch_model.bin", "consolidated.safetensors"}), ({"pytorch_model.bin"}, set())],
)
def test_only_the_needed_files_are_downloaded(weights, copies, tmp_path, monkeypatch):
    def download(repo_id, tqdm_class, **patterns):
        for name in filter_repo_objects(NEEDED | UNNEEDED | weights | copies, **patterns):
            (tmp_path / name.replace("/", "-")).touch()
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert {path.name for path in resolve("some/model").iterdir()} == NEEDED | weights


def test_the_cache_serves_with_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repo, commit = tmp_path / "models--some--model", "a" * 40
    snapshot = repo / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").touch()
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    assert resolve("some/model") == snapshot
    with refused("other/model", "cache"):
        resolve("other/model")


@pytest.mark.parametrize(
    ("error", "word"),
    [(errors.RepositoryNotFoundError, "neither"), (errors.GatedRepoError, "gated")],
)
def test_the_hubs_refusals_are_explained(error, word, monkeypatch):
    failing = mock.Mock(side_effect=error("401", response=mock.MagicMock()))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", failing)
    with refused("some/model", word):
        resolve("some/model")


def test_a_path_is_never_looked_up_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    assert resolve(tmp_path) == resolve(str(tmp_path)) == tmp_path
    for absent in (tmp_path / "absent", str(tmp_path / "absent"), "./absent"):
        with refused("absent", "does not exist"):
            resolve(absent)
    (tmp_path / "model.safetensors").touch()
    with refused("is a file"):
        resolve(tmp_path / "model.safetensors")


@pytest.mark.parametrize("name", ["", "not a name", "too/many/parts"])
def test_a_name_that_is_neither_is_refused(name, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused("neither a folder nor a model"):
        resolve(name)

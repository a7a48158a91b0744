"""Finding checkpoints, against a Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from specdec.checkpoints import load_drafter, load_target, resolve
from specdec.engine import loading
from specdec.parallel.layout import Layout
from tests.checkpoints.helpers import assert_same_weights, refused, shard, write
from tests.parity import loaded


class Hub(BaseHTTPRequestHandler):
    """Serves each folder `root/NAME/REVISION` as the model `some/NAME`, and notes what it sends."""

    def do_HEAD(self):
        name, *rest = self.path.partition("?")[0].partition("/some/")[2].split("/")
        action, revision, *file = rest or ["revision", "main"]
        commits = {commit_of(folder): folder for folder in self.server.root.glob(f"{name}/*")}
        folder = commits.get(revision, self.server.root / name / revision)
        status, fault, body = 200, "", b""
        if name == "gated":
            status, fault = 403, "GatedRepo"
        elif not folder.exists():
            status, fault = 404, "RevisionNotFound" if commits else "RepoNotFound"
        elif action == "revision":
            body = json.dumps({"id": f"some/{name}", "sha": commit_of(folder)}).encode()
        elif action == "tree":
            sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
            files = [{"type": "file", "path": x, "size": n, "oid": x} for x, n in sizes.items()]
            body = json.dumps(files).encode()
        else:
            body = folder.joinpath(*file).read_bytes()
            self.server.sent.add(file[-1])
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", commit_of(folder))
        self.send_header("X-Error-Code", fault)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.sent = tmp_path / "hub", set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        assert template.startswith(address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


def with_files(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_text(json.dumps({"_file": name}))
    return folder


def sharded(hub, *others):
    """A model whose MTP layer has a shard to itself."""

    def home(name):
        return "mtp.safetensors" if ".layers.3." in name else "main.safetensors"

    return with_files(shard(hub.root / "model/main", "deepseek_v3", home), *others)


def load(target, drafter):
    return loading.load(target, drafter, Layout(), None, None, None)


def test_only_the_files_in_the_index_are_downloaded(hub):
    wanted = {"generation_config.json", "tokenizer.json", "chat_template.jinja"}
    needed = {path.name for path in sharded(hub, *wanted).iterdir()}
    sharded(hub, "README.md", "pytorch_model.bin", "consolidated.safetensors", "old.safetensors")
    assert {path.name for path in resolve("some/model").iterdir()} == needed == hub.sent


def test_pickled_weights_are_downloaded_if_there_are_no_others(hub, caplog):
    with_files(hub.root / "model/main", "config.json", "pytorch_model.bin", "adapter.safetensors")
    resolve("some/model")
    assert hub.sent == {"config.json", "pytorch_model.bin"}
    assert not caplog.records


@pytest.mark.parametrize(
    ("target", "drafter", "word"),
    [
        ({"model_type": "mamba"}, "some/drafter", "mamba"),
        ({"quantization_config": {"quant_method": "awq"}}, "some/drafter", "awq"),
        ({}, "some/mistyped", "mistyped"),
        ({}, "some/domino", "Domino"),
        ({}, "some/drafter@v9", "v9"),
        ({"vocab_size": 68}, "some/drafter", "another target"),
    ],
)
def test_both_configs_are_checked_before_any_weight_is_fetched(target, drafter, word, hub):
    write(hub.root / "model/main", "llama", **target)
    write(hub.root / "drafter/main", "eagle3")
    write(hub.root / "domino/main", "dflash_full", projector_type="domino")
    with refused(word):
        load("some/model", drafter)
    assert hub.sent == {"config.json"}


def test_each_loader_checks_the_config_first_too(hub):
    write(hub.root / "model/main", "llama", hidden_act="gelu")
    write(hub.root / "drafter/main", "eagle3", target_hidden_size=48)
    with refused("gelu"):
        load_target("some/model")
    with refused("another target"):
        load_drafter("some/drafter", loaded.target("llama"))
    assert hub.sent == {"config.json"}


def test_a_revision_is_a_name_or_a_commit_and_serves_offline(hub, monkeypatch):
    for revision, target, drafter in [("main", "qwen2", "eagle1"), ("v2", "llama", "eagle3")]:
        write(hub.root / "model" / revision, target)
        commit = commit_of(write(hub.root / "drafter" / revision, drafter))
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        found = load("some/model@v2", f"some/drafter@{commit}")
        for ours, expected in zip(found[:2], loaded.pair("eagle3"), strict=True):
            assert_same_weights(ours, expected)


def test_offline_a_snapshot_may_lack_only_what_is_not_needed(hub, monkeypatch):
    sharded(hub, "tokenizer.json", "tokenizer.model", "chat_template.jinja", "old.safetensors")
    snapshot = resolve("some/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in ("mtp.safetensors", "tokenizer.model"):
        (snapshot / name).unlink()
    assert resolve("some/model") == snapshot
    assert_same_weights(load_target("some/model"), loaded.target("deepseek_v3"))

    (snapshot / "chat_template.jinja").unlink()
    with refused("chat_template.jinja"):
        resolve("some/model")
    (snapshot / "main.safetensors").unlink()
    with refused("main.safetensors"):
        load_target("some/model")
    with refused("other/model", "cache"):
        resolve("other/model")


@pytest.mark.parametrize(("name", "word"), [("some/absent", "neither"), ("some/gated", "is gated")])
def test_the_hubs_refusals_are_explained(name, word, hub):
    with refused(name, word):
        resolve(name)


def test_a_path_is_never_looked_up_on_the_hub(tmp_path):
    folder = with_files(tmp_path / "run@2", "model.safetensors")
    assert resolve(folder) == resolve(str(folder)) == folder
    for absent in (tmp_path / "absent", str(tmp_path / "absent"), "./absent"):
        with refused("absent", "does not exist"):
            resolve(absent)
    with refused("is a file"):
        resolve(folder / "model.safetensors")


@pytest.mark.parametrize("name", ["", "not a name", "too/many/parts"])
def test_a_name_that_is_neither_is_refused(name):
    with refused("neither a folder nor a model"):
        resolve(name)

"""`specdec serve` as a process: real models, signals, and two hosts."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from specdec import Engine
from specdec.checkpoints import save_target
from specdec.cli import main
from specdec.engine import loading
from specdec.testing import tiny_target
from tests.helpers import byte_tokenizer
from tests.serve.helpers import PATIENCE, TEMPLATE, Client, connect, read, wait_until

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a river."}]


@contextmanager
def command(*flags, **environment):
    line = [sys.executable, "-m", "specdec", "serve", "--port", "0", *map(str, flags)]
    environment = os.environ | environment
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def url_of(process):
    said = ""
    for line in process.stderr:
        if found := re.fullmatch(r"serving .* at (http://127\.0\.0\.1:\d+)/v1\n", line):
            return found[1]
        said += line
    raise AssertionError(said)


@pytest.fixture(autouse=True)
def _shared_programs(monkeypatch, pytestconfig):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(pytestconfig.cache.mkdir("jax")))


def assert_chats_as_the_engine_does(folder, *flags, template=None):
    engine = Engine.from_pretrained(folder, "none", batch_size=1, max_length=128, greedy_only=True)
    engine.tokenizer.inner.chat_template = template or engine.tokenizer.inner.chat_template
    (expected,) = engine.generate([CHAT], max_new_tokens=16)
    counts = len(expected.prompt_token_ids), len(expected.token_ids)
    flags += "--target", folder, "--served-model-name", "m", "--no-warm-up"
    with (
        command(*flags, "--batch-size", 1, "--max-length", 128, SPECDEC_API_KEY="k") as process,
        connect(url := url_of(process), "k") as client,
    ):
        assert Client(url).ask("/v1/models?river")[0] == 401
        asked = {"model": "m", "messages": CHAT, "temperature": 0, "max_completion_tokens": 16}
        whole = client.chat.completions.create(**asked)
        (choice,) = whole.choices
        assert (choice.message.content, choice.finish_reason) == (
            expected.text,
            expected.finish_reason,
        )
        usage = {"include_usage": True}
        stream = client.chat.completions.create(**asked, stream=True, stream_options=usage)
        process.send_signal(signal.SIGTERM)
        *chunks, last = stream
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
        for one in whole, last:
            assert (one.usage.prompt_tokens, one.usage.completion_tokens) == counts
        assert process.wait(PATIENCE) == 0
        assert "river" not in process.stderr.read()


@pytest.mark.slow
def test_gpt2_under_a_template_from_a_file(gpt2, tmp_path):
    (file := tmp_path / "chat.jinja").write_text(TEMPLATE)
    assert_chats_as_the_engine_does(gpt2[0], "--chat-template", file, template=TEMPLATE)


@pytest.mark.slow
def test_smollm2_with_its_bundled_drafter(smollm2):
    assert_chats_as_the_engine_does(smollm2)


@pytest.mark.slow
def test_two_processes_answer_as_one_does_and_stop_together(tmp_path):
    save_target(tiny_target(vocab_size=259, layers=1), folder := tmp_path / "target")
    byte_tokenizer().save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"temperature": 1, "seed": 3, "logit_bias": {70: 2.0}, "n": 2}
    engine = Engine.from_pretrained(folder, batch_size=2)
    expected = [result.text for result in engine.generate("hi", max_new_tokens=24, **settings)]

    flags = "--target", folder, "--batch-size", 2, "--cp", 2, "--no-warm-up"
    flags += "--coordinator", address, "--processes", 2, "--process-id"
    with ExitStack() as stack:
        first, second = (stack.enter_context(command(*flags, n)) for n in range(2))
        client = Client(url_of(first))
        # Mail of several blocks, from a client that leaves.
        stops = [f"{n:世>1000}" for n in range(64)]
        long = {"prompt": "a", "max_tokens": 250, "n": 64, "ignore_eos": True, "stop": stops}
        leaving = client.send("/v1/completions", long | {"stream": True})
        leaving.getresponse().close()
        leaving.close()
        wait_until(lambda: client.metric("specdec:cancelled_total") != [0])
        assert client.complete(prompt=[259])[0] == 400
        running = client.send("/v1/completions", {"prompt": "hi", "max_tokens": 24} | settings)
        assert [choice["text"] for choice in read(running)[1]["choices"]] == expected
        second.send_signal(signal.SIGTERM)
        assert [first.wait(PATIENCE), second.wait(PATIENCE)] == [0, 0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--host 0.0.0.0", "needs an API key"),
        ("--port 65536", "port can be at most"),
        ("--max-queue 0", "max_queue"),
        ("--chat-template nowhere.jinja", "nowhere.jinja"),
        ("--chat-template-kwargs [1]", "chat_template_kwargs"),
        ("--processes 2", "--coordinator"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_is_loaded(monkeypatch, capsys, flags, cause):
    monkeypatch.delattr(loading, "checkpoints")
    monkeypatch.delenv("SPECDEC_API_KEY", raising=False)
    assert main(["serve", *flags.split()]) == 1
    assert cause in capsys.readouterr().err


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "specdec.serve", None)
    assert main(["serve"]) == 1
    assert "--extra serve" in capsys.readouterr().err

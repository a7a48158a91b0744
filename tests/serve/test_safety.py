"""What the server refuses, and how it bears clients and faults. The device is a stand-in."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from specdec import SpecdecError
from specdec.serve import Server, limits
from specdec.text.tokenizer import Tokenizer
from tests.engine.numpy_runner import NumpyRunner, answer
from tests.helpers import assert_no_page_is_held, byte_tokenizer
from tests.serve.helpers import HI, PATIENCE, Client, paused, read, serving, stand_in, wait_until

COMPLETIONS = "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f"}}
GOOD = {"prompt": [1, 2, 3], "max_tokens": 20}


@pytest.fixture(scope="module")
def engine():
    return stand_in()


@pytest.fixture(scope="module")
def client(engine):
    with serving(engine, max_queue=6) as client:
        yield client


def assert_right(reply, prompt=GOOD["prompt"]):
    status, body = reply
    assert (status, body["choices"][0]["text"]) == (
        200,
        byte_tokenizer().decode(answer(prompt, 20)),
    )


def assert_refused(reply, status, cause):
    found, body = reply
    assert (found, list(body["error"])) == (status, ["message", "type", "param", "code"])
    assert cause in body["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": None}, "prompt: Field required"),
        ({"prompt": ""}, "not empty"),
        ({"prompt": []}, "not empty"),
        ({"prompt": [1, "a"]}, "whole numbers"),
        ({"prompt": [[1], [True]]}, "whole numbers"),
        ({"prompt": [1, 259]}, "outside the vocabulary"),
        ({"prompt": [[1], [-1]], "stream": True}, "outside the vocabulary"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": "a" * 256}, "no room"),
        ({"prompt": "a" * 4_000_000}, "no room"),
        ({"prompt": ["a"] * 129}, "at most 128"),
        ({"prompt": ["a"] * 2, "n": 65}, "at most 128"),
        ({"n": 7}, "the queue's 6"),
        ({"n": 10**9}, "128"),
        ({"n": True}, "n:"),
        ({"max_tokens": 0}, "only with echo"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"temperature": float("nan")}, "finite"),
        ({"temperature": -1}, "temperature"),
        ({"seed": 10**30}, "seed"),
        ({"logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"259": 1}}, "259"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"stop": "a" * 1025}, "1024"),
        ({"best_of": 2}, "best_of: not supported"),
        ({"suffix": "end"}, "suffix: not supported"),
        ({"structured_outputs": {"json": {"title": "\ud800"}}}, "not valid Unicode"),
        ({"response_format": {"type": "json_schema"}}, "go together"),
        ({"structured_outputs": {"regex": "("}}, "regex"),
        ({"structured_outputs": {"json": {"const": "a" * 100_000}}}, "100,000"),
    ],
)
def test_a_bad_completion_is_a_400_that_names_the_cause(client, fields, cause):
    assert_refused(client.complete(**GOOD | fields), 400, cause)
    assert_right(client.complete(**GOOD))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": HI * 2049}, "at most 2048"),
        ({"messages": [{"role": "user"}]}, "'content' of message 1"),
        ({"chat_template": "{{ 7 * 7 }}"}, "chat_template: not supported"),
        ({"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}, "cannot set"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"reasoning_effort": "low"}, "does not take reasoning_effort"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"tools": [TOOL], "response_format": {"type": "json_object"}}, "fixed format"),
        ({"tools": [TOOL | {"function": {"name": "f", "strict": True}}]}, "strict"),
        ({"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "g"}}}, "not in tools"),
        ({"tool_choice": "required"}, "not in tools"),
    ],
)
def test_a_bad_chat_is_a_400_that_names_the_cause(client, fields, cause):
    assert_refused(client.chat(**fields), 400, cause)


def test_tools_that_the_template_would_drop_are_refused():
    with serving(stand_in("{{ messages[0].content }}")) as client:
        assert_refused(client.chat(tools=[TOOL]), 400, "does not take tools")
        assert client.chat(tools=[TOOL], tool_choice="none")[0] == 200


def test_nulls_labels_neutral_values_and_a_byte_order_mark_change_nothing(client):
    idle = {"user": "me", "best_of": 1, "suffix": None, "logprobs": None, "unheard_of": None}
    assert_right(client.ask(COMPLETIONS, json.dumps(GOOD | idle).encode("utf-8-sig")))


def test_what_is_wrong_around_the_fields_is_refused_too(client, monkeypatch):
    assert_refused(client.ask(COMPLETIONS, b"{"), 400, "not valid JSON")
    assert_refused(client.ask(COMPLETIONS, b"[]"), 400, "object")
    assert_refused(client.ask(COMPLETIONS, b'"\xff"'), 400, "UTF-8")
    assert_refused(client.ask(COMPLETIONS, b"[" * 33 + b"]" * 33), 400, "32 levels")
    assert_refused(client.ask(COMPLETIONS, b"[" * 100_000), 400, "32 levels")
    assert_refused(client.complete(**GOOD, model="/etc/other"), 404, "tiny")
    assert_refused(client.ask("/v1/models/other"), 404, "tiny")
    assert_refused(client.ask("/v1/embeddings", GOOD), 404, "Not Found")
    assert_refused(client.ask(COMPLETIONS), 405, "Not Allowed")
    # A body that is only announced, and one that does not announce its size.
    announced = {"Content-Length": str(limits.BODY_BYTES + 1)}
    assert_refused(client.ask(COMPLETIONS, b"{", announced), 413, "4 MiB")
    assert_refused(client.ask(COMPLETIONS, iter([b" " * limits.BODY_BYTES, b"{}"])), 413, "4 MiB")
    monkeypatch.setattr(limits, "PROMPT_TOKENS", 8)
    assert_refused(client.complete(**GOOD, n=3), 400, "at most 8")
    assert_refused(client.complete(**GOOD, echo=True, logprobs=2), 400, "at most 8")
    monkeypatch.setattr(limits, "BODY_SECONDS", 0)
    assert_refused(client.ask(COMPLETIONS, b"{", {"Content-Length": "2"}), 408, "seconds")


def test_no_url_is_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/x"
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        assert_refused(client.chat(messages=image), 400, "only text")
        assert_refused(client.chat(structured_outputs={"json": {"$ref": url}}), 400, url)
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_web_page_cannot_use_it(client):
    assert_refused(client.ask(COMPLETIONS, GOOD, {"Origin": "https://a.example"}), 403, "page")
    assert_refused(client.ask(COMPLETIONS, None, {"Origin": "null"}, "OPTIONS"), 403, "page")
    assert_refused(client.ask("/metrics", None, {"Sec-Fetch-Site": "cross-site"}), 403, "page")
    assert_refused(client.ask(COMPLETIONS, GOOD, {"Content-Type": "text/plain"}), 415, "json")
    for host in "a.example:8000", "localhost.a.example", "127.0.0.1.a.example", "":
        assert_refused(client.ask("/v1/models", None, {"Host": host}), 403, "Host")
    for host in "localhost", "LOCALHOST:1", "[::1]:8000", "[::1]":
        assert_right(client.ask(COMPLETIONS, GOOD, {"Host": host}))


def test_only_loopback_can_do_without_a_key():
    for key in None, "", " ":
        with pytest.raises(SpecdecError, match="needs an API key"):
            Server("0.0.0.0", 0, api_key=key)
    with serving(stand_in(), api_key="sesame") as client:
        assert client.url.startswith("http://127.0.0.1:")
        for wrong in {}, *({"Authorization": x} for x in ("Bearer sesam", "sesame", "Bearer é")):
            for path in "/v1/models", "/metrics":
                assert_refused(client.ask(path, None, wrong), 401, "API key")
        assert client.ask("/health")[0] == 200
        right = {"Authorization": "Bearer sesame", "Host": "a.example"}
        assert_right(client.ask(COMPLETIONS, GOOD, right))
        assert client.ask(COMPLETIONS, GOOD, right | {"Origin": "https://a.example"})[0] == 403
        with pytest.raises(SpecdecError, match="cannot listen"):
            Server(port=int(client.url.rpartition(":")[2]))


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_leaves(engine, client, stream):
    (before,) = client.metric("specdec:cancelled_total")
    with paused(engine):
        leaving = client.send(COMPLETIONS, GOOD | {"n": 5, "stream": stream})
        staying = client.send(COMPLETIONS, GOOD)
        wait_until(lambda: client.metric("specdec:unfinished") == [6])
        assert_refused(client.complete(**GOOD), 429, "queue")
        leaving.close()
        wait_until(lambda: client.metric("specdec:unfinished") == [1])
    assert_right(read(staying))
    assert_right(client.complete(**GOOD, n=5))
    assert client.metric("specdec:cancelled_total") == [before + 5]
    assert_no_page_is_held(engine)


def test_a_request_that_breaks_a_call_fails_alone_and_is_not_logged(
    engine, client, monkeypatch, caplog
):
    secret, prefill = byte_tokenizer().encode("secret"), NumpyRunner.prefill

    def fragile(runner, pieces, *rest):
        for piece in pieces:
            if piece.seat.request.tokens == secret:
                raise ValueError("secret".upper())
        return prefill(runner, pieces, *rest)

    monkeypatch.setattr(NumpyRunner, "prefill", fragile)
    prompts, sent = [[1], [2], "secret", [3]], []
    with paused(engine):
        for prompt in prompts:
            sent.append(client.send(COMPLETIONS, GOOD | {"prompt": prompt}))
            wait_until(lambda: client.metric("specdec:unfinished") == [len(sent)])
    replies = list(map(read, sent))
    assert_refused(replies.pop(2), 500, "ValueError")
    for reply, prompt in zip(replies, [[1], [2], [3]], strict=True):
        assert_right(reply, prompt)
    status, (event,) = client.complete(prompt="secret", stream=True)
    assert (status, event["error"]["type"]) == (200, "server_error")
    assert "ValueError" in caplog.text
    assert "SECRET" not in caplog.text
    assert_no_page_is_held(engine)


def test_a_tokenizer_that_raises_fails_only_its_request(engine, client, monkeypatch):
    decode = Tokenizer.decode
    monkeypatch.setattr(
        Tokenizer, "decode", lambda *given: 1 / (77 not in given[1]) and decode(*given)
    )
    assert_refused(client.complete(prompt=[77], n=2), 500, "ZeroDivisionError")
    assert_right(client.complete(**GOOD))
    assert_no_page_is_held(engine)


def test_stopping_lets_running_requests_finish():
    engine = stand_in()
    with serving(engine) as client:
        with paused(engine):
            running = client.send(COMPLETIONS, GOOD)
            wait_until(lambda: client.metric("specdec:unfinished") == [1])
            client.server.stop()
            wait_until(lambda: client.server._socket.fileno() < 0)
        assert_right(read(running))


def test_signals_stop_it_and_a_second_one_does_not_wait():
    engine, server, ready = stand_in(), Server(port=0), threading.Event()
    client, before = Client(server.url), signal.getsignal(signal.SIGTERM)

    def impatient():
        ready.wait(PATIENCE)
        running = client.send(COMPLETIONS, GOOD)
        wait_until(lambda: client.metric("specdec:unfinished") == [1])
        signal.raise_signal(signal.SIGTERM)
        wait_until(lambda: server._socket.fileno() < 0)
        signal.raise_signal(signal.SIGTERM)
        return read(running)

    with paused(engine), ThreadPoolExecutor() as threads:
        reply = threads.submit(impatient)
        with pytest.raises(KeyboardInterrupt):
            server.run(engine, warm_up=False, ready=ready.set)
    assert_refused(reply.result(), 503, "stopped")
    assert signal.getsignal(signal.SIGTERM) == before

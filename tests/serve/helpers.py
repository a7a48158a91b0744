"""A server on loopback for the length of a test, and the plainest of clients."""

import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from specdec import Engine
from specdec.engine.events import Events
from specdec.serve import Server
from specdec.testing import tiny_drafter, tiny_target
from tests.engine.numpy_runner import NumpyRunner
from tests.helpers import byte_tokenizer

TEMPLATE = (
    "{{ tools | tojson if tools }}{{ mood }}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
HI = [{"role": "user", "content": "hi"}]
PATIENCE = 300
"""Seconds, after which a test that hangs fails."""


def stand_in(template=TEMPLATE, **options):
    """An engine with no device, whose answers are those of `numpy_runner.answer`."""
    target = tiny_target(vocab_size=259, layers=1)
    options = {"batch_size": 4, "page_size": 8, "draft_tokens": 3} | options
    engine = Engine(target, tiny_drafter("ngram", target), byte_tokenizer(template), **options)
    engine._loop.runner = NumpyRunner(engine._runner)
    engine._loop.runner.recover = lambda: None
    return engine


@contextmanager
def paused(engine):
    """The engine takes requests, but makes no progress."""
    engine.step = lambda: time.sleep(0.001) or Events([], 1)
    try:
        yield
    finally:
        del engine.step


def wait_until(condition):
    for _ in range(100 * PATIENCE):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError


@dataclass
class Client:
    url: str
    server: Server | None = None
    headers: dict = field(default_factory=dict)

    def send(self, path, body=None, headers=None, method=None):
        """Returns the connection, without waiting for an answer."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE)
        headers = {"Content-Type": "application/json"} | self.headers | (headers or {})
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def ask(self, *request, **keywords):
        return read(self.send(*request, **keywords))

    def complete(self, **body):
        return self.ask("/v1/completions", body)

    def chat(self, **body):
        return self.ask("/v1/chat/completions", {"messages": HI, "max_tokens": 8} | body)

    def metric(self, name):
        """Its values, one for each set of labels."""
        lines = self.ask("/metrics")[1].splitlines()
        return [float(line.split()[-1]) for line in lines if line.startswith(name + "{")]


def connect(url, key="none"):
    """OpenAI's own client."""
    import openai  # it is slow to import

    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, http_client=direct, max_retries=0)


def read(connection):
    """The status, and the JSON, the list of a stream's events, or the text."""
    response = connection.getresponse()
    text, kind = response.read().decode(), response.headers.get_content_type()
    connection.close()
    if kind == "text/event-stream":
        *events, done, rest = text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return response.status, [json.loads(event.removeprefix("data: ")) for event in events]
    return response.status, json.loads(text) if kind == "application/json" else text


@contextmanager
def serving(engine, name="tiny", chat_template_kwargs=None, warm_up=False, **options):
    server, ready = Server(port=0, **options), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        how = {"chat_template_kwargs": chat_template_kwargs, "warm_up": warm_up, "ready": ready.set}
        running = thread.submit(server.run, engine, name, **how)
        wait_until(lambda: ready.is_set() or running.done())
        try:
            yield Client(server.url, server)
        finally:
            server.stop()
            running.result(PATIENCE)

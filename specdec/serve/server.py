"""The server's life: its address, its two threads, and how it stops."""

import gc
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import jax
import uvicorn

from specdec.engine import Engine
from specdec.errors import SpecdecError, whole_number
from specdec.policy.params import SamplingParams
from specdec.serve import peers
from specdec.serve.counters import Counters
from specdec.serve.desk import Desk
from specdec.serve.guard import Guard, is_loopback
from specdec.serve.model import Model
from specdec.serve.routes import application
from specdec.serve.worker import Worker
from specdec.text.chat import ChatOptions

_IDLE_SECONDS = 0.1
"""How often an idle engine looks for a reason to stop, and tells other processes that it lives."""
_LAST_WORDS_SECONDS = 1


class Server:
    """Takes its address at once, so that a bad one is refused before a model is loaded.

    Under `jax.distributed` every process makes one and runs it. Only process 0 listens.

    Args:
        port: 0 takes any that is free, which `url` then has.
        api_key: What clients must send as their bearer token. Only loopback can do without.
        max_queue: The most choices that may be running or waiting.

    >>> Server(host="0.0.0.0")
    Traceback (most recent call last):
    specdec.errors.SpecdecError: other machines can reach 0.0.0.0, so it needs an API key
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        api_key: str | None = None,
        max_queue: int = 1024,
    ):
        self._api_key, self._stopping = (api_key or "").strip() or None, False
        self._desk = Desk(whole_number("max_queue", max_queue))
        port, self._socket, self.url = whole_number("port", port, 0, 65535), None, None
        if not jax.distributed.is_initialized() or jax.process_index() == 0:
            self._socket = _bound(host, port, self._api_key is not None)
            address, port, *_ = self._socket.getsockname()
            self.url = (
                f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
            )

    def run(
        self,
        engine: Engine,
        name: str = "specdec",
        *,
        root: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        warm_up: bool = True,
        ready: Callable[[], object] = lambda: None,
    ) -> None:
        """Serves until `stop`, with this thread as the engine's. A server runs once.

        In the main thread, SIGTERM and SIGINT call `stop`, and a second one ends it at once.

        Args:
            name: What requests call the model.
            root: Where a benchmark can find its tokenizer. By default `name`.
            chat_template_kwargs: The template's variables, unless a request gives its own.
            warm_up: Compiles every program first, so that no request stalls the others for one.
            ready: Is called once clients can connect.
        """
        defaults = ChatOptions(chat_template_kwargs=chat_template_kwargs)
        model, counters = (
            Model(engine, name, root or name, defaults),
            Counters(name, engine.draft_tokens),
        )
        if warm_up:
            _warm_up(engine)
        config = uvicorn.Config(
            Guard(application(model, self._desk, counters), self._api_key),
            interface="asgi3",
            lifespan="off",
            http="h11",  # which limits the size of headers
            ws="none",
            log_config=None,
            access_log=False,  # a URL may hold anything
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep theirs, or one would use it too late
        )
        http, worker = uvicorn.Server(config), Worker(engine, counters)
        listener = threading.Thread(target=http.run, args=[[self._socket]], daemon=True)
        with self._signals(), _frozen():
            if self._socket:
                self._socket.listen(config.backlog)
                ready()
                listener.start()
            try:
                while self._step(worker, http, listener):
                    pass
            finally:
                http.should_exit = http.force_exit = True
                if listener.is_alive():  # after a second signal, or a fault
                    self._desk.fail_all()
                    listener.join(_LAST_WORDS_SECONDS)

    def stop(self) -> None:
        """From any thread: takes no new request, and ends `run` once the rest are answered."""
        self._stopping = True

    def _step(self, worker: Worker, http: uvicorn.Server, listener: threading.Thread) -> bool:
        last = not listener.is_alive()  # Only process 0 has one, and only its mail counts.
        mail = self._desk.collect(0 if worker.busy or last else _IDLE_SECONDS)
        mail, stopping = replace(mail, last=last), self._stopping
        if jax.process_count() > 1:
            mail, stopping = peers.exchange(mail, stopping)
        http.should_exit = stopping
        self._desk.deliver(worker.step(mail))
        return not mail.last

    @contextmanager
    def _signals(self) -> Iterator[None]:
        def handle(*_: object) -> None:
            if self._stopping:
                raise KeyboardInterrupt
            self.stop()

        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if main else ()
        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)


def _bound(host: str, port: int, has_key: bool) -> socket.socket:
    """It does not listen yet, so a client is refused rather than kept waiting."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found)  # IPv4, if the name has both
        if not (has_key or is_loopback(str(address[0]))):
            raise SpecdecError(f"other machines can reach {host}, so it needs an API key")
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise SpecdecError(f"cannot listen on {host}, port {port}: {error}") from None
    return bound


def _warm_up(engine: Engine) -> None:
    engine.warm_up(logprobs=True, grammars=True)
    with suppress(SpecdecError):  # A model that takes no grammar can still serve the rest.
        engine.check_grammar(SamplingParams(regex="a"))  # the first one indexes the vocabulary


@contextmanager
def _frozen() -> Iterator[None]:
    """Imports and traces leave millions of objects, and collecting among them stalls all."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()

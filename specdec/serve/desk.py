"""Where the event loop and the engine's thread meet: orders go one way, and news the other."""

import asyncio
import itertools
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from specdec.serve.errors import Failure
from specdec.serve.orders import Order
from specdec.serve.worker import Mail, News, Update

type _Inbox = asyncio.Queue[Update | Exception | None]


class Desk:
    """`room_for` and `placed` are for the event loop, and the rest for the engine's thread."""

    def __init__(self, max_queue: int):
        self._max_queue, self._held = max_queue, 0
        self._mail, self._changed = Mail(), threading.Condition()
        self._numbers = itertools.count()
        self._inboxes: dict[int, _Inbox] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    @contextmanager
    def room_for(self, choices: int) -> Iterator[None]:
        if choices > self._max_queue:
            raise Failure(400, f"prompts × n can be at most the queue's {self._max_queue}", "n")
        if self._held + choices > self._max_queue:
            raise Failure(429, f"the queue is at its limit of {self._max_queue}; try again")
        self._held += choices
        try:
            yield
        finally:
            self._held -= choices

    @asynccontextmanager
    async def placed(self, order: Order, receive: Receive) -> AsyncIterator[AsyncIterator[Update]]:
        """The updates of an order that the engine has taken. Leaving cancels what is left of it."""
        with self.room_for(order.choices):
            self._loop, number = asyncio.get_running_loop(), next(self._numbers)
            inbox = self._inboxes[number] = asyncio.Queue()
            # Once the body is read, the only message left is that the client has gone.
            gone = asyncio.ensure_future(receive())
            gone.add_done_callback(lambda _: inbox.put_nowait(ClientDisconnect()))
            with self._changed:
                self._mail.orders[number] = order
                self._changed.notify()
            try:
                await _next(inbox)
                yield _updates(inbox, order.choices)
            finally:
                gone.cancel()
                del self._inboxes[number]
                with self._changed:
                    self._mail.cancelled.append(number)

    def collect(self, seconds: float) -> Mail:
        """Waits that long for an order."""
        with self._changed:
            self._changed.wait_for(lambda: self._mail.orders, seconds)
            mail, self._mail = self._mail, Mail()
        return mail

    def deliver(self, news: News) -> None:
        if news and self._loop:
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                self._loop.call_soon_threadsafe(self._sort, news)

    def fail_all(self) -> None:
        self.deliver([(n, Failure(503, "the server has stopped")) for n in list(self._inboxes)])

    def _sort(self, news: News) -> None:
        for number, item in news:
            if inbox := self._inboxes.get(number):
                inbox.put_nowait(item)


async def _next(inbox: _Inbox) -> Update | None:
    if isinstance(item := await inbox.get(), Exception):
        raise item
    return item


async def _updates(inbox: _Inbox, choices: int) -> AsyncIterator[Update]:
    while choices:
        if update := await _next(inbox):
            choices -= update.result is not None
            yield update

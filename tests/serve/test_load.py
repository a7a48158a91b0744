"""The load benchmark's checks, with a stand-in for the device."""

import gc

import pytest

from benchmarks.server import measure
from specdec.engine.request import Request
from specdec.serve.orders import Order
from specdec.serve.worker import Update
from tests.serve.helpers import stand_in


@pytest.mark.slow
def test_400_requests_from_64_clients_leave_nothing_behind():
    def alive():
        gc.collect()
        return sum(type(x) in (Request, Order, Update) for x in gc.get_objects())

    engine, before = stand_in(batch_size=16, page_size=64), alive()
    figures = measure(engine, 400)
    assert (figures["wrong answers"], figures["pages still held"], alive()) == (0, 0, before)

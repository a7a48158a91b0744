"""The HTTP clients of `benchmarks.server`. They run in a process of their own, without JAX.

It reads the address, the number of clients and the calls, and prints its time and the replies.
"""

import http.client
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

_own = threading.local()


def call(address: str, body: str, leaves: bool) -> tuple[int, str | None]:
    """The status and the text. A client keeps its connection, unless it leaves early."""
    if not hasattr(_own, "connection"):
        _own.connection = http.client.HTTPConnection(address, timeout=600)
    _own.connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    response = _own.connection.getresponse()
    if leaves:
        response.readline()
        _own.connection.close()
        return response.status, None
    data = response.read().decode()
    if response.status != 200:
        return response.status, json.loads(data)["error"]["message"]
    parts = [part.removeprefix("data: ") for part in data.split("\n\n")[:-2]] or [data]
    return response.status, "".join(json.loads(part)["choices"][0]["text"] for part in parts)


def main() -> None:
    address, clients, calls = json.load(sys.stdin)
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        replies = list(threads.map(lambda one: call(address, *one), calls))
    json.dump([time.perf_counter() - start, replies], sys.stdout)


if __name__ == "__main__":
    main()

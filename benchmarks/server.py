"""The server under load, against the engine's own rate on the same requests.

    python -m benchmarks.server [TARGET [DRAFTER]] [--requests N] [--batch-size N]

64 clients send the requests, half of them streamed and half sampled. A tenth leave at their first
text, and a tenth are malformed. It fails unless every other answer equals its solo run and every
page is free. With no TARGET, the model has random weights. Memory is read from Linux's /proc.
"""

import argparse
import json
import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import tokenizers
import transformers

from specdec import Engine, NGram, Result
from specdec.bench.prompts import SHORT
from specdec.families import registry
from specdec.families.keys.json_config import JsonConfig
from specdec.serve import Server
from specdec.testing.tiny import randomized

CLIENTS, DISTINCT = 64, 100
MALFORMED = [
    '{"prompt": "a"',
    '{"prompt": [1, -1]}',
    '{"prompt": "a", "temperature": -1}',
    '{"prompt": "a", "best_of": 3}',
    '{"prompt": "a", "n": 100000}',
    '{"prompt": "a", "structured_outputs": {"regex": "("}}',
    json.dumps({"prompt": [1] * 10_000}),
    "[" * 10_000,
]
_TICK = 0.01


class Ask(NamedTuple):
    prompt: str
    max_tokens: int
    temperature: float
    seed: int

    @property
    def settings(self) -> dict[str, Any]:
        own = {"max_new_tokens": self.max_tokens, "temperature": self.temperature}
        return own | {"seed": self.seed, "ignore_eos": True, "chat": False}


class Call(NamedTuple):
    """A malformed one has no `ask`."""

    ask: Ask | None
    body: str
    leaves: bool = False


def workload(count: int) -> list[Call]:
    rng, calls = random.Random(0), []
    asks = [
        Ask(f"Question {n}. {rng.choice(SHORT)[1]}", rng.randint(16, 48), n % 2 * 0.8, n)
        for n in range(DISTINCT)
    ]
    for index in range(count):
        ask, leaves = rng.choice(asks), index % 10 == 3
        body = ask._asdict() | {"ignore_eos": True, "stream": leaves or rng.random() < 0.5}
        bad = Call(None, rng.choice(MALFORMED))
        calls.append(bad if index % 10 == 7 else Call(ask, json.dumps(body), leaves))
    return calls


def own_seconds(engine: Engine, calls: list[Call]) -> float:
    """With no server: as many at once, and the same ones cancelled at their first token."""
    waiting, running = [call for call in reversed(calls) if call.ask], {}
    start = time.perf_counter()
    while waiting or running:
        while waiting and len(running) < CLIENTS:
            ask, _, leaves = waiting.pop()
            running[engine.submit(ask.prompt, **ask.settings)] = leaves
        for event in engine.step():
            if event.kind == "emitted" and running[event.job]:
                event.job.cancel()
            elif event.kind == "finished":
                event.job.result()
                del running[event.job]
    return time.perf_counter() - start


def through_http(engine: Engine, calls: list[Call]) -> tuple[float, list[Any]]:
    server, ready = Server(port=0), threading.Event()
    work = [server.url.removeprefix("http://"), CLIENTS, [call[1:] for call in calls]]

    def clients() -> Any:
        try:
            ready.wait()
            command = [sys.executable, Path(__file__).with_name("clients.py")]
            return json.loads(subprocess.check_output(command, input=json.dumps(work), text=True))
        finally:
            server.stop()

    with ThreadPoolExecutor(1) as thread:
        replies = thread.submit(clients)
        try:
            server.run(engine, warm_up=False, ready=ready.set)
        finally:
            ready.set()
    return replies.result()


@contextmanager
def watched() -> Iterator[tuple[list[float], list[float]]]:
    """How late a thread is woken each time, and the resident MiB then.

    Whatever keeps it from the interpreter, such as a garbage collection, stops the whole host.
    """
    delays, sizes, done = [], [], threading.Event()

    def watch() -> None:
        before = time.perf_counter()
        while not done.wait(_TICK):
            if len(delays) % 10 == 0:
                status = Path("/proc/self/status").read_text()
                sizes.append(int(status.partition("VmRSS:")[2].split()[0]) / 1024)
            now = time.perf_counter()
            delays.append(now - before - _TICK)
            before = now

    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            yield delays, sizes
        finally:
            done.set()
    watching.result()


def is_right(call: Call, status: int, text: str | None, solo: dict[Ask, Result]) -> bool:
    if call.ask is None:
        return status == 400
    return status == 200 and (call.leaves or text == solo[call.ask].text)


def measure(engine: Engine, count: int) -> dict[str, float]:
    calls = workload(count)
    asks = dict.fromkeys(call.ask for call in calls if call.ask)
    solo = {ask: engine.generate(ask.prompt, **ask.settings)[0] for ask in asks}
    tokens = sum(len(solo[call.ask].token_ids) for call in calls if call.ask and not call.leaves)
    start = time.process_time()
    with watched():  # so that both runs bear its cost
        own = own_seconds(engine, calls)
    own_cpu = time.process_time() - start
    with watched() as (delays, sizes):
        seconds, replies = through_http(engine, calls)
    served_cpu = time.process_time() - start - own_cpu
    pools = [pool for shard in engine._loop.scheduler.pools for pool in shard]
    right = sum(is_right(call, *reply, solo) for call, reply in zip(calls, replies, strict=True))
    return {
        "requests": count,
        "wrong answers": count - right,
        "pages still held": sum(holders > 0 for pool in pools for holders in pool.holders),
        "engine's tokens/s": tokens / own,
        "HTTP tokens/s": tokens / seconds,
        "HTTP / engine": own / seconds,
        "server's own CPU µs a token": (served_cpu - own_cpu) / tokens * 1e6,
        "longest pause, ms": max(delays) * 1e3,
        **{f"resident MiB at {n}/4": sizes[(len(sizes) - 1) * n // 4] for n in range(1, 5)},
    }


def random_model(**options: Any) -> Engine:
    """A Llama of 6 million parameters. Its tokens are words, most of them made up."""
    words = dict.fromkeys(word for _, text in SHORT for word in text.split())
    words = [*words, *(f"{n}." for n in range(4096 - len(words)))]
    ids = {word: index for index, word in enumerate(words)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="0."))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    keys = {"model_type": "llama", "vocab_size": len(words), "max_position_embeddings": 256}
    keys |= {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 1024}
    keys |= {"num_attention_heads": 4, "rms_norm_eps": 1e-6}
    config = registry.read_target(JsonConfig(keys), tied=False, eos_ids=())
    build = registry.FAMILIES[config.family].build
    target = randomized(lambda rngs: build(config, rngs=rngs, dtype=jnp.float32), 0)
    return Engine(
        target, NGram(), transformers.TokenizersBackend(tokenizer_object=inner), **options
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help="the target, and then the drafter")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=8)
    args = parser.parse_args()
    options = {"batch_size": args.batch_size, "max_length": 256}
    if args.models:  # in 16 bits, batch mates could tip a near tie
        engine = Engine.from_pretrained(*args.models, dtype="float32", **options)
    else:
        engine = random_model(**options)
    engine.warm_up()
    print(*engine.notes[:2] or ["random weights"], jax.devices()[0].device_kind, sep="; ")
    figures = measure(engine, args.requests)
    for name, value in figures.items():
        print(f"{name}: {round(value, 3):g}")
    sys.exit(bool(figures["wrong answers"] or figures["pages still held"]))


if __name__ == "__main__":
    main()

"""Acceptance length and the cost of a round, with and without a JSON schema.

    python -m benchmarks.grammars [TARGET [DRAFTER]]

Requests run one at a time, greedily. A round's time leaves out the prefill's, and a mask's is the
CPU time that the host spends in the parser.
"""

import sys
import time
from typing import Any
from unittest import mock

import specdec
from specdec.engine.metrics import acceptance_length
from specdec.policy.constrained import Parser

TEXT = {"type": "string", "maxLength": 80}
FIELDS = {"name": TEXT, "age": {"type": "integer"}, "job": TEXT, "city": TEXT, "summary": TEXT}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
JOBS = "nurse", "baker", "pilot", "teacher", "farmer", "lawyer", "painter", "chemist"
CITIES = "Lisbon", "Osaka", "Denver", "Nairobi", "Oslo", "Lima", "Perth", "Cairo"
PROMPTS = [
    f"Invent a {25 + 5 * index}-year-old {job} who lives in {city}. "
    f"Answer in JSON, with the keys {', '.join(FIELDS)}."
    for index, (job, city) in enumerate(zip(JOBS, CITIES, strict=True))
]


def timed(engine: specdec.Engine, **settings: Any) -> tuple[list[specdec.Result], float]:
    start = time.perf_counter()
    results = [engine.generate(prompt, **settings)[0] for prompt in PROMPTS]
    return results, time.perf_counter() - start


def row(engine: specdec.Engine, schema: dict[str, Any] | None) -> str:
    parsing, fill = [], Parser.fill

    def timed_fill(*args: Any) -> None:
        start = time.thread_time()
        fill(*args)
        parsing.append(time.thread_time() - start)

    engine.generate(PROMPTS[0], json_schema=schema, max_new_tokens=2)  # which compiles
    _, prefill = timed(engine, json_schema=schema, max_new_tokens=1)
    with mock.patch.object(Parser, "fill", timed_fill):
        results, seconds = timed(engine, json_schema=schema, max_new_tokens=96)
    rounds = [one for result in results for one in result.trace]
    each, masks = (1000 * total / len(rounds) for total in (seconds - prefill, sum(parsing)))
    return f"{len(rounds)} | {acceptance_length(rounds):.2f} | {each:.1f} | {masks:.2f}"


def main() -> None:
    models: Any = sys.argv[1:]
    engine = specdec.Engine.from_pretrained(
        *models, batch_size=1, max_length=256, greedy_only=True, prefix_cache=False
    )
    print("| Output | Rounds | Acceptance length | A round, ms | Its masks, ms |")
    for name, schema in ("Free", None), ("Under the schema", SCHEMA):
        print(f"| {name} | {row(engine, schema)} |", flush=True)


if __name__ == "__main__":
    main()

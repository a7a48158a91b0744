"""What more than one command prints."""

import re
import sys
from typing import Any

from tqdm import tqdm

from specdec.engine import Engine, Result

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """With its control characters spelled out, but for tabs and newlines: a terminal obeys them."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def one_line(text: object) -> str:
    return harmless(str(text)).replace("\n", "\\n")


def remark(text: str) -> None:
    """To standard error, which leaves standard output to the results."""
    tqdm.write(harmless(text), file=sys.stderr)  # above any progress bar
    sys.stderr.flush()


def introduce(engine: Engine, verbose: bool) -> None:
    headings = (note for note in engine.notes if not note.startswith(" "))
    remark(engine.report() if verbose else "\n".join(headings))


def trace_as_json(result: Result) -> list[dict[str, Any]]:
    keys = ("emitted", "drafted", "accepted")
    return [{key: getattr(one, key) for key in keys} for one in result.trace]


def print_trace(result: Result) -> None:
    for one in result.trace:
        print(f"after {one.emitted}: drafted {one.drafted}, accepted {one.accepted}")

"""Generate text, with speculation."""

import argparse
import json
import sys
import time
from typing import Any

from specdec.cli import flags
from specdec.engine import Result
from specdec.errors import SpecdecError
from specdec.metrics import acceptance_length


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_shared(parser, max_new_tokens=256)
    parser.add_argument("--trace", action="store_true", help="also give each round's drafts")
    parser.add_argument("--verbose", action="store_true", help="say what was loaded and chosen")


def run(args: argparse.Namespace) -> int:
    prompts, params = flags.prompts_of(args), flags.params_of(args)
    if prompts is None:
        raise SpecdecError("give a PROMPT, or a file of them with --prompts")
    engine = flags.engine_of(args)
    contents = engine.encode([prompt.content for prompt in prompts], params)
    _remark(engine.report() if args.verbose else "\n".join(engine.notes[:2]))

    engine.warm_up(len(prompts))
    start, streams = time.perf_counter(), args.prompt and engine.tokenizer and not args.json
    if streams:
        job = engine.submit(contents[0], params)
        for piece in job:
            print(piece, end="", flush=True)
        print(flush=True)
        results = [job.result()]
    else:
        results = engine.generate(contents, params)
    seconds = time.perf_counter() - start

    for result in results:
        if args.json:
            print(json.dumps(_as_json(result, args.trace)))
            continue
        if not streams:
            print(result.text if engine.tokenizer else result.token_ids, end="\n\n")
        for one in result.trace if args.trace else ():
            print(f"after {one.emitted}: drafted {one.drafted}, accepted {one.accepted}")

    tokens = sum(len(result.token_ids) for result in results)
    accepted = acceptance_length(one for result in results for one in result.trace)
    summary = f"{tokens} tokens, acceptance length {accepted:.2f}, {tokens / seconds:.1f} tokens/s"
    print(summary, file=sys.stderr if args.json else sys.stdout)
    for number, result in enumerate(results, 1):
        if result.error:
            raise SpecdecError(f"prompt {number}: {result.error}")
    return 0


def _as_json(result: Result, trace: bool) -> dict[str, Any]:
    names = ("token_ids", "text", "finish_reason", "acceptance_length", "cached_tokens")
    row = {name: getattr(result, name) for name in names}
    if trace:
        keys = ("emitted", "drafted", "accepted")
        row["trace"] = [{key: getattr(one, key) for key in keys} for one in result.trace]
    return row


def _remark(text: str) -> None:
    print(text, file=sys.stderr, flush=True)

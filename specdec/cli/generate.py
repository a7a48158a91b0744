"""Generate text, with speculation."""

import argparse
import json
import sys
import time
from typing import Any

from specdec.cli import flags, output
from specdec.engine import Result
from specdec.engine.metrics import acceptance_length
from specdec.engine.result import sound
from specdec.errors import SpecdecError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_shared(parser, max_new_tokens=256)


def run(args: argparse.Namespace) -> int:
    prompts, params = flags.prompts_of(args), flags.params_of(args)
    if prompts is None:
        raise SpecdecError("give a PROMPT, or a file of them with --prompts")
    if len(prompts) == 1:  # the cache is sized for a full batch, and takes time to fill with zeros
        args.batch_size = min(args.batch_size, 1)
    engine = flags.engine_of(args)
    contents = flags.encoded(args, engine, prompts)
    output.introduce(engine, args.verbose)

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
        if args.trace:
            output.print_trace(result)

    tokens = sum(len(result.token_ids) for result in results)
    accepted = acceptance_length(one for result in results for one in result.trace)
    summary = f"{tokens} tokens, acceptance length {accepted:.2f}, {tokens / seconds:.1f} tokens/s"
    print(summary, file=sys.stderr if args.json else sys.stdout)
    sound(results)
    return 0


def _as_json(result: Result, trace: bool) -> dict[str, Any]:
    names = ("token_ids", "text", "finish_reason", "acceptance_length", "cached_tokens")
    row = {name: getattr(result, name) for name in names}
    return row | {"trace": output.trace_as_json(result)} if trace else row

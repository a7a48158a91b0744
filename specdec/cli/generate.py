"""Generate text, with speculation."""

import argparse
import json
import sys
import time
from typing import Any

from specdec.cli import flags, output
from specdec.engine import Job, Result
from specdec.engine.metrics import acceptance_length
from specdec.engine.progress import with_bar
from specdec.engine.result import sound
from specdec.errors import SpecdecError
from specdec.policy.params import independent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_shared(parser, max_new_tokens=256)


def run(args: argparse.Namespace) -> int:
    prompts, params = flags.prompts_of(args), flags.params_of(args)
    if prompts is None:
        raise SpecdecError("give a PROMPT, or a file of them with --prompts")
    chat = flags.chat_of(args)
    engine = flags.engine_of(args, requests=len(prompts))
    ids = flags.encoded(args, engine, prompts, chat)
    output.introduce(engine, args.verbose)

    engine.warm_up(len(prompts))
    start, results = time.perf_counter(), []
    jobs = list(map(engine.submit, ids, independent(ids, params)))
    # On a terminal the rows themselves show the progress.
    bar = len(jobs) > 1 and not sys.stdout.isatty()
    for job in with_bar(jobs, "Generating", len(jobs)) if bar else jobs:
        _print(job, args, has_text=engine.tokenizer is not None)
        sys.stdout.flush()
        results.append(job.result())
    seconds = time.perf_counter() - start

    tokens = sum(len(result.token_ids) for result in results)
    accepted = acceptance_length(one for result in results for one in result.trace)
    summary = f"{tokens} tokens, acceptance length {accepted:.2f}, {tokens / seconds:.1f} tokens/s"
    print(summary, file=sys.stderr if args.json else sys.stdout)
    sound(results)
    return 0


def _print(job: Job, args: argparse.Namespace, has_text: bool) -> None:
    """Waits for one request. A lone PROMPT's text is printed as it comes."""
    if args.json:
        print(json.dumps(_as_json(job.result(), args.trace)))
        return
    if args.prompt:
        for piece in job:
            print(output.harmless(piece), end="", flush=True)
        print()
    else:
        result = job.result()
        print(output.harmless(result.text) if has_text else result.token_ids, end="\n\n")
    if args.trace:
        output.print_trace(job.result())


def _as_json(result: Result, trace: bool) -> dict[str, Any]:
    names = ("token_ids", "text", "finish_reason", "acceptance_length", "cached_tokens")
    row = {name: getattr(result, name) for name in names}
    return row | {"trace": output.trace_as_json(result)} if trace else row

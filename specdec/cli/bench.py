"""Measure speculation against plain decoding on the same prompts."""

import argparse
import dataclasses
import json

from rich.console import Console
from rich.table import Table

from specdec import bench
from specdec.cli import flags, output
from specdec.engine import Result
from specdec.errors import SpecdecError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_shared(parser, max_new_tokens=128)
    parser.add_argument(
        "--probe",
        action="store_true",
        help="instead, send long prompts twice and compare acceptance cold and warm (3 drafts)",
    )
    parser.set_defaults(batch_size=1)


def run(args: argparse.Namespace) -> int:
    prompts, params = flags.prompts_of(args), flags.params_of(args)
    chat = flags.chat_of(args)
    if args.probe and args.trace:
        raise SpecdecError("--probe gives no trace")
    if args.probe and args.draft_tokens is None:
        args.draft_tokens = 3
    engine = flags.engine_of(args)
    ids = flags.encoded(args, engine, prompts, chat) if prompts else None
    if args.verbose:
        output.introduce(engine, verbose=True)

    if args.probe:
        arms = bench.probe(engine, ids, params, **vars(chat))
        data: object = [dataclasses.asdict(arm) for arm in arms]
        table, traced = _probe_table(arms), []
    else:
        categories = [prompt.category for prompt in prompts or ()]
        comparison = bench.compare(engine, ids, params, categories=categories, **vars(chat))
        traced = comparison.results if args.trace else []
        data, table = _as_json(comparison, traced), _comparison_table(comparison)
    if args.json:
        print(json.dumps(data))
        return 0
    for result in traced:
        output.print_trace(result)
    Console(markup=False, emoji=False).print(table)
    return 0


def _as_json(comparison: bench.Comparison, traced: list[Result]) -> dict[str, object]:
    figures = dataclasses.asdict(dataclasses.replace(comparison, results=[]))
    del figures["results"]
    return figures | {"traces": list(map(output.trace_as_json, traced))} if traced else figures


def _comparison_table(result: bench.Comparison) -> Table:
    title = f"{result.drafter}, {result.draft_tokens} drafts, batch {result.batch_size}"
    table = Table("", "plain", "speculative", title=title, caption=result.device)
    plain, fast = result.plain, result.speculative
    table.add_row("tokens", str(plain.tokens), str(fast.tokens))
    table.add_row("compile seconds", f"{plain.compile_seconds:.1f}", f"{fast.compile_seconds:.1f}")
    table.add_row(
        "tokens a second", f"{plain.tokens_per_second:.1f}", f"{fast.tokens_per_second:.1f}"
    )
    table.add_row("speedup", "", f"{result.speedup:.2f}×")
    table.add_row("outputs that match", "", f"{result.matching_outputs} of {result.prompts}")
    table.add_row("repeated 8-grams", "", f"{result.repetition:.1%}", end_section=True)
    table.add_row("acceptance length", "1.00", f"{result.acceptance_length:.2f}")
    for category, length in result.acceptance_by_category.items():
        table.add_row(f"  {output.one_line(category)}", "", f"{length:.2f}")
    table.add_section()
    for position, share in enumerate(result.acceptance_by_position, 1):
        table.add_row(f"draft {position} accepted", "", f"{share:.1%}")
    return table


def _probe_table(arms: list[bench.Arm]) -> Table:
    table = Table("arm", "cold", "warm", "change", "reused when warm", title="acceptance length")
    for arm in arms:
        figures = f"{arm.cold:.3f}", f"{arm.warm:.3f}", f"{arm.change:+.3f}", f"{arm.reused:.1%}"
        table.add_row(arm.name, *figures)
    return table

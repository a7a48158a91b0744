"""Measure speculation against plain decoding on the same prompts."""

import argparse
import dataclasses
import json

from rich.console import Console
from rich.table import Table

from specdec import bench
from specdec.bench.acceptance import Interval
from specdec.bench.comparison import MAX_SEEDS
from specdec.cli import flags, output
from specdec.engine import Result
from specdec.errors import SpecdecError, whole_number

_WIDEST = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_shared(parser, max_new_tokens=128)
    add = parser.add_argument_group("measurement").add_argument
    add("--seeds", type=int, default=1, metavar="N", help="passes, with seeds from --seed up")
    add("--all-turns", action="store_true", help="answer every turn of a conversation")
    add("--no-plain", action="store_true", help="leave out the plain run, and so the speedup")
    add(
        "--probe",
        action="store_true",
        help="instead, send long prompts twice and compare acceptance cold and warm (3 drafts)",
    )
    parser.set_defaults(batch_size=1)


def run(args: argparse.Namespace) -> int:
    prompts, params = flags.prompts_of(args), flags.params_of(args)
    chat = flags.chat_of(args)
    whole_number("--seeds", args.seeds, most=MAX_SEEDS)
    if args.probe and (args.trace or args.all_turns or args.seeds > 1):
        raise SpecdecError("--probe takes none of --trace, --all-turns and --seeds")
    if args.probe and args.draft_tokens is None:
        args.draft_tokens = 3
    engine = flags.engine_of(args)
    ids = flags.encoded(args, engine, prompts, chat) if prompts else None
    if args.verbose:
        output.introduce(engine, verbose=True)

    if args.probe:
        arms = bench.probe(engine, ids, params, **vars(chat))
        data: object = [dataclasses.asdict(arm) for arm in arms]
        tables, traced = [_probe_table(arms)], []
    else:
        how = {"seeds": args.seeds, "all_turns": args.all_turns, "plain": not args.no_plain}
        comparison = bench.compare(engine, prompts, params, **how, **vars(chat))
        comparison.settings["flags"] = vars(args)
        traced = comparison.results if args.trace else []
        data = _as_json(comparison, traced)
        tables = [_speed_table(comparison), _acceptance_table(comparison)]
    if args.json:
        print(json.dumps(data))
        return 0
    for result in traced:
        output.print_trace(result)
    for table in tables:  # at its own width: to fit a narrow one, rich would cut figures short
        Console(markup=False, emoji=False, width=_WIDEST).print(table)
    return 0


def _as_json(comparison: bench.Comparison, traced: list[Result]) -> dict[str, object]:
    figures = dataclasses.asdict(dataclasses.replace(comparison, results=[]))
    del figures["results"]
    return figures | {"traces": list(map(output.trace_as_json, traced))} if traced else figures


def _speed_table(result: bench.Comparison) -> Table:
    title = f"{result.drafter}, {result.draft_tokens} drafts, batch {result.batch_size}"
    runs = ({"plain": result.plain} if result.plain else {}) | {"speculative": result.speculative}
    table, gap = Table("", *runs, title=title, caption=result.device), [""] * (len(runs) - 1)
    table.add_row("tokens", *(str(one.tokens) for one in runs.values()))
    table.add_row("compile seconds", *(f"{one.compile_seconds:.1f}" for one in runs.values()))
    table.add_row("tokens a second", *(f"{one.tokens_per_second:.1f}" for one in runs.values()))
    if result.speedup is not None:
        table.add_row("speedup", "", f"{_within(result.speedup, result.speedup_interval)}×")
        matching = f"{result.matching_outputs} of {result.overall.answers}"
        table.add_row("outputs that match", "", matching)
    table.add_row("repeated 8-grams", *gap, f"{result.repetition:.1%}")
    return table


def _acceptance_table(result: bench.Comparison) -> Table:
    positions = (f"draft {n}" for n in range(1, result.draft_tokens + 1))
    table = Table("", "answers", "rounds", "acceptance length", *positions)
    table.caption = "± gives 95% intervals. A draft's column is the share of rounds that kept it."
    turns = {f"turn {n}": one for n, one in enumerate(result.by_turn, 1)}
    for part in {"all": result.overall}, result.by_category, turns if len(turns) > 1 else {}:
        for name, one in part.items():
            figures = str(one.answers), str(one.rounds), _within(one.length, one.interval)
            table.add_row(output.one_line(name), *figures, *(f"{x:.1%}" for x in one.by_position))
        table.add_section()
    return table


def _within(value: float, interval: Interval | None) -> str:
    return f"{value:.2f}" + (f" ± {interval[1] - value:.2f}" if interval else "")


def _probe_table(arms: list[bench.Arm]) -> Table:
    table = Table("arm", "cold", "warm", "change", "reused when warm", title="acceptance length")
    for arm in arms:
        figures = f"{arm.cold:.3f}", f"{arm.warm:.3f}", f"{arm.change:+.3f}", f"{arm.reused:.1%}"
        table.add_row(arm.name, *figures)
    return table

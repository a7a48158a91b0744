"""Train a drafter for a target."""

import argparse
import dataclasses
import re
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec import checkpoints
from specdec.checkpoints.folder import check_writable
from specdec.cli import flags
from specdec.cli.output import remark
from specdec.drafters.base import Drafter
from specdec.drafters.dflash import DFlash
from specdec.drafters.dflash2 import DFlash2
from specdec.drafters.dspark import DSpark
from specdec.drafters.eagle import Eagle
from specdec.drafters.eagle3 import Eagle3
from specdec.drafters.head import NeuralDrafter
from specdec.drafters.mtp import MTP
from specdec.drafters.peagle import PEagle
from specdec.engine.loading import DEFAULT_TARGET
from specdec.errors import CheckpointError, SpecdecError, whole_number
from specdec.families.target import Target
from specdec.text.chat import ChatOptions
from specdec.text.files import place
from specdec.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # optax and orbax take seconds to import, which the other commands should not pay
    from specdec.train import Example, Recipe, Report
    from specdec.train.folder import RunFolder
    from specdec.train.rows import Rows

_SKIPPED_SHOWN = 20
_OWN_PROMPTS = 32_768
_METHODS = {
    Eagle3: "eagle3",
    PEagle: "peagle",
    MTP: "mtp",
    DFlash: "dflash",
    DFlash2: "dflash2",
    DSpark: "dspark",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", default=DEFAULT_TARGET, help="Hub id or folder (default: %(default)s)")
    add("--method", choices=list(_METHODS.values()), help="default: eagle3")
    add("--out", required=True, type=_path, metavar="DIR", help="the same command resumes here")
    add("--init", metavar="DRAFTER", help="fine-tune: a Hub id, a folder, or mtp for the target's")
    add("--dtype", choices=["float32", "bfloat16"], help="to compute in; default: float32 on a CPU")
    add("--compact", action="store_true", help="save in bfloat16, and nothing that is borrowed")
    add("--format", choices=["speculators", "specforge", "zlab"], help="SGLang reads the last two")
    add("--report-every", type=int, default=500, metavar="STEPS", help="measure and save")

    add = parser.add_argument_group("data").add_argument
    add("--data", metavar="FILE", help="rows or text; default: the target writes prompts")
    add("--keep-answers", action="store_true", help="learn the file's answers, not the target's")
    add("--own-prompts", type=int, metavar="N", help="how many it writes (default: 32768)")
    add("--max-new-tokens", type=int, default=256, help="in an answer (default: %(default)s)")
    add("--answer-batch-size", type=int, metavar="N", help="default: 1024, or 32 on a CPU")
    add("--answers", type=_path, metavar="DIR", help="where runs share them (default: OUT/answers)")
    flags.add_chat(parser)

    add = parser.add_argument_group("recipe", "docs/training.md gives the defaults").add_argument
    add("--steps", type=int)
    add("--batch-size", type=int, metavar="ROWS", help="a step, over all devices")
    add("--length", type=int, metavar="TOKENS", help="a row")
    add("--anchors", type=int, metavar="N", help="places a row from which to draft")
    add("--learning-rate", type=float)
    add("--objective", metavar="NAME", help="ce, lk-log or lk-hybrid")
    add("--label-temperature", type=float, help="below 1 favours greedy decoding")
    add("--seed", type=int)
    add("--draft-tokens", type=int, metavar="K", help="drafts from each anchor")
    add("--lookup", type=int, metavar="N", help="eagle3 copies after matches of up to N tokens")
    add("--layers", type=int)
    add("--kv-heads", type=int)
    add("--draft-vocab", type=int, metavar="TOKENS", help="the most frequent, which it can draft")
    add("--taps", type=int, nargs="+", metavar="J", help="read the target's stream after J layers")


def run(args: argparse.Namespace) -> int:
    from specdec.train import Example, Recipe, fit, new_drafter
    from specdec.train.drafters import blueprint
    from specdec.train.loop import origins, settled

    start = time.perf_counter()
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Recipe)}
    recipe = Recipe(**{name: value for name, value in given.items() if value is not None})
    _check(args)
    chat, stored = flags.chat_of(args), _claim(args)
    if args.data is not None and not _path(args.data).exists():
        raise SpecdecError(f"cannot read {args.data}: No such file or directory")
    checkpoints.check_configs(args.target, None if args.init == "mtp" else args.init)
    folder = checkpoints.resolve(args.target)
    target = checkpoints.load_target(folder, dtype=args.dtype)
    recipe = dataclasses.replace(recipe, length=min(recipe.length, target.config.max_length))
    drafter = None if args.init is None else _to_fine_tune(args, folder, target)
    if drafter is None:
        blueprint(target.config, recipe)  # refuses a bad shape before any answer is generated
    elif _method(drafter) != "eagle":  # which trains as EAGLE-3 does
        recipe = dataclasses.replace(recipe, method=_method(drafter))
    recipe = settled(recipe, drafter, stored)

    if args.format:  # A trial refuses one that cannot hold the drafter, before any work is lost.
        with tempfile.TemporaryDirectory() as scratch:
            _save(
                args,
                drafter or new_drafter(target, [Example.of([0], [0])], recipe),
                target,
                scratch,
            )

    tokenizer = _tokenizer(args, folder, chat)
    rows = None if args.data is None else _rows(args, target, tokenizer, recipe)
    settings = _settings(args, tokenizer, rows)
    stored.check_same(origins(target, recipe, drafter), settings)
    if rows is not None:
        _account_for(args, rows)
    examples = _examples(args, target, tokenizer, recipe, rows, stored)
    tokens = sum(int(example.supervised.sum()) for example in examples)
    _timed_remark(f"{len(examples)} examples with {tokens} tokens to learn", start)

    def on_report(drafter: NeuralDrafter, report: "Report") -> None:
        _save(args, drafter, target, args.out)
        _timed_remark(_described(report), start)

    drafter, reports = fit(
        *(target, examples, recipe),
        drafter=drafter,
        folder=stored.path,
        settings=settings,
        report_every=args.report_every,
        on_report=on_report,
    )
    _save(args, drafter, target, args.out)  # a run that had finished before made no report now
    print(f"saved in {args.out}; {_described(reports[-1])}")
    return 0


def _save(args: argparse.Namespace, drafter: Drafter, target: Target, folder: Path | str) -> None:
    dtype = "bfloat16" if args.compact else None
    how = {"target_name": args.target, "compact": args.compact, "format": args.format}
    checkpoints.save_drafter(drafter, target, folder, dtype=dtype, **how)


def _check(args: argparse.Namespace) -> None:
    from specdec.train import answers, recipe

    for flag, value, most in [
        ("--report-every", args.report_every, recipe.MOST["steps"]),
        ("--own-prompts", args.own_prompts, answers.MOST_OWN_PROMPTS),
        ("--max-new-tokens", args.max_new_tokens, answers.MOST_NEW_TOKENS),
        ("--answer-batch-size", args.answer_batch_size, answers.MOST_IN_FLIGHT),
    ]:
        if value is not None:
            whole_number(flag, value, most=most)
    if args.data is None and args.keep_answers:
        raise SpecdecError("--keep-answers needs --data")
    if args.data is not None and args.own_prompts:
        raise SpecdecError("give --data or --own-prompts, not both")
    if args.init and (args.layers or args.kv_heads or args.draft_vocab or args.taps):
        raise SpecdecError("--init keeps the drafter's layers, heads, vocabulary and taps")


def _claim(args: argparse.Namespace) -> "RunFolder":
    """Refuses an `--out` that holds anything but a run of this command. Writes nothing."""
    from specdec.train.folder import RunFolder, is_answers, visible

    out = check_writable(args.out)
    stored, answers, skipped = RunFolder(out / "state"), out / "answers", out / "skipped.txt"
    for flag, name in {"--target": args.target, "--init": args.init}.items():
        if name is not None and _path(name).resolve() == out.resolve():
            raise SpecdecError(f"{out} holds the {flag} checkpoint, which training would overwrite")
    exported = (out / "config.json").exists()
    if exported and not stored.path.exists():
        raise SpecdecError(f"{out} holds a checkpoint that training would overwrite")
    held = visible(answers) if answers.is_dir() else [answers]
    if not exported and answers.exists() and not all(map(is_answers, held)):
        raise SpecdecError(f"{answers} is not from a run of specdec; choose another --out")
    if skipped.exists() and not re.match(rb"\w+ [0-9]+: |\Z", skipped.read_bytes()):
        raise SpecdecError(f"{skipped} is not from a run of specdec; choose another --out")
    inside = args.answers and args.answers.resolve().is_relative_to(out.resolve())
    if inside and not exported and args.answers.resolve() != answers.resolve():
        raise SpecdecError(f"--answers must be {answers}, or outside --out")
    stored.notes()  # a damaged run is refused before anything is fetched
    return stored


def _to_fine_tune(args: argparse.Namespace, folder: Path, target: Target) -> NeuralDrafter:
    if args.init == "mtp":
        drafter: Any = checkpoints.load_mtp(folder, target)[0]
    else:
        drafter = checkpoints.load_drafter(args.init, target)[0]
    trainable = isinstance(drafter, (Eagle, *_METHODS))
    if not trainable or args.method not in (None, _method(drafter)):
        wanted = args.method or "a method that can be trained"
        raise SpecdecError(f"--init holds {type(drafter).__name__}, not {wanted}")
    if (block := drafter.max_draft_tokens) and args.draft_tokens not in (None, block):
        raise SpecdecError(f"--init keeps the drafter's block, of {block} drafts")
    return drafter


def _tokenizer(args: argparse.Namespace, folder: Path, chat: ChatOptions) -> Tokenizer | None:
    try:
        found = Tokenizer.from_folder(folder)
    except CheckpointError as error:
        if args.data is None:
            raise
        remark(f"only rows of token ids can be used: {error}")
        return None
    return found and Tokenizer(found.inner, chat)


def _chat_name(tokenizer: Tokenizer | None) -> str:
    """Stands for the chat flags, which shape the target's own prompts. Empty if there are none."""
    from specdec.train.answers import digest

    given = vars(tokenizer.defaults).items() if tokenizer else ()
    chosen = {name: value for name, value in given if value is not None}
    return f"chat-{digest(chosen)}" if chosen else ""


def _method(drafter: NeuralDrafter) -> str:
    return "eagle" if isinstance(drafter, Eagle) else _METHODS[type(drafter)]


def _rows(
    args: argparse.Namespace, target: Target, tokenizer: Tokenizer | None, recipe: "Recipe"
) -> "Rows":
    from specdec.train import read_data

    return read_data(
        args.data, target.config, tokenizer, length=recipe.length, keep_answers=args.keep_answers
    )


def _settings(
    args: argparse.Namespace, tokenizer: Tokenizer | None, rows: "Rows | None"
) -> dict[str, Any]:
    """All that decides the examples, besides the recipe and the target. It names no path."""
    from specdec.train.answers import digest

    settings: dict[str, Any] = {}
    if rows is None:
        settings["own_prompts"] = args.own_prompts or _OWN_PROMPTS
        settings["chat_template"] = digest(tokenizer and tokenizer.inner.chat_template)
        if chat := _chat_name(tokenizer):
            settings["chat_template"] += chat
    else:
        settings["data"] = digest(*rows.prompts, *(x for one in rows.examples for x in one))
    if rows is None or rows.prompts:
        settings["max_new_tokens"] = args.max_new_tokens
        settings["eos"] = tokenizer and tokenizer.eos_id
    return settings


def _account_for(args: argparse.Namespace, rows: "Rows") -> None:
    from specdec.train.folder import writing

    for bad in rows.skipped[:_SKIPPED_SHOWN]:
        remark(f"{place(args.data, bad.line)}: skipped: {bad.reason}")
    if len(rows.skipped) > _SKIPPED_SHOWN:
        lines = (f"line {bad.line}: {bad.reason}\n" for bad in rows.skipped)
        with writing(path := args.out / "skipped.txt"):
            args.out.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(lines), encoding="utf-8")
        remark(f"the rest are in {path}")
    remark(f"{args.data}: kept {rows.kept} rows and skipped {len(rows.skipped)}")
    if rows.shortened:
        first = place(args.data, rows.shortened[0])
        remark(
            f"{len(rows.shortened)} of them lose the end of an answer to --length; first {first}"
        )
    if args.keep_answers and rows.prompts:
        remark(f"{len(rows.prompts)} of them have no answer to keep, so the target gives one")


def _examples(
    args: argparse.Namespace,
    target: Target,
    tokenizer: Tokenizer | None,
    recipe: "Recipe",
    rows: "Rows | None",
    stored: "RunFolder",
) -> list["Example"]:
    from specdec.train.answers import Answers, FirstAnswers

    notes = stored.notes()
    kind = FirstAnswers if notes and notes.get("settings") is None else Answers
    folder = args.answers or args.out / "answers"
    answers = kind(
        *(target, tokenizer, folder / _chat_name(tokenizer) if rows is None else folder),
        length=recipe.length,
        max_new_tokens=args.max_new_tokens,
        batch_size=args.answer_batch_size,
        seed=recipe.seed,
    )
    if rows is None:
        return answers.to_own_prompts(args.own_prompts or _OWN_PROMPTS)
    return rows.examples + answers.to(rows.prompts)


def _described(report: "Report") -> str:
    accuracy = " ".join(f"{share:.2f}" for share in report.accuracy)
    text = f"step {report.step}: loss {report.loss:.3f}, accuracy {accuracy}"
    if report.acceptance_length is None:
        return text
    return f"{text}, acceptance length {report.acceptance_length:.2f}"


def _timed_remark(text: str, start: float) -> None:
    remark(f"{text} ({time.perf_counter() - start:.0f} s)")


def _path(text: str) -> Path:
    """A shell leaves the tilde in `--out=~/drafter` as it is."""
    return Path(text).expanduser()

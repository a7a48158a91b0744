"""The flags that `generate` and `bench` share."""

import argparse
import contextlib
from typing import Any

import jax

from specdec.engine import Engine
from specdec.engine.loading import DEFAULT_TARGET
from specdec.errors import SpecdecError, whole_number
from specdec.parallel.layout import MAX_DEVICES, make_mesh
from specdec.policy.params import SamplingParams
from specdec.text.prompts import Prompt, read_prompts


def add_shared(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT")
    parser.add_argument("--prompts", metavar="FILE", help="JSON Lines, one prompt a row")
    parser.add_argument("--no-chat", action="store_true", help="do not put text in a chat template")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--trace", action="store_true", help="also give each round's drafts")
    parser.add_argument("--verbose", action="store_true", help="say what was loaded and chosen")

    add = parser.add_argument_group("models").add_argument
    add("--target", default=DEFAULT_TARGET, help="Hub id or folder (default: %(default)s)")
    add("--drafter", default="auto", help="auto, none, ngram, mtp, a Hub id or a folder")
    add("--draft-tokens", type=int, metavar="K", help="drafts a round (default: 5; 3 on a CPU)")
    add("--tree", type=int, nargs=2, metavar=("WIDTH", "NODES"), help="draft a tree of depth K")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: float32 on a CPU")

    add = parser.add_argument_group("sampling").add_argument
    add("--max-new-tokens", type=int, default=max_new_tokens, help="default: %(default)s")
    add("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    add("--top-k", type=int)
    add("--top-p", type=float, default=1.0)
    add("--seed", type=int, default=0)
    add("--stop", action="append", default=[], metavar="TEXT", help="may be repeated")

    add = parser.add_argument_group("devices").add_argument
    add("--batch-size", type=int, default=8, help="requests at once (default: %(default)s)")
    add("--memory-budget", type=int, metavar="BYTES", help="for the cache, on each device")
    add("--cp", type=int, default=1, help="ranks for context parallelism")
    add("--cp-interleave", type=int, default=1, help="consecutive positions on one rank")
    add("--tp", type=int, default=1, help="ranks for tensor parallelism")


def prompts_of(args: argparse.Namespace) -> list[Prompt] | None:
    if args.prompt is not None and args.prompts is not None:
        raise SpecdecError("give a PROMPT or --prompts, not both")
    if args.prompt is not None:
        return [Prompt(args.prompt)]
    return None if args.prompts is None else read_prompts(args.prompts)


def encoded(args: argparse.Namespace, engine: Engine, prompts: list[Prompt]) -> list[list[int]]:
    """Checks each prompt, and names the line of one that is refused."""
    ids, params = [], params_of(args)
    for prompt in prompts:
        try:
            ids += engine.encode([prompt.content], params)
        except SpecdecError as error:
            where = f"{args.prompts}, line {prompt.line}: " if prompt.line else ""
            raise SpecdecError(f"{where}{error}") from None
    return ids


def params_of(args: argparse.Namespace) -> SamplingParams:
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop")
    return SamplingParams(**{name: getattr(args, name) for name in names})


def engine_of(args: argparse.Namespace, **options: Any) -> Engine:
    mesh = None
    if (args.cp, args.tp) != (1, 1):
        ranks = whole_number("--cp × --tp", args.cp * args.tp, least=None, most=MAX_DEVICES)
        # A CPU can pose as several devices, unless JAX has started and it is too late to ask.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", max(ranks, 1))
        mesh = make_mesh(cp=args.cp, tp=args.tp)
    names = ("dtype", "tree", "draft_tokens", "batch_size", "memory_budget", "cp_interleave")
    options |= {name: getattr(args, name) for name in names}
    options |= {"chat": not args.no_chat, "greedy_only": args.temperature == 0}
    return Engine.from_pretrained(args.target, args.drafter, mesh=mesh, **options)

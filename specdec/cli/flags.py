"""The flags that commands share. What can be refused without a model is, before one is loaded."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import jax

from pallas_kernels.rounding import SCHEMES
from specdec.engine import Engine
from specdec.engine.loading import DEFAULT_TARGET
from specdec.engine.options import MOST
from specdec.errors import SpecdecError, whole_number
from specdec.parallel.layout import MAX_DEVICES, make_mesh
from specdec.policy.base import Policy
from specdec.policy.block import BlockVerification
from specdec.policy.params import SamplingParams
from specdec.text.chat import ChatOptions
from specdec.text.files import place, read_text
from specdec.text.prompts import Prompt, read_prompts
from specdec.text.values import checked_text, unpacked

_CPU_DEVICES = 64
"""Each is a thread, and all must meet in every collective."""
_OPTIONS = (
    *("dtype", "quantize", "quantize_drafter", "tree", "draft_tokens"),
    *("batch_size", "max_length", "memory_budget", "cache_dtype", "cp_interleave"),
)
"""The flags that are options of the same name."""
_POLICIES = {"token": Policy, "block": BlockVerification}


def add_shared(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT")
    parser.add_argument("--prompts", metavar="FILE", help="JSON, CSV, Parquet, or a .txt of lines")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--trace", action="store_true", help="also give each round's drafts")
    add_chat(parser)

    add = parser.add_argument_group("sampling").add_argument
    add("--max-new-tokens", type=int, default=max_new_tokens, help="default: %(default)s")
    add("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    add("--top-k", type=int)
    add("--top-p", type=float, default=1.0)
    add("--seed", type=int, default=0)
    add("--stop", action="append", default=[], metavar="TEXT", help="may be repeated")
    add_engine(parser)


def add_engine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="say what was loaded and chosen")

    add = parser.add_argument_group("models").add_argument
    add("--target", default=DEFAULT_TARGET, help="Hub id or folder (default: %(default)s)")
    add("--drafter", default="auto", help="auto, none, ngram, mtp, a Hub id or a folder")
    add("--draft-tokens", type=count_or_auto, metavar="K", help="or auto; default: 5, 3 on a CPU")
    add("--tree", type=int, nargs=2, metavar=("WIDTH", "NODES"), help="draft a tree of depth K")
    add("--verify", choices=list(_POLICIES), default="token", help="block keeps more if sampling")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: float32 on a CPU")
    add("--quantize", choices=list(SCHEMES), help="round the target's weights as they load")
    schemes, what = ["auto", "none", *SCHEMES], "the drafter's, which changes only the speed"
    add("--quantize-drafter", choices=schemes, default="auto", help=what)

    add = parser.add_argument_group("devices").add_argument
    add("--batch-size", type=int, default=8, help="requests at once (default: %(default)s)")
    add("--max-length", type=int, help="of prompt and output together (default: the model's)")
    add("--memory-budget", type=int, metavar="BYTES", help="for the cache, on each device")
    add("--cache-dtype", choices=["fp8"], help="keep the cache in one byte a number")
    add("--cp", type=int, default=1, help="ranks for context parallelism")
    add("--cp-interleave", type=int, default=1, help="consecutive positions on one rank")
    add("--tp", type=int, default=1, help="ranks for tensor parallelism")


def count_or_auto(text: str) -> int | str:
    return text if text == "auto" else int(text)


def add_chat(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chat", "what a row says for itself comes first").add_argument
    add("--no-chat", action="store_true", help="do not put text in a chat template")
    add("--system", metavar="TEXT", help="the system message of a chat that has none")
    add("--tools", metavar="JSON", help="a list of schemas, or a file that holds one")
    add("--chat-template-kwargs", metavar="JSON", help="""such as '{"enable_thinking": false}'""")
    add("--continue-final-message", action="store_true", help="go on with a last assistant turn")


def chat_of(args: argparse.Namespace) -> ChatOptions:
    tools = args.tools
    if tools and not tools.lstrip().startswith(("[", "{")):
        tools = read_text(Path(tools).expanduser())
    if args.no_chat and (args.system or tools):
        raise SpecdecError("--system and --tools need the chat template, which --no-chat turns off")
    return ChatOptions(
        chat=False if args.no_chat else None,
        system=args.system,
        tools=unpacked(tools, "--tools"),
        chat_template_kwargs=unpacked(args.chat_template_kwargs, "--chat-template-kwargs"),
        continue_final_message=args.continue_final_message or None,
    )


def prompts_of(args: argparse.Namespace) -> list[Prompt] | None:
    if args.prompt is not None and args.prompts is not None:
        raise SpecdecError("give a PROMPT or --prompts, not both")
    if args.prompt is not None:
        if not checked_text(args.prompt, "the prompt"):
            raise SpecdecError("the prompt is empty")
        return [Prompt(args.prompt)]
    return None if args.prompts is None else read_prompts(args.prompts)


def encoded(
    args: argparse.Namespace, engine: Engine, prompts: list[Prompt], chat: ChatOptions
) -> list[list[int]]:
    """Checks each prompt, and names the line of one that is refused."""
    ids, params = [], params_of(args)
    for prompt in prompts:
        try:
            ids += engine.encode([prompt.content], params, **vars(prompt.options.over(chat)))
        except SpecdecError as error:
            where = f"{place(args.prompts, prompt.line)}: " if prompt.line else ""
            raise SpecdecError(f"{where}{error}") from None
    return ids


def params_of(args: argparse.Namespace) -> SamplingParams:
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop")
    return SamplingParams(**{name: getattr(args, name) for name in names})


def engine_of(args: argparse.Namespace, requests: int | None = None, **own: Any) -> Engine:
    """`own` are options of the command's, which override the flags'."""
    _check(args)
    mesh = None
    if (args.cp, args.tp) != (1, 1):
        ranks = whole_number("--cp × --tp", args.cp * args.tp, most=MAX_DEVICES)
        # A CPU can pose as several devices, unless JAX has started and it is too late to ask.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(ranks, _CPU_DEVICES))
        mesh = make_mesh(cp=args.cp, tp=args.tp)
    options: dict[str, Any] = {name: getattr(args, name) for name in _OPTIONS}
    if args.quantize_drafter == "none":
        options["quantize_drafter"] = None
    options["policy"] = _POLICIES[args.verify]()
    if "temperature" in args:  # all its requests are known
        options |= {"chat": not args.no_chat, "greedy_only": args.temperature == 0}
    if requests == 1:  # the cache is sized for a full batch, and takes time to fill with zeros
        options["batch_size"] = 1
    return Engine.from_pretrained(args.target, args.drafter, mesh=mesh, **options | own)


def _check(args: argparse.Namespace) -> None:
    """What an engine would refuse only once it has its models."""
    whole_number("--cp", args.cp)
    whole_number("--tp", args.tp)
    whole_number("batch_size", args.batch_size, most=MOST["batch_size"])
    if args.draft_tokens not in (None, "auto") and args.drafter != "none":
        whole_number("draft_tokens", args.draft_tokens, most=MOST["draft_tokens"])
    if args.tree and args.drafter in ("none", "ngram"):
        raise SpecdecError(f"a tree needs a drafter with logits, not {args.drafter}")
    if args.tree and args.verify == "block":
        raise SpecdecError("--verify block judges chains, so it rules out --tree")
    if not args.target or not args.drafter:
        raise SpecdecError("--target and --drafter cannot be empty")

"""Serve a model through OpenAI's HTTP API."""

import argparse
import os
from pathlib import Path

import jax

from specdec.cli import flags, output
from specdec.cli.extras import needing
from specdec.engine import Engine
from specdec.errors import SpecdecError
from specdec.text.chat import ChatOptions
from specdec.text.files import read_text
from specdec.text.values import unpacked

_KEY = "SPECDEC_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs a key (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"or set {_KEY}, which other users cannot see")
    add("--served-model-name", metavar="NAME", help="default: --target")
    add("--max-queue", type=int, default=1024, help="running and waiting (default: %(default)s)")
    add("--no-warm-up", action="store_true", help="compile at first use, while others wait")

    add = parser.add_argument_group("chat").add_argument
    add("--chat-template", metavar="FILE", help="instead of the tokenizer's")
    add("--chat-template-kwargs", metavar="JSON", help="unless a request gives its own")
    add("--response-template", metavar="FILE", help="how the model marks reasoning and tool calls")
    flags.add_engine(parser)

    add = parser.add_argument_group("several hosts", "run the command on each").add_argument
    add("--coordinator", metavar="HOST:PORT", help="of process 0, for jax.distributed")
    add("--processes", type=int, metavar="N")
    add("--process-id", type=int, metavar="I")


def run(args: argparse.Namespace) -> int:
    with needing("serve"):
        from specdec.serve import Server

    variables = unpacked(args.chat_template_kwargs, "--chat-template-kwargs")
    ChatOptions(chat_template_kwargs=variables)
    chat, response = (
        path and read_text(Path(path).expanduser())
        for path in (args.chat_template, args.response_template)
    )
    response = unpacked(response, "--response-template")
    _join_cluster(args)
    key = args.api_key or os.environ.get(_KEY)
    server = Server(args.host, args.port, api_key=key, max_queue=args.max_queue)
    engine = flags.engine_of(args)
    _set_templates(engine, chat, response)
    output.introduce(engine, args.verbose)
    name = args.served_model_name or args.target
    server.run(
        engine,
        name,
        root=args.target,
        chat_template_kwargs=variables,
        warm_up=not args.no_warm_up,
        ready=lambda: output.remark(f"serving {name} at {server.url}/v1"),
    )
    return 0


def _join_cluster(args: argparse.Namespace) -> None:
    given = [value is not None for value in (args.coordinator, args.processes, args.process_id)]
    if not any(given):
        return
    if not (all(given) and 0 <= args.process_id < args.processes):
        raise SpecdecError("give --coordinator, --processes N and a --process-id below N together")
    jax.distributed.initialize(
        args.coordinator,
        args.processes,
        args.process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator,  # by default it would take every address
    )


def _set_templates(engine: Engine, chat: str | None, response: object) -> None:
    if engine.tokenizer is None:
        return
    inner = engine.tokenizer.inner
    inner.chat_template = chat or inner.chat_template
    inner.response_template = response or getattr(inner, "response_template", None)

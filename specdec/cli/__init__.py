"""The `specdec` command."""

import argparse
import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import jax

from specdec.cli import bench, evaluate, generate, serve, train
from specdec.cli.output import harmless, one_line
from specdec.errors import SpecdecError

_COMMANDS = {"generate": generate, "train": train, "bench": bench, "serve": serve, "eval": evaluate}
_COMPILED_BYTES = 1 << 30
"""The most that the compilation cache keeps. The least recently used programs go first."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {one_line(message)}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="specdec", description="Lossless speculative decoding for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").splitlines()[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    _keep_compiled_programs()
    _collect_less_garbage()
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack what a model writes
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {harmless(str(message))}\n"
    try:
        return _COMMANDS[args.command].run(args) or 0
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (SpecdecError, OSError) as error:
        print(f"specdec {args.command}: error: {one_line(error)}", file=sys.stderr)
        return 1
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in (cause := str(error).partition("\n")[0]):
            raise
        print(f"specdec {args.command}: error: out of memory ({cause})", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has set it up."""
    if jax.config.jax_compilation_cache_dir is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "specdec" / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_compilation_cache_max_size", _COMPILED_BYTES)


def _collect_less_garbage() -> None:
    """Imports and traces leave many objects that last, and each full collection visits all."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)

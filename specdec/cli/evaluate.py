"""Run lm-evaluation-harness on a model. All the flags are those of `lm-eval run`."""

import argparse
import sys

from specdec.cli.extras import needing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.prefix_chars = "\0"  # so that no flag is taken for one of its own
    parser.add_argument("flags", nargs="*")


def run(args: argparse.Namespace) -> int:
    with needing("eval"):
        from lm_eval.__main__ import cli_evaluate

        from specdec.evaluation.lm import NAME

    own, sys.argv = sys.argv, ["lm-eval", "run", "--model", NAME, *args.flags]
    try:
        cli_evaluate()
    finally:
        sys.argv = own
    return 0

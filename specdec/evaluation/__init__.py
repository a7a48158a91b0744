"""A model for lm-evaluation-harness, which this import registers. It needs the extra `eval`."""

from specdec.evaluation.lm import SpecdecLM

__all__ = ["SpecdecLM"]

"""Lossless speculative decoding for JAX. docs/api.md describes each name."""

from specdec.checkpoints import load_drafter, load_mtp, load_target, save_drafter
from specdec.drafters.base import Committed, Context, Draft, Drafter, Plain
from specdec.drafters.mtp import without_index_share
from specdec.drafters.ngram import NGram
from specdec.drafters.tree import Tree
from specdec.engine import Engine, Handoff, Job, Result
from specdec.errors import CheckpointError, SpecdecError
from specdec.parallel.attention import attend_across_ranks
from specdec.parallel.layout import Layout, make_mesh
from specdec.parallel.lengths import local_seq_lens, local_slot, owner
from specdec.params import SamplingParams
from specdec.prefill import init
from specdec.state import State, Status
from specdec.step import Info, decode, step

__all__ = [
    "CheckpointError",
    "Committed",
    "Context",
    "Draft",
    "Drafter",
    "Engine",
    "Handoff",
    "Info",
    "Job",
    "Layout",
    "NGram",
    "Plain",
    "Result",
    "SamplingParams",
    "SpecdecError",
    "State",
    "Status",
    "Tree",
    "attend_across_ranks",
    "decode",
    "init",
    "load_drafter",
    "load_mtp",
    "load_target",
    "local_seq_lens",
    "local_slot",
    "make_mesh",
    "owner",
    "save_drafter",
    "step",
    "without_index_share",
]

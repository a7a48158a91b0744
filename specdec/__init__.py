"""Lossless speculative decoding for JAX. docs/api.md describes each name."""

from specdec.checkpoints import load_drafter, load_mtp, load_target, save_drafter
from specdec.drafters.base import Committed, Context, Drafter, Plain
from specdec.drafters.index_share import (
    empty_seed,
    merge_seeds,
    seed_or_else,
    select_seeds,
    split_seeds,
    valid_seed,
)
from specdec.drafters.model import ModelDrafter
from specdec.drafters.mtp import without_index_share
from specdec.drafters.ngram import NGram
from specdec.drafters.stepwise import Stepwise
from specdec.drafters.tree import Tree
from specdec.drafters.wrapper import Wrapper
from specdec.engine import Engine, Event, Events, Handoff, Job, Result, Score
from specdec.errors import CheckpointError, SpecdecError
from specdec.families.target import Target, TargetConfig
from specdec.layers.quantization import dequantized, quantized
from specdec.memory.recurrent import Recurrent
from specdec.memory.tokens import Window
from specdec.memory.view import View
from specdec.parallel.attention import attend_across_ranks
from specdec.parallel.layout import Layout, make_mesh
from specdec.parallel.lengths import global_position, local_seq_lens, local_slot, owner
from specdec.policy.base import Policy
from specdec.policy.block import BlockVerification
from specdec.policy.draft import Draft
from specdec.policy.params import SamplingParams
from specdec.policy.trial import Odds, Trial
from specdec.round.commit import Info
from specdec.round.start import init
from specdec.round.state import State, Status
from specdec.round.step import decode, step

__all__ = [
    "BlockVerification",
    "CheckpointError",
    "Committed",
    "Context",
    "Draft",
    "Drafter",
    "Engine",
    "Event",
    "Events",
    "Handoff",
    "Info",
    "Job",
    "Layout",
    "ModelDrafter",
    "NGram",
    "Odds",
    "Plain",
    "Policy",
    "Recurrent",
    "Result",
    "SamplingParams",
    "Score",
    "SpecdecError",
    "State",
    "Status",
    "Stepwise",
    "Target",
    "TargetConfig",
    "Tree",
    "Trial",
    "View",
    "Window",
    "Wrapper",
    "attend_across_ranks",
    "decode",
    "dequantized",
    "empty_seed",
    "global_position",
    "init",
    "load_drafter",
    "load_mtp",
    "load_target",
    "local_seq_lens",
    "local_slot",
    "make_mesh",
    "merge_seeds",
    "owner",
    "quantized",
    "save_drafter",
    "seed_or_else",
    "select_seeds",
    "split_seeds",
    "step",
    "valid_seed",
    "without_index_share",
]

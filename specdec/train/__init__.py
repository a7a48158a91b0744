"""Trains drafters against a frozen target. docs/training.md is the guide."""

from specdec.train.answers import Answers
from specdec.train.batches import Batch, Example, batches
from specdec.train.drafters import new_drafter
from specdec.train.forward import at, run_target
from specdec.train.loop import Report, fit
from specdec.train.losses import (
    Metrics,
    counted,
    dflash2_loss,
    dflash_loss,
    dspark_loss,
    peagle_loss,
    recurrent_loss,
)
from specdec.train.online import Online, Update
from specdec.train.recipe import Recipe
from specdec.train.rows import read_data
from specdec.train.step import TrainState, train_step
from specdec.train.views import PackedView

__all__ = [
    "Answers",
    "Batch",
    "Example",
    "Metrics",
    "Online",
    "PackedView",
    "Recipe",
    "Report",
    "TrainState",
    "Update",
    "at",
    "batches",
    "counted",
    "dflash2_loss",
    "dflash_loss",
    "dspark_loss",
    "fit",
    "new_drafter",
    "peagle_loss",
    "read_data",
    "recurrent_loss",
    "run_target",
    "train_step",
]

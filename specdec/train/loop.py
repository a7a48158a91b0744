"""The training loop: data-parallel, measured as it goes, and resumable."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from specdec.drafters.dflash import DFlash
from specdec.drafters.dspark import DSpark
from specdec.drafters.head import NeuralDrafter
from specdec.drafters.recurrent import RecurrentDrafter
from specdec.engine import Engine
from specdec.engine.lineage import first_fingerprint
from specdec.engine.metrics import acceptance_length
from specdec.engine.progress import with_bar
from specdec.errors import SpecdecError
from specdec.families.fingerprint import fingerprint
from specdec.families.target import Target
from specdec.parallel.layout import make_mesh
from specdec.round.compiling import training_options
from specdec.train.answers import digest
from specdec.train.batches import Example, batches
from specdec.train.drafters import new_drafter
from specdec.train.losses import Loss, dflash_loss, dspark_loss, recurrent_loss
from specdec.train.recipe import Recipe
from specdec.train.resume import Saved
from specdec.train.step import TrainState, cast, default_optimizer, train_step

_HELD_BACK = 64
_TRIAL_TOKENS = 128


class Report(NamedTuple):
    """How training stood after `step` steps.

    Attributes:
        loss: The mean since the last report.
        accuracy: Likewise, for each draft; see `Metrics`.
        acceptance_length: Of greedy decoding on prompts that are not trained on, if any are.
    """

    step: int
    loss: float
    accuracy: list[float]
    acceptance_length: float | None


def fit(
    target: Target,
    examples: Sequence[Example],
    recipe: Recipe | None = None,
    *,
    drafter: NeuralDrafter | None = None,
    folder: str | PathLike[str] | None = None,
    report_every: int = 500,
    held_back: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    on_report: Callable[[NeuralDrafter, Report], None] | None = None,
) -> tuple[NeuralDrafter, list[Report]]:
    """Trains a drafter. Under `jax.distributed`, call it alike in every process.

    Args:
        target: Frozen, and whole on one device. The drafter computes in its type.
        examples: What to learn from.
        recipe: What to train, and how.
        drafter: One to fine-tune in place of a new one. It keeps its shape and vocabulary.
        folder: Where the state is saved at each report, and resumed from.
        report_every: Steps between reports. The last step has one too.
        held_back: How many of the last examples only measure; by default a tenth, up to 64.
        devices: Share out each batch's rows; by default, all do.
        on_report: Called at each report, before the state is saved.

    Returns:
        The drafter in the target's type, and all the run's reports.
    """
    recipe = recipe or Recipe()
    size = target.config.vocab_size
    if any(((example.tokens < 0) | (example.tokens >= size)).any() for example in examples):
        raise SpecdecError(f"an example has a token id outside the vocabulary of {size}")
    held_back = min(len(examples) // 10, _HELD_BACK) if held_back is None else held_back
    split = max(len(examples) - held_back, 0)
    examples, trial = examples[:split], _Trial(target, examples[split:], recipe)
    stream = partial(
        batches,
        examples,
        batch_size=recipe.batch_size,
        length=recipe.length,
        anchors=recipe.anchors_a_row,
        seed=recipe.seed,
    )
    stream()  # refuses data with nothing to learn from, before anything is built from it

    given, rate = drafter, recipe.learning_rate or (2e-3 if drafter is None else 2e-4)
    drafter = new_drafter(target, examples, recipe) if given is None else given
    loss, optimizer = _loss(drafter, recipe), default_optimizer(rate, recipe.steps)
    devices = devices or jax.devices()
    mesh = make_mesh(dp=len(devices), devices=devices)
    state, frozen = _spread((TrainState.create(drafter, optimizer), target), mesh, P())

    saved, reports = None, []
    if folder is not None:
        origins = {
            "target": fingerprint(target),
            "data": digest(*(part for example in examples for part in example)),
            "drafter": None if given is None else first_fingerprint(given),
        }
        saved = Saved(Path(folder).expanduser(), vars(recipe) | origins)
        state, history = saved.restore(state)
        reports = [Report(*report) for report in history]

    start, log = int(state.step), []
    advance = jax.jit(
        partial(train_step, loss=loss, optimizer=optimizer),
        compiler_options=training_options(devices[0].platform),
    )
    steps = zip(range(start + 1, recipe.steps + 1), stream(start=start), strict=False)
    # The host stays a step ahead, except on CPUs: two steps' collectives can deadlock there.
    ahead = int(devices[0].platform != "cpu")
    for step, batch in with_bar(steps, "Training", recipe.steps, start):
        # Rows of padding count for nothing, so the result does not depend on the device count.
        padding = ((0, -recipe.batch_size % len(devices)), (0, 0))
        rows = _spread(jax.tree.map(partial(np.pad, pad_width=padding), batch), mesh, P("dp"))
        state, metrics = advance(state, frozen, rows)
        log.append(metrics)
        reporting = step % report_every == 0 or step == recipe.steps
        if not math.isfinite(log[-1 if reporting else max(len(log) - 1 - ahead, 0)].loss):
            raise SpecdecError(f"the loss is not finite at step {step}; lower the learning rate")
        if reporting:
            drafter = _local(state.drafter, target)
            losses, accuracies = map(np.array, zip(*jax.device_get(log), strict=True))
            means = float(losses.mean()), accuracies.mean(axis=0).tolist()
            reports, log = [*reports, Report(step, *means, trial.run(drafter))], []
            if on_report:
                on_report(drafter, reports[-1])
            if saved:
                saved.save(state, reports)
    return _local(state.drafter, target), reports


def _loss(drafter: NeuralDrafter, recipe: Recipe) -> Loss:
    temperature = recipe.label_temperature
    if isinstance(drafter, RecurrentDrafter):
        return partial(recurrent_loss, steps=recipe.drafts, temperature=temperature)
    if isinstance(drafter, DFlash):
        loss: Any = dspark_loss if isinstance(drafter, DSpark) else dflash_loss
        return partial(loss, temperature=temperature)
    raise SpecdecError(f"{type(drafter).__name__} has no training loss")


def _spread[T](tree: T, mesh: Mesh, spec: P) -> T:
    """Every process holds all of `tree`, and gives its own devices their parts."""
    sharding = NamedSharding(mesh, spec)

    def place(x: jax.Array) -> jax.Array:
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    if jax.process_count() == 1:
        return jax.device_put(tree, sharding)
    return jax.tree.map(place, tree)


def _local(drafter: NeuralDrafter, target: Target) -> NeuralDrafter:
    """A replicated drafter on this process's first device, ready for inference."""
    return cast(jax.device_put(jax.device_get(drafter)), target.dtype)


class _Trial:
    """Real speculative decoding from the prompts of some examples."""

    def __init__(self, target: Target, examples: Sequence[Example], recipe: Recipe):
        self._target, self._drafts = target, recipe.drafts
        self._length = min(recipe.length, target.config.max_length)
        # Plain text has no prompt, so its opening serves.
        prompts = (x.tokens[: x.supervised.argmax() or 16] for x in examples)
        self._prompts = [prompt[: self._length - 1].tolist() for prompt in prompts]
        self._engine: Engine | None = None

    def run(self, drafter: NeuralDrafter) -> float | None:
        if not self._prompts:
            return None
        if self._engine is None:
            self._engine = Engine(
                self._target,
                drafter,
                draft_tokens=drafter.max_draft_tokens or self._drafts,
                batch_size=len(self._prompts),
                max_length=self._length,
                greedy_only=True,
                copy_weights=False,
            )
        self._engine.update_weights(drafter=drafter)
        results = self._engine.generate(self._prompts, max_new_tokens=_TRIAL_TOKENS, progress=False)
        return acceptance_length(one for result in results for one in result.trace)

"""The training loop: data-parallel, measured as it goes, and resumable."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from specdec.drafters.base import Drafter
from specdec.drafters.eagle3 import Eagle3
from specdec.engine import Engine
from specdec.engine.lineage import first_fingerprint
from specdec.engine.metrics import acceptance_length
from specdec.engine.progress import with_bar
from specdec.errors import SpecdecError, whole_number
from specdec.families.fingerprint import fingerprint
from specdec.families.target import Target
from specdec.parallel.layout import make_mesh
from specdec.train.answers import digest
from specdec.train.batches import Example, batches
from specdec.train.drafters import new_drafter
from specdec.train.folder import RunFolder
from specdec.train.losses import Loss, Metrics, default_loss
from specdec.train.recipe import MOST, Recipe
from specdec.train.step import TrainState, cast, compiled_step, default_optimizer

_HELD_BACK, _MOST_HELD_BACK = 64, 16_384
_TRIAL_TOKENS = 128


class Report(NamedTuple):
    """How training stood after `step` steps.

    Attributes:
        loss: The mean since the last report.
        accuracy: Likewise, for each draft; see `Metrics`.
        acceptance_length: Of greedy decoding on prompts that are not trained on, if any are.

    >>> Report(step=500, loss=2.1, accuracy=[0.6, 0.5], acceptance_length=None).accuracy[0]
    0.6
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
    drafter: Drafter | None = None,
    loss: Loss | None = None,
    optimizer: optax.GradientTransformation | None = None,
    folder: str | PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    report_every: int = 500,
    held_back: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    on_report: Callable[[Any, Report], None] | None = None,
) -> tuple[Any, list[Report]]:
    """Trains a drafter. Under `jax.distributed`, call it alike in every process.

    Args:
        target: Frozen, and whole on one device. The drafter computes in its type.
        examples: What to learn from.
        recipe: What to train, and how.
        drafter: One to train in place of a new one. It keeps its shape and vocabulary.
        loss: Of `(drafter, target, batch)`. By default that of the drafter's method.
        optimizer: By default Muon, at the recipe's learning rate.
        folder: Where the state is saved at each report, and resumed from. New, empty or a run's.
        settings: Whatever else a resumed run must share, as JSON, such as the numbers in `loss`
            and `optimizer`.
        report_every: Steps between reports. The last step has one too.
        held_back: How many of the last examples only measure; by default a tenth, up to 64.
        devices: Share out each batch's rows; by default, all do.
        on_report: Called at each report, before the state is saved.

    Returns:
        The drafter in the target's type, and all the run's reports.

    >>> from specdec.testing import tiny_target
    >>> class Shrinking(Drafter):
    ...     def __init__(self):
    ...         self.weight = nnx.Param(jax.numpy.float32(4))
    >>> drafter, reports = fit(
    ...     *(tiny_target(), [Example.of([1], [2, 3])], Recipe(steps=2, length=4)),
    ...     drafter=Shrinking(),
    ...     loss=lambda drafter, target, batch: drafter.weight[...] ** 2,
    ...     optimizer=optax.sgd(0.25),
    ...     report_every=1,
    ... )
    >>> [report.loss for report in reports], float(drafter.weight[...])
    ([16.0, 4.0], 1.0)
    """
    recipe, place = recipe or Recipe(), None if folder is None else RunFolder(folder)
    report_every = whole_number("report_every", report_every, most=MOST["steps"])
    if optimizer is not None and recipe.learning_rate:
        raise SpecdecError("give an optimizer or the recipe's learning_rate, not both")
    if loss is not None and recipe.objective != Recipe.objective:
        raise SpecdecError("give a loss or the recipe's objective, not both")
    recipe = settled(recipe, drafter, place)
    examples = [_checked(example, target) for example in examples]
    if held_back is None:
        held_back = min(len(examples) // 10, _HELD_BACK)
    held_back = whole_number("held_back", held_back, 0, _MOST_HELD_BACK)
    split = max(len(examples) - held_back, 0)
    examples, trial = examples[:split], _Trial(target, examples[split:], recipe)
    stream = partial(
        batches,
        [example.cut(target.config.max_length) for example in examples],
        batch_size=recipe.batch_size,
        length=recipe.length,
        anchors=recipe.anchors_a_row,
        seed=recipe.seed,
    )
    stream()  # refuses data with nothing to learn from, before anything is built from it

    given, rate = drafter, recipe.learning_rate or (2e-3 if drafter is None else 2e-4)
    drafter = new_drafter(target, examples, recipe) if given is None else given
    if isinstance(drafter, Eagle3):
        drafter = drafter.with_lookup(recipe.lookup or 0)
    drafter.check(target)
    own = {"loss": loss and _name(loss), "optimizer": optimizer and "own"}
    loss = loss or default_loss(drafter, recipe)
    optimizer = optimizer or default_optimizer(rate, recipe.steps)
    devices = devices or jax.devices()
    mesh = make_mesh(dp=len(devices), devices=devices)
    state, frozen = _spread((TrainState.create(drafter, optimizer), target), mesh, P())

    saved, reports = None, []
    if place is not None:
        from specdec.train.resume import Saved  # orbax takes a second or more to import

        data = digest(*(part for example in examples for part in example))
        saved = Saved(place, origins(target, recipe, given) | own | {"data": data}, settings)
        state, history = saved.restore(state)
        reports = [Report(*report) for report in history]

    start, log, advance = int(state.step), [], compiled_step(devices[0].platform)
    steps = zip(range(start + 1, recipe.steps + 1), stream(start=start), strict=False)
    # The host stays a step ahead, except on CPUs: two steps' collectives can deadlock there.
    ahead = int(devices[0].platform != "cpu")
    for step, batch in with_bar(steps, "Training", recipe.steps, start):
        # Rows of padding count for nothing, so the result does not depend on the device count.
        padding = ((0, -recipe.batch_size % len(devices)), (0, 0))
        rows = _spread(jax.tree.map(partial(np.pad, pad_width=padding), batch), mesh, P("dp"))
        state, metrics = advance(state, frozen, rows, loss=loss, optimizer=optimizer)
        if not isinstance(metrics, Metrics):
            raise SpecdecError("a loss must return a number, or a number and `Metrics`")
        log.append(metrics)
        reporting = step % report_every == 0 or step == recipe.steps
        if not math.isfinite(log[-1 if reporting else max(len(log) - 1 - ahead, 0)].loss):
            raise SpecdecError(f"the loss is not finite at step {step}; lower the learning rate")
        if reporting:
            drafter = _local(state, target)
            losses, accuracies = map(np.array, zip(*jax.device_get(log), strict=True))
            means = float(losses.mean()), accuracies.mean(axis=0).tolist()
            reports, log = [*reports, Report(step, *means, trial.run(drafter))], []
            if on_report:
                on_report(drafter, reports[-1])
            if saved:
                saved.save(state, reports)
    return _local(state, target), reports


def settled(recipe: Recipe, drafter: Drafter | None, place: RunFolder | None) -> Recipe:
    """With a `lookup` that it leaves open: a stored run's, or else the drafter's."""
    if recipe.lookup and drafter is not None and type(drafter) is not Eagle3:
        raise SpecdecError(f"only EAGLE-3 can have a lookup head, not {type(drafter).__name__}")
    if recipe.lookup is not None:
        return recipe
    if notes := place and place.notes():
        return dataclasses.replace(recipe, lookup=notes["run"]["lookup"])
    longest = drafter.config.lookup if isinstance(drafter, Eagle3) else 0
    return dataclasses.replace(recipe, lookup=longest)


def origins(target: Target, recipe: Recipe, drafter: Drafter | None) -> dict[str, Any]:
    """What a resumed run must share with the stored one, as far as it is known without data."""
    first = None if drafter is None else first_fingerprint(drafter)
    return vars(recipe) | {"target": fingerprint(target), "drafter": first}


def _checked(example: Example, target: Target) -> Example:
    tokens, supervised = map(np.asarray, example)
    if tokens.ndim != 1 or tokens.shape != supervised.shape:
        raise SpecdecError(
            "an example must have one mark for each token, but its shapes are"
            f" {tokens.shape} and {supervised.shape}"
        )
    if ((tokens < 0) | (tokens >= (size := target.config.vocab_size))).any():
        raise SpecdecError(f"an example has a token id outside the vocabulary of {size}")
    return Example(tokens, supervised)


def _name(loss: Any) -> str:
    """With the numbers and the objective that a partial binds. Code cannot be compared."""
    if isinstance(loss, partial):
        given = sorted(loss.keywords.items())
        bound = {key: x for key, x in given if isinstance(x, int | float) or key == "objective"}
        return f"{_name(loss.func)} {bound}"
    return getattr(loss, "__name__", type(loss).__name__)


def _spread[T](tree: T, mesh: Mesh, spec: P) -> T:
    """Every process holds all of `tree`, and gives its own devices their parts."""
    sharding = NamedSharding(mesh, spec)

    def place(x: jax.Array) -> jax.Array:
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    if jax.process_count() == 1:
        return jax.device_put(tree, sharding)
    return jax.tree.map(place, tree)


def _local(state: TrainState, target: Target) -> Drafter:
    """The replicated drafter on this process's first device, ready for inference."""
    drafter = jax.device_get(state.drafter)
    # The loss was taken before the last update, so it does not vouch for these.
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(nnx.state(drafter, nnx.Param))):
        step = int(state.step)
        raise SpecdecError(f"the weights are not finite at step {step}; lower the learning rate")
    return cast(jax.device_put(drafter), target.dtype)


class _Trial:
    """Real speculative decoding from the prompts of some examples."""

    def __init__(self, target: Target, examples: Sequence[Example], recipe: Recipe):
        self._target, self._drafts = target, recipe.drafts
        self._length = min(recipe.length, target.config.max_length)
        # Plain text has no prompt, so its opening serves.
        prompts = (x.tokens[: x.supervised.argmax() or 16] for x in examples if len(x.tokens))
        self._prompts = [prompt[: self._length - 1].tolist() for prompt in prompts]
        self._engine: Engine | None = None

    def run(self, drafter: Drafter) -> float | None:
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

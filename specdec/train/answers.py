"""The target's own answers, generated in large batches and kept on disk a shard at a time."""

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from specdec.engine import Engine
from specdec.engine.options import MOST as ENGINE_MOST
from specdec.engine.progress import with_bar
from specdec.errors import SpecdecError, whole_number
from specdec.families.fingerprint import fingerprint
from specdec.families.target import Target
from specdec.policy.params import SamplingParams
from specdec.policy.settings import checked_ids
from specdec.text.tokenizer import Tokenizer
from specdec.train import shards
from specdec.train.batches import Example
from specdec.train.folder import check_can_write, writing
from specdec.train.recipe import MOST
from specdec.train.self_prompts import write_prompts

MOST_NEW_TOKENS = 1 << 20
MOST_OWN_PROMPTS = 1 << 24
MOST_IN_FLIGHT = ENGINE_MOST["batch_size"]

SHARD = 4096
"""Prompts a shard, and so the most that a stopped run has to answer again."""

_TEMPERATURES = (0.0, 0.7)
"""Taken in turn: a drafter has to follow greedy and sampled text."""

type _Prompts = list[list[int]] | Callable[[], list[list[int]]]
"""A shard's prompts, or what writes them."""


class Answers:
    """Has the target answer prompts, unless `folder` holds its answers already.

    A shard is named after all that decides it, so a folder can serve any number of runs. Those
    that run at the same time, the processes of one job among them, share out the work.

    Args:
        tokenizer: The target's, if it has one. Answers end at its EOS as well as the configs'.
        length: The most tokens in a prompt and its answer together.
        batch_size: Requests in flight. By default 1,024 on an accelerator and 32 on a CPU.

    >>> import tempfile
    >>> from specdec.testing import tiny_target
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     answers = Answers(tiny_target(layers=1), None, folder, length=32, max_new_tokens=3)
    ...     (example,) = answers.to([[5, 6]])
    >>> example.supervised.tolist()
    [False, False, True, True, True]
    """

    def __init__(
        self,
        target: Target,
        tokenizer: Any,
        folder: str | os.PathLike[str],
        *,
        length: int = 2048,
        max_new_tokens: int = 256,
        batch_size: int | None = None,
        seed: int = 0,
    ):
        self._target, self._folder, config = target, Path(folder).expanduser(), target.config
        wrapped = tokenizer is None or isinstance(tokenizer, Tokenizer)
        self._tokenizer: Tokenizer | None = tokenizer if wrapped else Tokenizer(tokenizer)
        self._length = min(whole_number("length", length), config.max_length)
        self._max_new_tokens = whole_number("max_new_tokens", max_new_tokens, 1, MOST_NEW_TOKENS)
        self._seed = whole_number("seed", seed, None, MOST["seed"])
        if batch_size is None:
            batch_size = 32 if jax.default_backend() == "cpu" else 1024
        self._batch_size = whole_number("batch_size", batch_size, 1, MOST_IN_FLIGHT)
        eos = None if self._tokenizer is None else self._tokenizer.eos_id
        known = eos is None or eos in config.eos_ids or eos >= config.vocab_size
        self._own_eos: tuple[Any, ...] = () if known else (eos,)

    def to(self, prompts: Sequence[Sequence[int]]) -> list[Example]:
        """An example for each prompt. One that the target failed on has no answer."""
        size = self._target.config.vocab_size
        ids = [checked_ids(f"prompt {n}", one, size) for n, one in enumerate(prompts, 1)]
        for number, one in enumerate(ids, 1):
            if not 0 < len(one) < self._length:
                raise SpecdecError(
                    f"prompt {number} has {len(one)} tokens, and must have from 1 to"
                    f" {self._length - 1} to leave room for an answer"
                )
        parts = (ids[at : at + SHARD] for at in range(0, len(ids), SHARD))
        return self._gather({digest(n, part): part for n, part in enumerate(parts)})

    def to_own_prompts(self, count: int) -> list[Example]:
        """Examples for `count` prompts that the target writes itself."""
        count = whole_number("count", count, 0, MOST_OWN_PROMPTS)

        def prompts(shard: int, count: int) -> list[list[int]]:
            rng = np.random.default_rng([self._seed, shard])
            return write_prompts(self._engine, self._tokenizer, count, rng)

        parts = enumerate(min(SHARD, count - at) for at in range(0, count, SHARD))
        template = self._tokenizer and self._tokenizer.inner.chat_template
        return self._gather({digest(template, *one): partial(prompts, *one) for one in parts})

    @cached_property
    def _engine(self) -> Engine:
        # Given a budget, an engine need not agree on one with the other processes.
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0) // 2
        return Engine(
            self._target,
            tokenizer=self._tokenizer if self._own_eos else None,
            batch_size=self._batch_size,
            max_length=self._length,
            memory_budget=memory or None,
            copy_weights=False,
        )

    def _gather(self, wanted: dict[str, _Prompts]) -> list[Example]:
        config, weights = self._target.config, fingerprint(self._target)

        def path_of(name: str, own_eos: tuple[int, ...]) -> Path:
            sizes = self._length, self._max_new_tokens, self._seed
            settings = digest(weights, (*config.eos_ids, *own_eos), *sizes)
            return self._folder / f"v{shards.VERSION}-{settings}-{name}.npz"

        # Answers that ran past the tokenizer's EOS are right up to it, so those serve too.
        paths = {
            (longer if (longer := path_of(name, ())).exists() else path_of(name, self._own_eos)): x
            for name, x in wanted.items()
        }
        shards.tidy(self._folder)
        try:
            self._complete(paths)
        finally:
            self.__dict__.pop("_engine", None)  # training needs its memory
        examples = [one for path, prompts in paths.items() for one in self._read(path, prompts)]
        if failed := sum(not example.supervised.any() for example in examples):
            message = f"the target failed on {failed} of {len(examples)} prompts"
            warnings.warn(f"{message}, so nothing is learned from those", stacklevel=3)
        return examples

    def _complete(self, paths: dict[Path, _Prompts]) -> None:
        # First the shards that nobody else is at; then wait for theirs, or redo them if they died.
        for patience in (0, -1):
            missing = [path for path in paths if not path.exists()]
            for path in with_bar(missing, "Answering", len(paths), len(paths) - len(missing)):
                check_can_write(self._folder)
                with writing(path):
                    self._folder.mkdir(parents=True, exist_ok=True)
                    try:
                        held = shards.lock(path, patience).acquire()
                    except filelock.Timeout:
                        continue
                with held:
                    if not path.exists():
                        prompts = given() if callable(given := paths[path]) else given
                        shards.save(path, self._answer(prompts, int(path.stem[-8:], 16)))

    def _read(self, path: Path, prompts: _Prompts) -> list[Example]:
        examples = shards.load(path)
        if not callable(prompts) and prompts != [t[~s].tolist() for t, s in examples]:
            raise shards.refusal(path, "holds the answers to other prompts")
        return list(map(self._ended, examples)) if self._own_eos else examples

    def _ended(self, example: Example) -> Example:
        ends = np.flatnonzero(example.supervised & np.isin(example.tokens, self._own_eos))
        return example.cut(int(ends[0]) + 1) if len(ends) else example

    def _answer(self, prompts: list[list[int]], seed: int) -> list[Example]:
        params = [
            SamplingParams(
                max_new_tokens=self._max_new_tokens,
                temperature=_TEMPERATURES[index % len(_TEMPERATURES)],
                seed=hash((self._seed, seed, index)),
            )
            for index in range(len(prompts))
        ]
        # Requests of like length waste the least of a batch.
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        results = self._engine.generate(
            [prompts[i] for i in order], [params[i] for i in order], progress=False
        )
        if all(result.finish_reason == "error" for result in results):
            raise SpecdecError(f"the target failed on every prompt: {results[0].error}")
        kept = ([] if one.finish_reason == "error" else one.token_ids for one in results)
        answers = dict(zip(order, kept, strict=True))
        return [Example.of(prompt, answers[i]) for i, prompt in enumerate(prompts)]


class FirstAnswers(Answers):
    """For a run that the first release began, and so can go on only with the same answers.

    Those end at the configs' EOS alone, and only their names say how they were made.
    """

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self._own_eos = ()

    def _complete(self, paths: dict[Path, _Prompts]) -> None:
        stored = set(self._folder.glob(f"{shards.ANY}.npz"))
        if paths.keys() - stored and stored - paths.keys():
            raise SpecdecError(
                f"the answers in {self._folder} are from a run with other settings"
                " (max_new_tokens, own_prompts or data); give it the same, or write to another"
            )
        super()._complete(paths)


def digest(*parts: object) -> str:
    """A short name for NumPy arrays and plain Python values, whose `repr` leaves nothing out."""
    state = hashlib.blake2b(digest_size=8)
    for part in parts:
        state.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return state.hexdigest()

"""The target's own answers, generated in large batches and kept on disk a shard at a time."""

import hashlib
import os
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from zipfile import BadZipFile

import filelock
import jax
import numpy as np

from specdec.engine import Engine
from specdec.engine.progress import with_bar
from specdec.errors import SpecdecError
from specdec.families.fingerprint import fingerprint
from specdec.families.target import Target
from specdec.policy.params import SamplingParams
from specdec.text.tokenizer import Tokenizer
from specdec.train.batches import Example
from specdec.train.self_prompts import write_prompts

VERSION = 1
"""Of a shard's name and arrays. Its name starts with it."""

SHARD = 4096
"""Prompts a shard, and so the most that a stopped run has to answer again."""

_TEMPERATURES = (0.0, 0.7)
"""Taken in turn: a drafter has to follow greedy and sampled text."""


class Answers:
    """Has the target answer prompts, unless `folder` holds its answers already.

    A shard is named after all that decides it, so a folder can serve any number of runs. Those
    that run at the same time, the processes of one job among them, share out the work.

    Args:
        length: The most tokens in a prompt and its answer together.
        batch_size: Requests in flight. By default 1,024 on an accelerator and 32 on a CPU.
    """

    def __init__(
        self,
        target: Target,
        tokenizer: Tokenizer | None,
        folder: str | os.PathLike[str],
        *,
        length: int = 2048,
        max_new_tokens: int = 256,
        batch_size: int | None = None,
        seed: int = 0,
    ):
        self._target, self._tokenizer, self._folder = target, tokenizer, Path(folder).expanduser()
        self._length = min(length, target.config.max_length)
        self._max_new_tokens, self._seed = max_new_tokens, seed
        self._batch_size = batch_size or (32 if jax.default_backend() == "cpu" else 1024)

    def to(self, prompts: Sequence[list[int]]) -> list[Example]:
        """An example for each prompt."""
        shards = (prompts[at : at + SHARD] for at in range(0, len(prompts), SHARD))
        return self._gather({digest(n, s): partial(list, s) for n, s in enumerate(shards)})

    def to_own_prompts(self, count: int) -> list[Example]:
        """Examples for `count` prompts that the target writes itself."""

        def prompts(shard: int, count: int) -> list[list[int]]:
            rng = np.random.default_rng([self._seed, shard])
            return write_prompts(self._engine, self._tokenizer, count, rng)

        shards = enumerate(min(SHARD, count - at) for at in range(0, count, SHARD))
        template = self._tokenizer and self._tokenizer.inner.chat_template
        return self._gather({digest(template, *one): partial(prompts, *one) for one in shards})

    @cached_property
    def _engine(self) -> Engine:
        # Given a budget, an engine need not agree on one with the other processes.
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0) // 2
        return Engine(
            self._target,
            batch_size=self._batch_size,
            max_length=self._length,
            memory_budget=memory or None,
            copy_weights=False,
        )

    def _gather(self, shards: dict[str, Callable[[], list[list[int]]]]) -> list[Example]:
        self._folder.mkdir(parents=True, exist_ok=True)
        model = fingerprint(self._target), self._target.config.eos_ids
        prefix = f"v{VERSION}-{digest(*model, self._length, self._max_new_tokens, self._seed)}"
        paths = {self._folder / f"{prefix}-{name}.npz": write for name, write in shards.items()}
        # First the shards that nobody else is at; then wait for theirs, or redo them if they died.
        for patience in (0, -1):
            missing = [path for path in paths if not path.exists()]
            for path in with_bar(missing, "Answering", len(paths), len(paths) - len(missing)):
                try:
                    with filelock.FileLock(path.with_suffix(".lock"), timeout=patience):
                        if not path.exists():
                            _save(path, self._answer(paths[path](), int(path.stem[-8:], 16)))
                except filelock.Timeout:
                    continue
        self.__dict__.pop("_engine", None)  # training needs its memory
        return [example for path in paths for example in _load(path)]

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
        answers = dict(zip(order, results, strict=True))
        return [Example.of(prompt, answers[i].token_ids) for i, prompt in enumerate(prompts)]


def digest(*parts: object) -> str:
    """A short name for arrays' contents and other things' `repr`."""
    state = hashlib.blake2b(digest_size=8)
    for part in parts:
        state.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return state.hexdigest()


def _save(path: Path, examples: list[Example]) -> None:
    tokens, supervised = map(np.concatenate, zip(*examples, strict=True))
    ends = np.cumsum([len(example.tokens) for example in examples])
    with (partial_path := path.with_suffix(".partial")).open("wb") as file:
        np.savez_compressed(file, tokens=tokens, supervised=supervised, ends=ends)
        file.flush()
        os.fsync(file)
    partial_path.replace(path)


def _load(path: Path) -> list[Example]:
    try:
        with path.open("rb") as file, np.load(file) as shard:
            columns = (np.split(shard[name], shard["ends"][:-1]) for name in Example._fields)
            return list(map(Example, *columns))
    except (BadZipFile, EOFError, KeyError, ValueError, zlib.error) as error:
        raise SpecdecError(f"{path} is damaged; delete it to have it answered again") from error

"""Recorded checkpoints with something changed, and comparisons of what loads."""

import contextlib
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from specdec.checkpoints.weights import named_tensors
from specdec.errors import CheckpointError
from tests.parity.recordings import Recording, write_checkpoint

ABSENT = object()


def changed(original, changes):
    return {key: value for key, value in (original | changes).items() if value is not ABSENT}


def write(folder, name, tensors=(), **config):
    """Writes a recording's checkpoint, with these tensors and config keys replaced or ABSENT."""
    recording = Recording.load(name)
    tensors = changed(recording.tensors(), dict(tensors))
    return write_checkpoint(folder, changed(recording.config, config), tensors)


def shard(folder, name, home):
    """Writes a checkpoint in several files; `home` gives each tensor's."""
    stored = Recording.load(name).tensors()
    (write(folder, name) / "model.safetensors").unlink()
    homes = {key: home(key) for key in stored}
    for file in set(homes.values()):
        save_file({key: stored[key] for key in stored if homes[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def assert_same_weights(a, b):
    ours, theirs = named_tensors(a), named_tensors(b)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name], err_msg=name, strict=True)


@contextlib.contextmanager
def no_compilation():
    compiled = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled


@contextlib.contextmanager
def refused(*words):
    """Expects a CheckpointError that has these words in it, before anything is compiled."""
    with no_compilation(), pytest.raises(CheckpointError) as caught:
        yield
    for word in words:
        assert word in str(caught.value)

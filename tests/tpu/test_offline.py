"""libtpu is loaded only with the variables that keep it off the network."""

from unittest import mock

import pytest

from tests.tpu import compiler


@pytest.mark.parametrize("missing", compiler.OFFLINE)
def test_refuses_to_load_libtpu(monkeypatch, missing):
    for name, value in compiler.OFFLINE.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv(missing)
    monkeypatch.setattr(compiler, "_devices", loader := mock.Mock())
    with pytest.raises(RuntimeError, match=missing):
        compiler.four_chips("v5e")
    assert not loader.mock_calls

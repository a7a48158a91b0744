"""The one place that decides whether the tests that need a model from the Hub can run."""

from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

# Spelt out and fetched without specdec, so that a fault of specdec's cannot pass for a refusal.
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"


def fetched(model):
    """A model's folder in the Hub's cache. Skips the test if it cannot be fetched."""
    try:
        folder = huggingface_hub.snapshot_download(
            model, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns=["*/*"]
        )
    except Exception as error:  # the HTTP client's own errors come through, and it varies
        answer = " ".join(str(error.__cause__ or error).split())
        pytest.skip(f"{model} could not be fetched: {answer}")
    return Path(folder)


@pytest.fixture(scope="session")
def smollm2():
    return fetched(SMOLLM2)


@pytest.fixture(scope="session")
def gpt2():
    return fetched(GPT2), fetched(DISTILGPT2)


@pytest.fixture(autouse=True)
def _no_hub_unless_asked(request, monkeypatch, tmp_path_factory):
    """A test that forgets its model fails at once, and not on the day that the Hub refuses."""
    if {"smollm2", "gpt2"}.isdisjoint(request.fixturenames):
        empty = str(tmp_path_factory.getbasetemp() / "no-models")
        for name, value in {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": empty}.items():
            monkeypatch.setenv(name, str(value))
            monkeypatch.setattr(constants, name, value)

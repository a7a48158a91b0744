"""What the recording scripts share. They run under torch; see README.md beside this file."""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from tests.parity.recordings import Recording

VOCAB = 67
PROMPT_LENGTH = 11
NEW_TOKENS = 14
DEPTH = 3


def library(name):
    return f"{name} {version(name)}"


def prompt(length):
    return np.random.RandomState(1).randint(3, VOCAB, length)


def saved_form(model):
    """The config, and the tensor names and shapes, that `model.save_pretrained` writes."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with safe_open(Path(folder, "model.safetensors"), "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in sorted(file.keys())}
        return json.loads(Path(folder, "config.json").read_text()), shapes


def load(recording, loader=AutoModelForCausalLM, **options):
    """Reads a recording's checkpoint with the other library's own loader."""
    with tempfile.TemporaryDirectory() as folder:
        return loader.from_pretrained(recording.write(folder), **options).float().eval()


def load_target(name):
    return load(Recording.load(name), attn_implementation="eager")


@torch.no_grad()
def draft_everywhere(target, draft):
    """Decodes greedily and drafts from every position, so a test may accept any count a round.

    `draft(tokens, states)` gets the committed tokens, whose last is the anchor, and the target's
    hidden states for all but the anchor. It returns logits [depth, vocabulary] along its own
    greedy chain. Entry i of `draft_logits` is the draft made when i + 1 new tokens exist.
    """
    tokens = torch.tensor(prompt(PROMPT_LENGTH))[None]
    logits = []
    for _ in range(NEW_TOKENS):
        output = target(tokens, output_hidden_states=True, use_cache=False)
        tokens = torch.cat([tokens, output.logits[:, -1:].argmax(-1)], dim=1)
        logits.append(draft(tokens, output.hidden_states))
    return {"tokens": tokens[0].numpy(), "draft_logits": torch.stack(logits).numpy()}


def chain(forward, head, tokens, hidden):
    """Drafts with no cache, by feeding `forward(tokens, hidden)` its own last output."""
    tokens, logits = tokens[:, 1:], []
    for _ in range(DEPTH):
        last = forward(tokens, hidden)[:, -1:]
        logits.append(head(last)[0, 0])
        tokens = torch.cat([tokens, logits[-1].argmax().view(1, 1)], dim=1)
        hidden = torch.cat([hidden, last], dim=1)
    return torch.stack(logits)

"""Loads what `tests.parity.export` saved in the other libraries, and compares their logits.

The expected values are the ones that those libraries gave for their own checkpoints. Each
environment checks the libraries that it has.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.parity.record import common
from tests.parity.recordings import DRAFTERS, TARGETS, Recording


def transformers_logits(root, recording):
    model = AutoModelForCausalLM.from_pretrained(root / recording.name).eval()
    with torch.no_grad():
        return model(torch.tensor(recording.arrays["inputs"])[None]).logits[0].numpy()


def dflash_logits(root, recording):
    from tests.parity.record.zlab_dflash import drafter, model_class

    target = common.load_target(recording.facts["target"])
    model = model_class(recording.name).from_pretrained(root / recording.name).eval()
    return common.draft_everywhere(target, drafter(model, target))["draft_logits"]


def speculators_logits(root, recording):
    from tests.parity.record.redhat_speculators import drafter, load

    target = common.load_target(recording.facts["target"])
    draft = drafter(load(root / recording.name, root / recording.facts["target"]))
    return common.draft_everywhere(target, draft)["draft_logits"]


if __name__ == "__main__":
    if find_spec("speculators"):
        checks = {"speculators": speculators_logits}
    else:
        checks = {"transformers": transformers_logits, "dflash": dflash_logits}
    for recording in map(Recording.load, TARGETS + DRAFTERS):
        library = recording.facts["library"]
        if check := checks.get(library.split()[0]):
            expected = recording.arrays["logits" if recording.name in TARGETS else "draft_logits"]
            logits = check(Path(sys.argv[1]), recording)
            np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4, err_msg=recording.name)
            print(f"{recording.name}: the same in {library}")

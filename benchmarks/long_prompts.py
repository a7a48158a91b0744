"""The prefill of 81,920 tokens on an H100, by a few MLA layers with RANDOM WEIGHTS.

    python -m benchmarks.long_prompts [--output FILE]

`dense` is the first 8 layers of DeepSeek-V2-Lite. `sparse` is 4 layers with GLM-5.2's attention, an
indexer in each, and MLPs 1,024 wide.
"""

import argparse
import dataclasses
from functools import partial
from pathlib import Path

from benchmarks import glm, rounds
from benchmarks.shapes import MODELS
from benchmarks.turns import Work, finish, take_turns
from specdec.families import registry
from specdec.families.keys.json_config import JsonConfig


def jobs() -> Work:
    lite = MODELS["deepseek-v2-lite"]
    dense = dataclasses.replace(lite, layers=lite.layers[:8], max_length=2 * glm.CONTEXT)
    keys = {"num_hidden_layers": 4, "first_k_dense_replace": 4, "intermediate_size": 1024}
    keys = glm.CONFIG | keys | {"index_topk_freq": 1}
    sparse = registry.read_target(JsonConfig(keys), tied=False, eos_ids=())
    models = {"dense": dense, "sparse": sparse}
    return {name: partial(rounds.time_prefill, x, glm.CONTEXT) for name, x in models.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, help="write the figures here as JSON")
    finish(work := jobs(), take_turns(work), parser.parse_args().output)


if __name__ == "__main__":
    main()

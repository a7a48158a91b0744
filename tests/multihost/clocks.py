"""`clocks.py ADDRESS PROCESS` prints the draft lengths that "auto" chose under a made-up clock.

To process 0 every call takes as long. To process 1, each with drafts takes far longer.
"""

import json
import sys
from types import SimpleNamespace

import jax
import numpy as np

import specdec
from specdec.engine import runner
from specdec.testing.policies import Markov

address, process = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 1)
jax.distributed.initialize(
    address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
)
target, drafter = Markov(np.eye(2)), specdec.ModelDrafter(Markov(np.eye(2)))
options = {"draft_tokens": "auto", "batch_size": 1, "rounds_per_call": 1, "greedy_only": True}
engine = specdec.Engine(target, drafter, mesh=specdec.make_mesh(tp=2), **options)
decode, clock = engine._runner._decode, SimpleNamespace(now=0.0)


def slowed(*arguments):
    clock.now += 1 + 10 * process * arguments[-1].draft_tokens
    return decode(*arguments)


engine._runner._decode, runner.time = slowed, SimpleNamespace(perf_counter=lambda: clock.now)
results = engine.generate([[0]] * 3, max_new_tokens=50)
print(json.dumps([len(one.drafted) for result in results for one in result.trace]))

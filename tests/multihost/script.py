"""What every process runs: `script.py FOLDER [ADDRESS PROCESS]`. It prints one line of JSON."""

import json
import sys
from unittest import mock

import jax
import numpy as np

import specdec
from specdec import train


def loaded(folder, **options):
    """An engine, and the share that this process read of each array that it loaded onto a mesh."""
    make, read = jax.make_array_from_callback, []

    def counting(shape, sharding, callback):
        read.append(touched := np.zeros(shape, bool))

        def marking(index):
            touched[index] = True
            return callback(index)

        return make(shape, sharding, marking)

    with mock.patch.object(jax, "make_array_from_callback", counting):
        engine = specdec.Engine.from_pretrained(folder, "mtp", **options)
    return engine, {touched.shape: touched.mean() for touched in read}


def generate(folder, **axes):
    mesh = specdec.make_mesh(**axes) if jax.process_count() > 1 else None
    options = {"page_size": 4, "batch_size": 4, "draft_tokens": 2, "prefill_tokens": 8}
    engine, read = loaded(folder, mesh=mesh, **options)
    # Rows end at different times, and the last request leaves one data shard empty.
    params = [specdec.SamplingParams(max_new_tokens=n, temperature=n % 2) for n in (3, 12, 7)]
    results = engine.generate([[1, 2, 3, 4, 5, 0, 1, 2, 3], [2], [4, 4, 1]], params)
    results += engine.generate([[5, 1]], max_new_tokens=6)
    dense, sparse = engine.target.layers
    weights = dense.mlp.up_proj.weight, dense.self_attn.o_proj.weight, sparse.mlp.experts.up_proj
    rounds = [[r.token_ids, [[one.drafted, one.accepted] for one in r.trace]] for r in results]
    return {"results": rounds, "read": [read.get(weight.shape) for weight in weights]}


def fit(folder):
    rows = np.random.default_rng(0).integers(0, 6, (16, 20))
    examples = [train.Example.of(row[:4], row[4:]) for row in rows]
    recipe = train.Recipe(method="mtp", steps=4, batch_size=4, length=32, draft_tokens=2)
    drafter, reports = train.fit(specdec.load_target(folder), examples, recipe, held_back=0)
    weights = np.concatenate([np.ravel(x)[:8] for x in jax.tree.leaves(drafter)])
    return {"loss": reports[-1].loss, "weights": weights.tolist()}


if __name__ == "__main__":
    folder, *cluster = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2 if cluster else 1)
    if cluster:
        jax.distributed.initialize(
            cluster[0],
            num_processes=2,
            process_id=int(cluster[1]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=cluster[0],
        )
    # Across the processes run first the requests, then positions and weights, then weights.
    meshes = [{"dp": 2, "cp": 2}, {"cp": 2, "tp": 2}, {"cp": 4}, {"tp": 4}] if cluster else [{}]
    print(json.dumps({"runs": [generate(folder, **axes) for axes in meshes], "fit": fit(folder)}))

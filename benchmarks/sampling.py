"""What choosing drafts and verifying them costs a round, on RANDOM LOGITS and with no model.

    python -m benchmarks.sampling --vocab 151936 --batch 1 16

The logits are a shuffled Zipf law, so that top-p's nucleus is narrow in most rows and wide in some.
"""

import argparse
import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.rounds import seconds
from specdec import Draft, Policy, SamplingParams, Trial, loops
from specdec.policy.sampling import sample_draft
from specdec.policy.settings import Settings
from specdec.policy.verify import verify
from specdec.round.compiling import GPU_OPTIONS
from specdec.testing import tiny_target

ROUNDS = 8
KINDS = {
    "greedy": SamplingParams(),
    "temperature": SamplingParams(temperature=1),
    "top_k_and_top_p": SamplingParams(temperature=1, top_k=50, top_p=0.9),
    "top_p": SamplingParams(temperature=1, top_p=0.9),
}


@partial(jax.jit, compiler_options=GPU_OPTIONS)
def rounds(target: jax.Array, drafter: jax.Array, settings: Settings) -> jax.Array:
    """Drafts are chosen one by one, as EAGLE's are."""
    batch, drafts, _ = drafter.shape

    def one_round(_: jax.Array, lengths: jax.Array) -> jax.Array:
        # Tied to the round, or the compiler would hoist most of the work out of the loop.
        p, q, lengths = jax.lax.optimization_barrier((target, drafter, lengths))

        def draft_one(_: None, index: jax.Array) -> tuple[None, tuple[jax.Array, jax.Array]]:
            token, logits = sample_draft(q[:, index, None], settings, lengths[:, None] + 1 + index)
            return None, (token[:, 0], logits[:, 0])

        draft = Draft.chain(*loops.scan(draft_one, None, jnp.arange(drafts))[1])
        verdict = verify(
            Policy(), Trial(draft, jnp.zeros((batch, 1), int), lengths, settings), p, drafts
        )
        return lengths + 1 + verdict.tokens.sum(axis=1) % 2

    return jax.lax.fori_loop(0, ROUNDS, one_round, jnp.zeros(batch, int))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vocab", type=int, default=49_152)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--drafts", type=int, default=5)
    args = parser.parse_args()

    rng, config = np.random.default_rng(0), tiny_target(vocab_size=args.vocab, layers=1).config
    for batch in args.batch:
        exponents = rng.uniform(1.2, 3, (batch, args.drafts + 1, 1))
        target = rng.permuted(-exponents * np.log(np.arange(1, args.vocab + 1)), axis=-1)
        drafter = rng.normal(target[:, :-1], 0.5)
        logits, figures = [jnp.asarray(x, jnp.float32) for x in (target, drafter)], {}
        for name, params in KINDS.items():
            settings = jax.device_put(Settings.stack([Settings.of([0], params, config, 2)] * batch))
            figures[f"{name}_us"] = round(
                1e6 * seconds(partial(rounds, *logits, settings)) / ROUNDS
            )
        print(json.dumps({"batch": batch} | figures), flush=True)


if __name__ == "__main__":
    main()

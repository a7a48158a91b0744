"""A drafter with 8- or 4-bit weights. Verification keeps the output the target's all the same."""

import jax
import jax.numpy as jnp
from flax import nnx

from pallas_kernels.backends import compute_capability
from pallas_kernels.rounding import Scheme
from specdec.drafters.base import Drafter
from specdec.drafters.blockwise import Blockwise
from specdec.drafters.head import NeuralDrafter
from specdec.drafters.recurrent import RecurrentDrafter
from specdec.families.target import Target
from specdec.layers.linear import Linear
from specdec.layers.moe import PerExpert
from specdec.layers.quantization import quantized
from specdec.parallel.matrices import is_quantized

_LEAST_WEIGHTS = 2**26
"""Below this, a draft takes more time to launch its kernels than to read its weights."""


def rounded_drafter[D: Drafter](drafter: D, target: Target, scheme: Scheme) -> D:
    """A quantised copy, with its own of a borrowed head: that is most of what a draft reads."""
    drafter, head = jax.tree.map(lambda x: x, drafter), target.head
    for module in _modules(drafter, NeuralDrafter):
        if module.head(target) is head and not is_quantized(head):
            module.lm_head = nnx.data(Linear.of(head))
    return quantized(drafter, scheme)


def gains_by_rounding(drafter: Drafter, target: Target) -> bool:
    """Whether it drafts a chain token by token on a Hopper card, and mostly waits for weights."""
    if compute_capability() != (9, 0) or target.dtype != jnp.bfloat16:
        return False
    if not isinstance(drafter, RecurrentDrafter) or isinstance(drafter, Blockwise):
        return False
    weights = [drafter.head(target), *(x.weight[...] for x in _modules(drafter, Linear))]
    plain = {id(weight): weight.size for weight in weights if not is_quantized(weight)}
    return sum(plain.values()) >= _LEAST_WEIGHTS and not _modules(drafter, PerExpert)


def _modules[T](drafter: Drafter, kind: type[T]) -> list[T]:
    return [node for _, node in nnx.iter_graph(drafter) if isinstance(node, kind)]

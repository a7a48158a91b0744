"""A drafter with 8- or 4-bit weights. Verification keeps the output the target's all the same."""

import jax
from flax import nnx

from pallas_kernels.rounding import Scheme
from specdec.drafters.base import Drafter
from specdec.drafters.head import NeuralDrafter
from specdec.families.target import Target
from specdec.layers.linear import Linear
from specdec.layers.quantization import quantized
from specdec.parallel.matrices import is_quantized


def rounded_drafter[D: Drafter](drafter: D, target: Target, scheme: Scheme) -> D:
    """A quantised copy, with its own of a borrowed head: that is most of what a draft reads."""
    drafter, head = jax.tree.map(lambda x: x, drafter), target.head
    neural = [x for _, x in nnx.iter_graph(drafter) if isinstance(x, NeuralDrafter)]
    for module in neural:
        if module.head(target) is head and not is_quantized(head):
            module.lm_head = nnx.data(Linear.of(head))
    return quantized(drafter, scheme)

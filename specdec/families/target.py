"""The target protocol.

A target turns tokens into states, and reaches earlier tokens only through a `View`. So batching,
paging, ranks, prefix reuse, trees, hand-off and training are not its concern.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.errors import SpecdecError
from specdec.layers.config import GQAConfig, LayerConfig, MLPConfig, RopeConfig
from specdec.layers.linear import project
from specdec.memory.declared import LayerSpec, Remembering
from specdec.memory.dense import DenseView
from specdec.memory.kind import Caches
from specdec.memory.view import View

FINAL = -1
"""The tap after the final norm. Any other tap j is the residual stream after j layers."""

type Hidden = Float[Array, "batch rows hidden"]


@dataclass(frozen=True, kw_only=True)
class TargetConfig:
    """What others need to know of a target.

    Attributes:
        family: Its name in reports, hand-offs and exported drafters.
        hidden: The width of its states.
        depth: Its layers, after each of which a drafter may tap it.
        max_length: The most tokens that it can take.
        eos_ids: The tokens that end its output.

    >>> TargetConfig(family="mine", vocab_size=100, hidden=64, depth=2, max_length=512).eos_ids
    ()
    """

    family: str
    vocab_size: int
    hidden: int
    depth: int
    max_length: int
    eos_ids: tuple[int, ...] = ()

    @property
    def draft_layer(self) -> LayerConfig:
        """The shape of a new drafter's layers: Llama's, which every published format can hold."""
        return llama_layer(self.hidden, RopeConfig(), 3 * self.hidden)

    @property
    def mtp_layer(self) -> LayerConfig:
        """The shape of an MTP layer."""
        return self.draft_layer

    @property
    def layer_settings(self) -> Any:
        """What changes the computation without showing in a weight. It enters the fingerprint."""
        return ()


def llama_layer(hidden: int, rope: RopeConfig, mlp_width: int) -> LayerConfig:
    width = min(hidden // 8 * 2, 128)
    heads = hidden // width
    kv_heads = heads // 4 if heads % 4 == 0 else heads
    attention = GQAConfig(heads=heads, kv_heads=kv_heads, head_dim=width, rope=rope)
    return LayerConfig(hidden=hidden, attention=attention, mlp=MLPConfig(width=mlp_width))


class Output(NamedTuple):
    hidden: Hidden
    """After the final norm."""
    features: tuple[Hidden, ...]
    """One for each tap."""


class Target(Remembering):
    """The base of every target. Give it `embed_tokens`, `forward` and `head`.

    >>> from specdec.testing import tiny_target
    >>> target = tiny_target("gpt2")
    >>> target.logits(target.uncached(jnp.array([[1, 2, 3]])).hidden).shape
    (1, 3, 67)
    """

    config: TargetConfig
    embed_tokens: Callable[[Int[Array, "..."]], Float[Array, "... hidden"]]
    """Tokens' own vectors, whatever their positions. Drafters borrow it."""
    supports_shared_draft_layers = True
    """Whether a drafter's cache may use this model's page ids. If not, it gets its own pool."""

    def __init__(self, config: TargetConfig, cache_spec: Sequence[LayerSpec]):
        super().__init__(cache_spec)
        self.config = config

    def forward(
        self, tokens: Int[Array, "batch rows"], view: View, caches: Caches
    ) -> tuple[Sequence[Hidden], Sequence[Any]]:
        """Returns the states, and each layer's cache as the view returned it.

        The states are the stream before the first layer and after each, then what the head reads.
        """
        raise NotImplementedError

    @property
    def head(self) -> Float[Array, "vocab hidden"]:
        """The output matrix. Drafters borrow it."""
        raise NotImplementedError

    def logits(self, hidden: Float[Array, "... hidden"]) -> Float[Array, "... vocab"]:
        """In float32."""
        return project(hidden, self.head, jnp.float32)

    @property
    def dtype(self) -> jnp.dtype:
        """The type of its states and of its cache."""
        return self.head.dtype

    def __call__(
        self, tokens: Int[Array, "batch rows"], view: View, caches: Caches, taps: Sequence[int] = ()
    ) -> tuple[Output, Caches]:
        states, written = self.forward(tokens, view, caches)
        if (len(states), len(written)) != (wanted := (self.config.depth + 2, len(caches))):
            raise SpecdecError(
                f"forward must return depth + 2 states and a cache for each declared layer, "
                f"{wanted}, but it returned {len(states), len(written)}"
            )
        return Output(states[FINAL], tuple(states[tap] for tap in taps)), tuple(written)

    def uncached(self, tokens: Int[Array, "batch rows"], taps: Sequence[int] = ()) -> Output:
        """Runs whole sequences with no cache."""
        return self(tokens, DenseView.over(tokens.shape[1]), self.empty_caches(), taps)[0]

"""What `rotate_and_store` does to a head."""

import dataclasses

import jax
from jaxtyping import Array, Float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Turns:
    """Each row's float32 angles, for a head's first `2 * pairs` channels. The rest are kept.

    A pair's channels are `pairs` apart, or neighbours if `interleaved`. They always end up apart.
    """

    cos: Float[Array, "rows pairs"]
    sin: Float[Array, "rows pairs"]
    interleaved: bool = dataclasses.field(default=False, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadNorms:
    """The weights of two RMS norms over a head, to each of which `offset` is added."""

    queries: Float[Array, " width"]
    keys: Float[Array, " width"]
    eps: float = dataclasses.field(metadata={"static": True})
    offset: float = dataclasses.field(default=0.0, metadata={"static": True})

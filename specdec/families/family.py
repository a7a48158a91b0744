"""What the file of a model family says: its config's keys, its tensors' names and its layers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from flax import nnx
from jax.typing import DTypeLike

from specdec.families.keys.json_config import JsonConfig
from specdec.families.target import Target, TargetConfig

HEAD = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type` of transformers. The module of that name holds it as `FAMILY`.

    A weight's tensor is named by its attributes, joined by dots.

    Attributes:
        keys: Those that `read` uses or knows to be harmless. Any other is reported.
        aliases: Other values of `model_type` for the very same model.
        wrappers: Those of the multimodal models that hold it as their `text_config`.
        defaults: Those of transformers' config class. Sizes have none: a config must state them.
        prefix: Comes before every tensor's name but the head's, unless a bare model was saved.
        embedding: The weight that a tied head is.
        derived: Matches the tensors that old checkpoints store though the config determines them.
        transposed: Matches the matrices that are stored as `[in, out]`.
        stacks_experts: Whether transformers reads its routed experts only if they are stacked.
        mtp_apart: Whether its MTP layer is stored under `mtp.`, and not as one more layer.
    """

    architecture: str
    keys: Collection[str]
    aliases: tuple[str, ...] = ()
    wrappers: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = "model."
    embedding: str = "embed_tokens.weight"
    derived: str = r".*rotary_emb\.inv_freq"
    transposed: str = "$^"
    stacks_experts: bool = False
    mtp_apart: bool = False

    def read(self, config: JsonConfig, **known: Any) -> TargetConfig:
        """`config` has the defaults. `known` are `family`, `vocab_size`, `eos_ids` and `tied`."""
        raise NotImplementedError

    def write(self, config: Any) -> dict[str, Any]:
        """The keys that `read` turns into `config`."""
        raise NotImplementedError

    def build(self, config: Any, *, rngs: nnx.Rngs, dtype: DTypeLike) -> Target:
        raise NotImplementedError

    def unused(self, config: Any) -> str:
        """Matches the tensors that a checkpoint of this model may hold for nothing."""
        return self.derived + r"|mtp\..*" * self.mtp_apart

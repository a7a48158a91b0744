"""What every drafter format needs while it is read: the files, the target, and a log."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from specdec.checkpoints.tensors import Tensor
from specdec.families.keys.gqa import FULL
from specdec.families.keys.json_config import JsonConfig
from specdec.families.registry import DECODERS, read_layers
from specdec.families.target import FINAL, TargetConfig
from specdec.layers.config import LayerConfig

SECTIONS = ("transformer_layer_config", "eagle_config", "dflash_config")
EAGLE_IDS = "eagle_aux_hidden_state_layer_ids"
"""It counts layers in one way inside `eagle_config` and in another outside."""
TORCHSPEC_DEPTH = "target_num_hidden_layers"


def flattened(config: JsonConfig) -> JsonConfig:
    """Formats nest the same keys in different places. A nested key wins."""
    values = dict(config.values)
    for section in map(config.section, SECTIONS):
        nested = {k: x for k, x in section.values.items() if k != EAGLE_IDS}
        # A null must not hide an outer value, yet it means something as q_lora_rank.
        values |= {k: x for k, x in nested.items() if x is not None or k not in values}
    return JsonConfig(values, config.where)


@dataclass
class Reading:
    config: JsonConfig
    tensors: dict[str, Tensor]
    """Empty while only the config is checked."""
    target: TargetConfig
    taps: tuple[int, ...] | None = None
    """Overrides the format's."""
    notes: list[str] = field(default_factory=list)

    @property
    def architecture(self) -> str:
        return (*self.config.texts("architectures", ()), "")[0]

    @property
    def is_speculators(self) -> bool:
        return "speculators_model_type" in self.config

    def expect(self, what: str, wanted: object, found: object) -> None:
        if wanted != found:
            raise self.config.error(
                f"this drafter was made for another target: one whose {what} is {wanted}, "
                f"not {found}"
            )

    def layers(self, family: str) -> tuple[LayerConfig, ...]:
        """The decoder layers: of the format's `family`, unless specdec saved another."""
        family = self.config.section("specdec").choice("family", family, *DECODERS)
        # Trainers copy the target's config, and leave its list as long as the target.
        copied = set(self.config.texts("layer_types", ())) == {FULL}
        kinds = {"layer_types": [FULL] * self.config.size("num_hidden_layers")} if copied else {}
        return read_layers(self.config.under(kinds), family)

    def target_hidden(self) -> int:
        hidden = self.config.size("target_hidden_size", self.config.size("hidden_size"))
        self.expect("hidden size", hidden, self.target.hidden)
        return hidden

    def layer_outputs(self, key: str) -> list[int]:
        """Taps that are given as the layers whose outputs they are; -1 is the embedding."""
        # These formats index transformers' hidden_states, whose last entry is already normed.
        taps = [layer + 1 for layer in self.config.counts(key, least=-1)]
        return [FINAL if tap == self.target.depth else tap for tap in taps]

    def choose_taps(self, stated: Sequence[int], reason: str) -> tuple[int, ...]:
        depth = self.target.depth
        # TorchSpec has its own key for the depth, and counts the taps in num_target_layers.
        recorded = self.config.size("num_target_layers", depth)
        self.expect("number of layers", self.config.size(TORCHSPEC_DEPTH, recorded), depth)
        taps = tuple(stated) if self.taps is None else self.taps
        if not taps or not all(type(tap) is int and FINAL <= tap <= depth for tap in taps):
            cause = "taps is wrong" if self.taps is not None else "it was made for another target"
            raise self.config.error(
                f"the drafter would tap {list(taps)}, but the target has {depth} layers: {cause}"
            )
        if len(taps) != len(stated):
            raise self.config.error(f"the drafter takes {len(stated)} taps, not {len(taps)}")
        named = ", ".join("the final norm" if tap == FINAL else str(tap) for tap in taps)
        reason = reason if self.taps is None else "overriding the format's"
        self.notes.append(f"taps the target after layers {named} ({reason})")
        return taps

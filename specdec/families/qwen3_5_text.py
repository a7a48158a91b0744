"""The dense hybrids of Qwen3.5 to 3.8."""

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import hybrid, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers


def layers(config: JsonConfig) -> Layers:
    return hybrid.read(config, mlp.read_dense(config))


FAMILY = DecoderFamily(
    architecture="Qwen3_5ForCausalLM",
    wrappers=("qwen3_5",),
    layers=layers,
    spell=hybrid.write,
    keys=hybrid.KEYS,
    defaults=hybrid.DEFAULTS,
    mtp_apart=True,
)

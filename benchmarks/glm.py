"""GLM-5.2's shapes, with no weights: the whole model, or the part that one of several ranks has."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from pallas_kernels import quantize
from specdec.drafters.head import VocabConfig
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.families import registry
from specdec.families.decoder import Transformer
from specdec.families.keys.json_config import JsonConfig
from specdec.layers.quantization import matrices

RANKS, CONTEXT, DRAFTS = 8, 81_920, 5

CONFIG: dict[str, Any] = {
    **{"model_type": "glm_moe_dsa", "num_hidden_layers": 78, "max_position_embeddings": 2**20},
    **{"vocab_size": 154_880, "hidden_size": 6144, "intermediate_size": 12_288},
    **{"num_attention_heads": 64, "q_lora_rank": 2048, "kv_lora_rank": 512},
    **{"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256},
    **{"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048},
    **{"index_topk_freq": 4, "index_skip_topk_offset": 3},
    **{"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
    **{"n_group": 1, "topk_group": 1},
}
_SPLIT = "vocab_size", "intermediate_size", "num_attention_heads", "moe_intermediate_size"


def one_ranks(keys: dict[str, Any], ranks: int) -> dict[str, Any]:
    """The config of a model whose matrices are one rank's slices."""
    return keys | {name: keys[name] // ranks for name in _SPLIT}


def abstract_models(keys: dict[str, Any]) -> tuple[Transformer, MTP]:
    """The target's routed experts are NVFP4. All else, and the whole MTP layer, is bfloat16."""
    config = registry.read_target(JsonConfig(keys), tied=False, eos_ids=())
    mtp = MTPConfig(
        layer=config.mtp_layer, vocab=VocabConfig(size=config.vocab_size), index_share=True
    )

    def build() -> tuple[Any, MTP]:
        options: dict[str, Any] = {"rngs": nnx.Rngs(0), "dtype": jnp.bfloat16}
        return registry.FAMILIES[config.family].build(config, **options), MTP(mtp, **options)

    target, drafter = jax.eval_shape(build)
    nvfp4 = partial(quantize, scheme="nvfp4")
    for path, weight in matrices(target).items():
        if ".experts." in path:
            weight.set_value(jax.eval_shape(nvfp4, weight.get_value()))
    return target, drafter

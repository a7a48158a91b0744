"""Keys that nothing reads. One of them may be the switch that makes a checkpoint another model."""

import json
import re
import warnings
from collections.abc import Collection
from typing import Any

from specdec.families.keys.json_config import JsonConfig

_RECORDS = r"""
    _.* | .*_version | .*name_or_path | .*dtype | architectures | auto_map | model_type | specdec
    | tokenizer_class | transformers\.js_config | unsloth.* | is_llama_config | id2label | label2id
    | task_specific_params | finetuning_task | problem_type | model_max_length | .*seq(uence)?_len.*
"""
_TRAINING = r"""
    .*dropout.* | .*_pdrop | initializer_.* | .*loss.* | .*grad.* | train.* | freeze.* | seq_aux
    | num_anchors | max_anchors | confidence_head_alpha | ttt_.*
"""
_RUNNING = r"""
    use_cache | pretraining_tp | ep_size | .*flash.* | .*_implementation | attention_backend
    | .*fp32.* | use_bfloat16 | output_(attentions|hidden_states|router_logits|scores|past)
    | return_dict.* | torchscript | chunk_size_feed_forward | is_decoder | cache_implementation
"""
_GENERATION = r"""
    (forced_)?(bos|eos|pad|unk|sep|decoder_start)_token_ids? | (min|max)_(length|new_tokens)
    | do_sample | temperature | top_[kp] | typical_p | .*_penalty | num_(beam.*|return_sequences)
    | early_stopping | .*no_repeat_ngram_size | .*suppress_tokens | remove_invalid_values
"""
_HARMLESS = re.compile("|".join([_RECORDS, _TRAINING, _RUNNING, _GENERATION]), re.VERBOSE)
_OFF = {"add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder", "use_mrope", "bias"}
"""Switches that ordinary configs state as false."""
_ARITHMETIC = re.compile(
    r"""
    rope | rotary | alibi | position | theta | norm | scal | multipl | cap(ping)?$ | softcap | clip
    | clamp | window | swa | sink | causal | bidirect | attn | attention | activation | _act$
    | swiglu | residual | logit | mup | quant | compress
    """,
    re.VERBOSE,
)


def check_keys(config: JsonConfig, known: Collection[str], suspect: Collection[str] = ()) -> None:
    """Refuses an unknown key that switches arithmetic on, and warns of any other unknown one.

    Args:
        suspect: Keys that count as arithmetic whatever they are called.
    """
    unknown = {
        key: value
        for key, value in config.values.items()
        if key not in known
        and value not in (None, "", [], {})
        and not _HARMLESS.fullmatch(key)
        and not (key in _OFF and value is False)
    }
    for key, value in unknown.items():
        if (key in suspect or _ARITHMETIC.search(key)) and not _is_neutral(value):
            raise config.error(
                f"{json.dumps(key)[1:-1]} = {json.dumps(value)[:80]} is not supported, and could "
                "change what the model computes; if it does not, remove it from the config"
            )
    if unknown:
        message = f"{config.where}: specdec does not know and so ignores {sorted(unknown)}"
        warnings.warn(message, stacklevel=1)


def _is_neutral(value: Any) -> bool:
    return value == 0 or (value == 1 and value is not True)

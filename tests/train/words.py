"""A tokenizer whose tokens are whole words, so that tests can write out what they expect."""

import tokenizers

from specdec.text.tokenizer import Tokenizer

WORDS = [
    "<s>",
    "<end>",
    "<unk>",
    "<system>",
    "<user>",
    "<assistant>",
    "<nl>",
    "<think>",
    "</think>",
]
WORDS += [*"abcdefghijklmnopqrstuvwxyz"]
END = WORDS.index("<end>")

_TURNS = "<s> {% for m in messages %}<{{ m.role }}> CONTENT <end> <nl> {% endfor %}"
_NEXT = "{% if add_generation_prompt %}<assistant> OPENING{% endif %}"
_OLD_THINKING_DROPPED = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
TEMPLATES = {
    "plain": _TURNS.replace("CONTENT", "{{ m.content }}") + _NEXT.replace("OPENING", ""),
    "thinking on": _TURNS.replace("CONTENT", _OLD_THINKING_DROPPED) + _NEXT.replace("OPENING", ""),
    "thinking off": _TURNS.replace("CONTENT", "{{ m.content }}")
    + _NEXT.replace("OPENING", "<think> </think>"),
}


def tokenizer(template="plain"):
    """It adds a BOS of its own, and its templates have no generation markers."""
    from transformers import PreTrainedTokenizerFast

    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>")
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "<end>", "chat_template": TEMPLATES[template]}
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=core, **special))


def spelled(example):
    """An example's words, the supervised ones with a star."""
    return " ".join("*" * int(learned) + WORDS[i] for i, learned in zip(*example, strict=True))

"""Records transformers' log-likelihoods for GPT-2 in float32, as an evaluation asks for them."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.parity.record import common
from tests.parity.recordings import FIXTURES

MODEL = "openai-community/gpt2"
STORY = (
    "The ferry left the north bank at six, with a cart, two bicycles and a crate of hens aboard. "
    "Fog lay on the water, and the pilot steered by the church bell on the far side. "
)
PAIRS = [
    (STORY + "Nobody on board could", " see"),
    (STORY + "Nobody on board could", " spell the word for café in 日本語."),
    (STORY + "The passengers came from the United", " States"),
    ("", "Once upon a time"),
]
DOCUMENTS = [" ".join(f"Day {day}. {STORY}" for day in (1, 2, 3, 4)), "A short one."]
WINDOWS = 126, 128


def scores(model, ids, count):
    """Of the last `count` ids: their summed log-probability, and whether each is the likeliest."""
    with torch.no_grad():
        rows = model(torch.tensor([ids[:-1]])).logits[0, -count:]
    # torch's float32 sum over 50,257 ids is low by 1e-5 a token, which a long text adds up.
    rows = rows.double().log_softmax(-1)
    wanted = torch.tensor(ids[-count:])
    return rows[range(count), wanted].sum().item(), bool((rows.argmax(-1) == wanted).all())


def rolling(model, ids, window):
    """Each token once, `window` at a time, from `window` inputs or as many as there are."""
    total = 0.0
    for start in range(1, len(ids), window):
        end = min(start + window, len(ids))
        total += scores(model, ids[:end][-window - 1 :], end - start)[0]
    return total


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    start, pairs, documents = [tokenizer.eos_token_id], [], []
    for context, continuation in PAIRS:
        known, rest = tokenizer.encode(context) or start, tokenizer.encode(continuation)
        total, greedy = scores(model, known + rest, len(rest))
        row = {"context": context, "continuation": continuation}
        pairs.append(row | {"total": total, "greedy": greedy})
    for text in DOCUMENTS:
        ids = start + tokenizer.encode(text)
        documents.append({"text": text, "totals": {n: rolling(model, ids, n) for n in WINDOWS}})
    recording = {"library": common.library("transformers"), "model": MODEL}
    recording |= {"pairs": pairs, "documents": documents}
    (FIXTURES / "gpt2_likelihoods.json").write_text(json.dumps(recording) + "\n")

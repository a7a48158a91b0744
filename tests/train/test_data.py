"""From rows to batches: nothing is lost silently, and the right tokens are supervised."""

import itertools
import json

import filelock
import numpy as np
import pytest

from specdec import Engine, SpecdecError
from specdec.testing.tiny import tiny_target
from specdec.train import Answers, Example, answers, batches, read_data
from specdec.train.losses import counted
from tests.train import words

WITH_TOOLS = (
    "<s> {{ tools[0].name if tools }} {% for m in messages %}<{{ m.role }}> "
    "{% if m.reasoning_content %}<think> {{ m.reasoning_content }} </think> {% endif %}"
    "{{ m.content }} {% for call in m.tool_calls %}{{ call.function.name }} {% endfor %}<end> "
    "{% endfor %}{% if add_generation_prompt %}<assistant> "
    "{{ '<think> </think>' if enable_thinking is false }}{% endif %}"
)
STRIPS = words.TEMPLATES["plain"].replace("m.content", "m.content.split('</think>')[-1]")
TEMPLATES = words.TEMPLATES | {
    "tools": WITH_TOOLS,
    "late system": words.TEMPLATES["plain"].replace(
        "in messages", "in messages if m.role != 'system' or add_generation_prompt"
    ),
    "strips thinking": STRIPS,
    "opens thinking": STRIPS.replace("<assistant> {% endif", "<assistant> <think> {% endif"),
}
CALL = {"tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def target():
    return tiny_target(vocab_size=len(words.WORDS), layers=1, eos_ids=(words.END,))


@pytest.fixture
def read(tmp_path, target):
    def read(rows, template="plain", length=64, keep_answers=True, **options):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (path := tmp_path / "data.jsonl").write_text("\n".join(lines))
        tokenizer = words.tokenizer().inner
        tokenizer.chat_template = TEMPLATES.get(template)
        options |= {"length": length, "keep_answers": keep_answers}
        return read_data(path, target.config, tokenizer, **options)

    return read


def chat(*contents, roles=("user", "assistant")):
    turns = zip(itertools.cycle(roles), contents)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def test_every_form_gives_the_same_ids_and_every_row_is_accounted_for(read):
    letters = np.random.default_rng(0).choice(words.WORDS[9:], (2000, 2, 3))
    pairs = [[" ".join(part) for part in pair] for pair in letters]
    texts = [f"<s> <user> {q} <end> <nl> <assistant> {a} <end> <nl>" for q, a in pairs]
    ids = [[words.WORDS.index(word) for word in text.split()] for text in texts]
    mask = [0] * 8 + [1] * 4 + [0]
    forms = {
        "messages": [chat(*pair) for pair in pairs],
        "conversations": [
            {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
            for q, a in pairs
        ],
        "completion": [{"prompt": q, "completion": a} for q, a in pairs],
        "alpaca": [{"instruction": q, "input": "", "output": a} for q, a in pairs],
        "text": [{"text": text} for text in texts],
        "ids": [{"token_ids": row, "loss_mask": mask} for row in ids],
    }
    bad = [chat(), chat("a", roles=["system"]), '{"messages": [', {"token_ids": [1, 99]}]
    for form, rows in forms.items():
        data = read(rows[:5] + bad + rows[5:])
        assert [example.tokens.tolist() for example in data.examples] == ids
        assert form == "text" or all(x.supervised.tolist() == mask for x in data.examples)
        assert (data.kept, [row.line for row in data.skipped]) == (2000, [6, 7, 8, 9])
        causes = ["is empty", "no user message", "not valid JSON", "outside the vocabulary"]
        assert all(c in row.reason for c, row in zip(causes, data.skipped, strict=True))


@pytest.mark.parametrize(
    ("template", "turns", "expected"),
    [
        (
            "plain",
            ["a", "b c", "d", "e"],
            [
                "<s> <user> a <end> <nl> <assistant> *b *c *<end> <nl>"
                " <user> d <end> <nl> <assistant> *e *<end> <nl>"
            ],
        ),
        (
            "thinking on",
            ["a", "<think> x </think> b", "d", "<think> y </think> e"],
            [
                "<s> <user> a <end> <nl> <assistant> *<think> *x *</think> *b *<end> <nl>",
                "<s> <user> a <end> <nl> <assistant> b <end> <nl>"
                " <user> d <end> <nl> <assistant> *<think> *y *</think> *e *<end> <nl>",
            ],
        ),
        (
            "thinking off",
            ["a", "b c", "d", "e"],
            [
                "<s> <user> a <end> <nl> <assistant> <think> </think> *b *c *<end>",
                "<s> <user> a <end> <nl> <assistant> b c <end> <nl>"
                " <user> d <end> <nl> <assistant> <think> </think> *e *<end>",
            ],
        ),
    ],
)
def test_answers_are_supervised_after_the_ids_that_inference_gives(read, template, turns, expected):
    assert [words.spelled(x) for x in read([chat(*turns)], template).examples] == expected


def answered(**answer):
    return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant"} | answer]}


@pytest.mark.parametrize(
    ("template", "row", "ending"),
    [
        ("tools", answered(**CALL), "<assistant> *f *<end>"),
        ("tools", answered(content="b", **CALL) | NO_THINKING, "</think> *b *f *<end>"),
        ("tools", answered(content="b", reasoning_content="x"), "*<think> *x *</think> *b *<end>"),
        ("strips thinking", chat("a", "<think> x </think> b"), "> *<think> *x *</think> *b *<end>"),
        ("opens thinking", chat("a", "<think> x </think> b"), "t> <think> *x *</think> *b *<end>"),
        ("late system", chat("a", "b") | {"system": "s"}, "<assistant> *b *<end>"),
        ("plain", chat("a", "b <end> c"), "*b *<end> *c *<end> <nl>"),
        ("plain", {"prompt": "a", "response": "b"}, "<assistant> *b *<end> <nl>"),
        (
            "plain",
            {"prompt": "<s> <user> a <end> <nl> <assistant>", "completion": " b"},
            "<s> <user> a <end> <nl> <assistant> *b *<end>",
        ),
        (
            "plain",
            {"prompt": chat("a", "b", "c")["messages"], "completion": "d"},
            "b <end> <nl> <user> c <end> <nl> <assistant> *d *<end> <nl>",
        ),
        (
            "plain",
            {"messages": answered(content="b", weight=0)["messages"] + chat("c", "d")["messages"]},
            "b <end> <nl> <user> c <end> <nl> <assistant> *d *<end> <nl>",
        ),
        (None, {"prompt": "a", "completion": " b c"}, "<s> a *b *c *<end>"),
    ],
)
def test_all_that_a_kept_answer_holds_is_learned(read, template, row, ending):
    assert words.spelled(*read([row], template).examples).endswith(ending)


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        ("plain", answered(content="b", **CALL), "leaves out the tool calls of message 2"),
        ("plain", answered(content="b", reasoning_content="x"), "leaves out the reasoning"),
        ("tools", answered(content="b", reasoning_content="x") | NO_THINKING, "no place for"),
        ("plain", {"prompt": "a", "completion": 3}, "completion must be text"),
    ],
)
def test_an_answer_that_would_lose_a_part_is_reported(read, template, row, cause):
    (bad,) = read([chat("a", "b"), row], template).skipped
    assert (bad.line, cause in bad.reason) == (2, True)


def test_an_answer_that_is_cut_at_the_length_is_reported(read):
    rows = [chat("a", "b c"), chat("a", "b " * 20), {"text": "a " * 40}]
    assert read(rows, length=16).shortened == [2]


@pytest.mark.parametrize("where", ["row", "call"])
def test_chat_options_reach_prompts_and_kept_answers_alike(read, where):
    options = {"system": "s", "tools": [{"name": "t"}]} | NO_THINKING
    row, call = (options, {}) if where == "row" else ({}, options)
    rows = [chat("a", "b") | row, {"prompt": "a"} | row, {"text": "a b c"}]
    data = read(rows, "tools", **call)
    prompt = "<s> t <system> s <end> <user> a <end> <assistant> <think> </think>"
    assert list(map(words.spelled, data.examples)) == [f"{prompt} *b *<end>", "*<s> *a *b *c"]
    assert data.prompts == [list(map(words.WORDS.index, prompt.split()))]


def test_drafting_is_trained_from_the_first_token_of_an_answer_to_its_last(read):
    examples = read([chat("a", "b c d")]).examples  # b is token 6, and <end> token 9
    batch = next(batches(examples, batch_size=1, length=12, anchors=4))
    assert batch.anchors.tolist() == [[0, 6, 7, 8]]
    assert counted(batch, 4)[0].sum(axis=1).tolist() == [0, 3, 2, 1]


def test_odd_chats_are_kept_or_skipped_with_a_reason(read):
    greeting = chat("h", "a", "b c", roles=["assistant", "user"])
    data = read([greeting, chat("a " * 20, "b c"), chat("a")], length=16)
    assert words.spelled(*data.examples).endswith("<assistant> *b *c *<end> <nl>")
    assert (len(data.prompts), data.kept, data.skipped[0].line) == (1, 2, 2)
    with pytest.raises(SpecdecError, match=r"nothing to learn from.*line 1: .*first 16"):
        read([chat("a " * 20, "b c")], length=16)


def test_by_default_the_target_is_asked_again(read):
    rows = [
        chat("a", "b"),
        {"prompt": "a"},
        {"turns": ["a", "z"]},
        {"prompt": "a", "completion": 3},
    ]
    data = read(rows, keep_answers=False)
    assert (data.examples, data.prompts) == ([], [words.tokenizer().encode("a")] * 4)


def test_packing_wastes_little_and_serves_every_example_alike():
    sizes = np.random.default_rng(0).integers(3, 60, 500)
    examples = [Example.of([index], [index] * size) for index, size in enumerate(sizes)]
    stream = batches(examples, batch_size=4, length=128, anchors=8)
    taken = list(itertools.islice(stream, 130))  # four epochs and a little
    assert np.mean([batch.positions > 0 for batch in taken]) > 0.92
    seen = np.bincount(np.concatenate([batch.tokens[batch.positions == 1] for batch in taken]))
    assert (len(seen), seen.min() >= 3, seen.max() <= 5) == (500, True, True)
    resumed = batches(examples, batch_size=4, length=128, anchors=8, start=77)
    np.testing.assert_equal(next(resumed), taken[77])


def test_answers_are_the_targets_and_survive_a_stop(target, tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "SHARD", 4)
    prompts = np.random.default_rng(0).integers(9, 30, (12, 5)).tolist()
    source = Answers(target, None, tmp_path, length=32, max_new_tokens=8, batch_size=4)
    engine = Engine(target, batch_size=4, max_length=32)
    monkeypatch.setattr(answers, "Engine", lambda *_, **__: engine)
    examples = source.to(prompts)
    greedy = engine.generate(prompts[::2], max_new_tokens=8)
    for example, prompt, result in zip(examples[::2], prompts[::2], greedy, strict=True):
        np.testing.assert_equal(example, Example.of(prompt, result.token_ids))

    lost, *kept = sorted(tmp_path.glob("*.npz"))
    lost.rename(lost.with_suffix(".partial"))
    written = [path.stat().st_mtime_ns for path in kept]
    with filelock.FileLock(kept[0].with_suffix(".lock")):
        np.testing.assert_equal(source.to(prompts), examples)
    assert [path.stat().st_mtime_ns for path in kept] == written

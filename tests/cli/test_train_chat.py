"""The chat flags of `specdec train`, as far as the prompts that the target is asked."""

import json
from types import SimpleNamespace

import pytest

from specdec import Engine
from specdec.checkpoints import save_target
from specdec.cli import main
from specdec.testing import tiny_target
from specdec.train import Answers, Example
from tests.train import words

FLAGS = "--system", "s", "--chat-template-kwargs", '{"mood": "m"}'


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the command up to its training, and gives the prompts that it had answered."""
    save_target(tiny_target(vocab_size=len(words.WORDS), layers=2), tmp_path / "target")
    tokenizer = words.tokenizer().inner
    tokenizer.chat_template += "{{ mood }}"
    tokenizer.save_pretrained(tmp_path / "target")
    asked, written = [], SimpleNamespace(token_ids=[9], finish_reason="stop")

    def answer(_, prompts, seed):
        asked.extend(" ".join(words.WORDS[token] for token in prompt) for prompt in prompts)
        return [Example.of(prompt, [9, 9]) for prompt in prompts]

    def leave(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "submit", lambda *_: SimpleNamespace(result=lambda: written))
    monkeypatch.setattr(Answers, "_answer", answer)
    monkeypatch.setattr("specdec.train.fit", leave)

    def train(*flags):
        asked.clear()
        paths = "--target", tmp_path / "target", "--out", tmp_path / "out"
        assert main(["train", "--length", "48", *map(str, paths + flags)]) == 130
        return asked

    return train


def test_flags_reach_the_prompts_of_a_file(train, tmp_path, capsys):
    long = {"prompt": "a", "completion": "b " * 50}
    (tmp_path / "rows.json").write_text(json.dumps(["a", long]))
    asked = train("--data", tmp_path / "rows.json", "--keep-answers", *FLAGS)
    assert asked == ["<s> <system> s <end> <nl> <user> a <end> <nl> <assistant> m"]
    assert "1 of them lose the end of an answer" in capsys.readouterr().err


def test_own_prompts_follow_the_flags_and_are_stored_by_them(train):
    assert [prompt[:10] for prompt in train("--own-prompts", 3)] == ["<s> <user>"] * 3
    asked = train("--own-prompts", 3, *FLAGS)
    assert [(prompt[:14], prompt[-1]) for prompt in asked] == [("<s> <system> s", "m")] * 3
    assert train("--own-prompts", 3, *FLAGS) == []

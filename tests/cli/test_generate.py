"""`specdec generate` and `specdec bench` on a tiny checkpoint."""

import io
import json
import re
import subprocess
import sys

import jax
import pytest

from specdec import Engine, SamplingParams
from specdec.checkpoints import save_target
from specdec.cli import main
from specdec.cli.output import harmless
from specdec.engine import loading, metrics
from specdec.engine.loop import Loop
from specdec.testing import tiny_target
from specdec.text.tokenizer import Tokenizer
from tests.helpers import byte_tokenizer, greedy, prompts_of

TARGET = tiny_target(vocab_size=259, layers=1)
TEMPLATE = "<s>{% for m in messages %}{{ m.content }}<end>{% endfor %}"
TEMPLATE += "{{ tools[0].name if tools }}{{ mood }}{{ tone }}"
(LONG,) = prompts_of(70)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "target"
    save_target(TARGET, folder)
    byte_tokenizer(TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture
def run(folder, tmp_path, capsys):
    def run(command, *flags, rows=None):
        if rows is not None:
            (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
            flags += ("--prompts", str(tmp_path / "prompts.jsonl"))
        shared = ["--target", str(folder), "--max-new-tokens", "12", "--batch-size", "1"]
        try:
            code = main([command, *shared, *flags])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def test_json_has_one_object_a_prompt_in_order_for_every_row_form(run):
    rows = [
        {"prompt": "hi"},
        {"messages": [{"role": "user", "content": "hi"}]},
        {"conversations": [{"from": "human", "value": "hi"}]},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "old"}]},
        {"turns": ["hi", "ignored"]},
        {"token_ids": LONG},
        {"token_ids": LONG},
    ]
    code, out, err = run("generate", "--json", "--trace", rows=rows)
    results = [json.loads(line) for line in out.splitlines()]
    chat = byte_tokenizer().encode("hi<end>")
    expected = 5 * [greedy(TARGET, chat, 12)] + 2 * [greedy(TARGET, LONG, 12)]
    assert (code, [result["token_ids"] for result in results]) == (0, expected)
    assert [result["cached_tokens"] for result in results] == [0] * 6 + [64]
    assert "drafter: ngram (auto" in err
    for result in results:
        assert result["finish_reason"] == "length"
        assert result["text"] == byte_tokenizer().decode(
            result["token_ids"], skip_special_tokens=True
        )
        assert result["acceptance_length"] == 11 / len(result["trace"])
        emitted = 1
        for one in result["trace"]:
            assert one["emitted"] == emitted
            assert (
                one["drafted"][: one["accepted"]]
                == result["token_ids"][emitted:][: one["accepted"]]
            )
            emitted += one["accepted"] + 1


def test_one_prompt_is_streamed_and_then_measured(run):
    code, out, _ = run("generate", "hi")
    (expected,) = map(json.loads, run("generate", "hi", "--json")[1].splitlines())
    assert code == 0
    assert out.startswith(harmless(expected["text"]) + "\n12 tokens, acceptance length")
    assert out.endswith("tokens/s\n")


def test_a_seed_decides_sampled_output(run):
    flags = "generate", "hi", "--json", "--temperature", "1", "--top-k", "50", "--top-p", "0.9"
    first, again, other = (run(*flags, "--seed", seed)[1] for seed in "112")
    assert first == again != other


@pytest.mark.parametrize(
    ("flags", "rows", "cause"),
    [
        ([], None, "give a PROMPT"),
        (["hi"], [{"prompt": "hi"}], "not both"),
        (["hi", "--drafter", "mtp"], None, "MTP"),
        (["hi", "--drafter", "./nowhere"], None, "nowhere"),
        (["hi", "--tree", "2", "4"], None, "a tree needs"),
        (["hi", "--memory-budget", str(10**13)], None, "out of memory"),
        ([], [{"prompt": "hi"}, {"token_ids": [259]}], "line 2: .*token id 259"),
        ([], [{"token_ids": [1] * 256}], "too long"),
        ([], [{"prompt": "hi"}, {"question": "hi"}], "line 2"),
    ],
)
def test_bad_input_exits_with_one_message_that_names_the_cause(run, flags, rows, cause):
    code, out, err = run("generate", *flags, rows=rows)
    assert code
    assert (out, len(err.splitlines())) == ("", 1)
    assert re.search(cause, err)


@pytest.mark.parametrize("command", ["generate", "bench"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("hi --draft-tokens 100000", "draft_tokens can be at most"),
        ("hi --draft-tokens 0", "draft_tokens"),
        ("hi --tree 1000 100000", "width can be at most"),
        ("hi --tree 2 4 --drafter ngram", "a tree needs"),
        ("hi --batch-size 400000", "batch_size can be at most"),
        ("hi --cp 100000", "--tp can be at most"),
        ("hi --cp -2 --tp -2", "--cp must be"),
        ("hi --cp 2 --cp-interleave 5", "interleave"),
        ("hi --memory-budget -1", "memory_budget"),
        ("hi --max-new-tokens 0", "max_new_tokens"),
        ("hi --temperature nan", "temperature"),
        ("hi --top-k many", "--top-k"),
        ("hi --stop=", "stop must be"),
        ("hi --target=", "cannot be empty"),
        ("hi --tools nowhere.json", "nowhere.json"),
        ("hi --chat-template-kwargs enable_thinking=false", "kwargs: not valid JSON"),
        ("hi --no-chat --system a", "--no-chat"),
        ("", "the prompt is empty"),
        ("\udcff", "not valid Unicode"),
        ("--prompts \x1b[2J\n.jsonl", r"read \\x1b\[2J\\n\.jsonl"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_is_loaded(run, monkeypatch, command, flags, cause):
    monkeypatch.delattr(loading, "checkpoints")
    code, out, err = run(command, *flags.split(" "))
    assert (bool(code), out, len(err.splitlines())) == (True, "", 1)
    assert re.search(cause, err)


def test_rows_are_printed_in_order_as_they_finish(run, monkeypatch):
    rows = [{"token_ids": [token]} for token in range(6)]
    whole, step = run("generate", "--json", rows=rows)[1].splitlines(), Loop.step

    def interrupted(loop):
        if len(loop.unfinished) <= 2:
            raise KeyboardInterrupt
        return step(loop)

    monkeypatch.setattr(Loop, "step", interrupted)
    code, out, _ = run("generate", "--json", rows=rows)
    assert (code, out.splitlines()) == (130, whole[:4])


@pytest.mark.parametrize("command", ["generate", "bench"])
def test_flags_reach_the_template_unless_a_row_has_its_own(run, monkeypatch, tmp_path, command):
    prompts, encode = [], Engine.encode

    def noted(*args, **keywords):
        prompts.extend(map(byte_tokenizer().decode, ids := encode(*args, **keywords)))
        return ids

    def leave(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "encode", noted)
    monkeypatch.setattr(Engine, "warm_up", leave)
    (tmp_path / "tools.json").write_text('[{"name": "f"}]')
    flags = "--system", "S", "--tools", str(tmp_path / "tools.json"), "--continue-final-message"
    flags += "--chat-template-kwargs", '{"mood": 1, "tone": 2}'
    own = {"system": "T", "tools": [{"name": "g"}], "chat_template_kwargs": {"mood": 3}}
    begun = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "We"}]
    run(command, *flags, rows=["hi", {"prompt": "hi"} | own, begun])
    assert prompts[:3] == ["<s>S<end>hi<end>f12", "<s>T<end>hi<end>g32", "<s>S<end>hi<end>We"]
    if command == "bench":
        run(command, *flags)
        assert re.fullmatch("<s>S<end>Translate.*<end>f12", prompts[-1])


def test_no_escape_sequence_reaches_the_terminal(run, monkeypatch):
    sequence, shown = "\x1b]0;x\x07\x9b\r", r"\x1b]0;x\x07\x9b\r"
    monkeypatch.setattr(Tokenizer, "decode", lambda _, ids: sequence * len(ids))
    rows = [{"prompt": "hi", "category": f"a{sequence}b"}]
    for _, out, _ in (run("generate", "hi"), run("generate", rows=rows), run("bench", rows=rows)):
        assert shown in out
        assert not set(out) & set("\x1b\x07\x9b\r")
    assert json.loads(run("generate", "hi", "--json")[1])["text"] == sequence * 12


def test_bench_compares_with_plain_decoding(run):
    rows = [{"token_ids": LONG * 2, "category": "long"}, {"prompt": "hi", "category": "short"}]
    report = json.loads(run("bench", "--json", rows=rows)[1])
    results = [json.loads(line) for line in run("generate", "--json", rows=rows)[1].splitlines()]
    lengths = [result["acceptance_length"] for result in results]
    assert report["acceptance_by_category"] == dict(zip(["long", "short"], lengths, strict=True))
    assert report["acceptance_length"] == pytest.approx(22 / sum(11 / n for n in lengths))
    assert (report["outputs_match"], len(report["acceptance_by_position"])) == (True, 3)
    rates = [report[run]["tokens"] / report[run]["seconds"] for run in ("speculative", "plain")]
    assert report["speedup"] == pytest.approx(rates[0] / rates[1])
    assert "12 of 12" in run("bench")[1]
    traced = [run(command, "hi", "--json", "--trace")[1] for command in ("bench", "generate")]
    assert json.loads(traced[0])["traces"] == [json.loads(traced[1])["trace"]]


def test_bench_counts_every_turn_under_every_seed(run, folder):
    recorded = [{"role": role, "content": role[0]} for role in ("user", "assistant") * 2]
    rows = [{"turns": ["hi", "more"], "category": "a"}, {"prompt": "aaaa", "category": "b"}]
    rows += [{"messages": recorded, "category": "a"}]
    flags = "--temperature", "1", "--top-k", "2", "--seed", "4", "--seeds", "2", "--all-turns"
    report = json.loads(run("bench", *flags, "--json", "--no-plain", rows=rows)[1])

    engine = Engine.from_pretrained(folder, batch_size=1)
    by_seed = []
    for seed in 4, 5:
        params = SamplingParams(max_new_tokens=12, temperature=1, top_k=2, seed=seed)
        first = engine.generate(["hi", "aaaa", "u"], params)
        texts = zip(("user", "assistant", "user"), ("hi", first[0].text, "more"), strict=True)
        own = [{"role": role, "content": text} for role, text in texts]
        by_seed.append(first + engine.generate([own, recorded[:3]], params))

    def assert_counts(found, indices):
        rounds = [one for results in by_seed for n in indices for one in results[n].trace]
        assert (found["answers"], found["rounds"]) == (2 * len(indices), len(rounds))
        assert found["length"] == metrics.acceptance_length(rounds)
        assert found["by_position"] == metrics.acceptance_by_position(rounds, 3)
        assert found["drafted"] == sum(len(one.drafted) for one in rounds)

    assert_counts(report["overall"], range(5))
    assert_counts(report["by_category"]["a"], [0, 2, 3, 4])
    assert_counts(report["by_turn"][1], [3, 4])
    assert report["overall"]["accepted"] == sum(report["overall"]["accepted_by_position"]) > 0
    assert [one["acceptance_length"] for one in report["by_seed"]] == [
        metrics.acceptance_length(one for r in results for one in r.trace) for results in by_seed
    ]
    assert (report["plain"], report["by_category"]["b"]["interval"]) == (None, None)
    assert report["settings"]["sampling"]["top_k"] == report["settings"]["flags"]["top_k"] == 2
    assert report["versions"]["jax"] == jax.__version__

    out = run("bench", "--seeds", "2", "--all-turns", rows=rows)[1]
    assert re.search(r"speedup .* ± .*10 of 10.*turn 2", out, re.DOTALL)
    assert "prompt 1, turn 2" in run("bench", "--all-turns", rows=[{"turns": ["a", 5]}])[2]


def test_bench_fails_if_a_request_does(run, tmp_path):
    spoiled = tiny_target(vocab_size=259, layers=1)
    spoiled.norm.weight[...] *= float("nan")
    save_target(spoiled, tmp_path / "nan")
    code, out, err = run("bench", "--target", str(tmp_path / "nan"), rows=[{"token_ids": [1]}])
    assert (code, out) == (1, "")
    assert "NaN" in err


def test_token_ids_do_without_a_tokenizer_that_cannot_be_loaded(run, tmp_path):
    save_target(TARGET, tmp_path / "broken")
    (tmp_path / "broken" / "tokenizer.json").write_text("{")
    flags = "generate", "--json", "--target", str(tmp_path / "broken")
    code, out, err = run(*flags, rows=[{"token_ids": LONG}])
    assert (code, json.loads(out)["token_ids"]) == (0, greedy(TARGET, LONG, 12))
    assert "cannot be loaded" in err
    code, _, err = run(*flags, "hi")
    assert (code, len(err.splitlines())) == (1, 1)
    assert "cannot be loaded" in err


def test_text_that_the_terminal_cannot_show_is_escaped(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(stored := io.BytesIO(), "ascii"))
    assert run("generate", "hi")[0] == 0
    assert b"\\u" in stored.getvalue()


@pytest.mark.slow
def test_the_command_provides_the_devices_for_its_ranks(folder):
    command = [sys.executable, "-m", "specdec", "generate", "hi", "--json", "--target", folder]
    command += ["--max-new-tokens", "12", "--cp", "3", "--cp-interleave", "4", "--tp", "2"]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert json.loads(out)["token_ids"] == greedy(TARGET, byte_tokenizer().encode("hi<end>"), 12)

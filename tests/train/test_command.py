"""`specdec train`, from its arguments to a drafter that loads."""

import argparse
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest

from specdec import checkpoints, load_drafter, save_drafter
from specdec.checkpoints import save_target
from specdec.cli import main, train
from specdec.testing.tiny import tiny_drafter, tiny_target
from specdec.train import Answers, Recipe, new_drafter
from tests.train import words
from tests.train.files import contents, plant

TARGET = tiny_target(vocab_size=len(words.WORDS), layers=2, eos_ids=(words.END,))
SMALL = ["--length", "48", "--draft-tokens", "2", "--batch-size", "2"]
OWN = ["--method", "dflash", "--layers", 1, "--own-prompts", 20, "--max-new-tokens", 8]
OWN += ["--steps", 2, "--answer-batch-size", 8]


def command_in(folder, *arguments, out="out", data=True):
    paths = ["--target", folder / "target", "--out", folder / out]
    paths += ["--data", folder / "data.jsonl", "--keep-answers"] * data
    return ["train", *map(str, [*paths, *SMALL, *arguments])]


@pytest.fixture
def command(tmp_path):
    save_target(TARGET, tmp_path / "target")
    words.tokenizer().inner.save_pretrained(tmp_path / "target")
    rows = np.random.default_rng(0).integers(20, 30, (9, 20)).tolist()
    lines = [json.dumps({"token_ids": row}) for row in rows]
    (tmp_path / "data.jsonl").write_text("\n".join([*lines[:2], "{oops", *lines[2:]]))
    return partial(command_in, tmp_path)


@pytest.fixture
def refusal(capsys):
    def refusal(arguments):
        capsys.readouterr()
        assert main(arguments) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refusal


@pytest.fixture
def nothing_fetched(monkeypatch):
    for name in ("resolve", "load_target"):
        monkeypatch.setattr(checkpoints, name, lambda *_, **__: pytest.fail("it began to fetch"))


@pytest.mark.slow
def test_a_killed_fine_tuning_resumes_to_the_same_weights(command, tmp_path, capsys):
    save_drafter(old := tiny_drafter("eagle3", TARGET), TARGET, tmp_path / "old")
    run = partial(command, "--init", tmp_path / "old", "--steps", 6, "--report-every", 2)
    assert main(run(out="whole")) == 0
    assert "data.jsonl, line 3: skipped: not valid JSON" in capsys.readouterr().err
    new, _ = load_drafter(tmp_path / "whole", TARGET)
    np.testing.assert_array_equal(new.vocab, old.vocab)
    assert 0 < np.abs(new.fc.weight[...] - old.fc.weight[...]).max() < 1e-2

    killed_while_exporting_step_4 = f"""
import os, signal, sys
from specdec.cli import main
saved = {str(tmp_path / "out/state/2")!r}
os.fsync = lambda file: os.path.exists(saved) and os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""
    alike = {"JAX_NUM_CPU_DEVICES": str(jax.device_count())}
    alike["JAX_COMPILATION_CACHE_DIR"] = jax.config.jax_compilation_cache_dir
    program = [sys.executable, "-c", killed_while_exporting_step_4, *run()]
    assert subprocess.run(program, env=os.environ | alike).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob("out/**/model.safetensors"))) == 2

    assert main(run()) == 0
    lines = capsys.readouterr().err.splitlines()
    assert [line[:6] for line in lines if line.startswith("step ")] == ["step 4", "step 6"]
    (resumed,), (whole,) = (tmp_path.glob(f"{x}/**/model.safetensors") for x in ("out", "whole"))
    assert resumed.read_bytes() == whole.read_bytes()
    assert os.listdir(tmp_path / "out/state") == ["6"]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:the layout cannot state")
def test_one_command_needs_no_data_and_goes_on_only_as_it_began(
    command, refusal, tmp_path, capsys, monkeypatch
):
    run = partial(command, *OWN, data=False)
    assert main(run()) == 0
    assert "acceptance length" in capsys.readouterr().out
    assert type(load_drafter(tmp_path / "out", TARGET)[0]).__name__ == "DFlash"
    before = contents(tmp_path / "out")
    assert not [name for name, data in before.items() if bytes(tmp_path) in data]

    monkeypatch.setattr(Answers, "_engine", property(lambda _: pytest.fail("it began to answer")))
    changes = {"max_new_tokens": 9, "own_prompts": 21, "seed": 1, "length": 40, "steps": 3}
    for name, value in changes.items():
        assert f"other settings ({name})" in refusal(run("--" + name.replace("_", "-"), value))
    assert "other settings (target)" in refusal(run("--dtype", "bfloat16"))
    assert "other settings (own_prompts" in refusal(command(*OWN[:4], "--steps", 2))
    assert contents(tmp_path / "out") == before

    # The first release noted neither settings nor checksums.
    path = tmp_path / "out/state/2/notes/metadata"
    notes = json.loads(path.read_text())
    path.write_text(json.dumps({key: notes[key] for key in ("version", "run", "history")}))
    assert "other settings (max_new_tokens" in refusal(run("--max-new-tokens", 9))
    shutil.move(tmp_path / "target", tmp_path / "moved")
    assert main(run("--target", tmp_path / "moved", "--answer-batch-size", 4)) == 0


@pytest.mark.parametrize(
    ("method", "layout"),
    [
        ("eagle3", '"speculators_model_type": "eagle3"'),
        ("dflash", '"dflash_config"'),
        ("dspark", '"speculators_model_type": "dspark"'),
        ("mtp", "SpecdecMTP"),
        ("dflash2", "DFlash2DraftModel"),
        ("peagle", '"speculators_model_type": "peagle"'),
    ],
)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.filterwarnings("error:the layout cannot state")
def test_a_new_drafter_fits_its_methods_layout(tmp_path, family, method, layout):
    target = tiny_target(family, layers=4)
    save_drafter(new_drafter(target, [], Recipe(method=method)), target, tmp_path)
    assert layout in (tmp_path / "config.json").read_text()
    assert train._method(load_drafter(tmp_path, target)[0]) == method


def test_every_number_has_a_limit_that_is_checked_before_any_fetch(
    tmp_path, refusal, nothing_fetched
):
    train.add_arguments(parser := argparse.ArgumentParser())
    flags = [x.option_strings[0] for x in parser._actions if x.type in (int, float)]
    assert len(flags) >= 16
    for flag, value in itertools.product(flags, [10**30, -1]):
        line = refusal(command_in(tmp_path, flag, value))
        assert flag[2:].rstrip("s") in line.replace("_", "-")
        assert re.search(r"(at most|at least|from \S+ to) \d", line)
    both = command_in(tmp_path, "--batch-size", 16_384, "--length", 2048)
    assert "batch_size × length can be at most" in refusal(both)
    assert "number of taps" in refusal(command_in(tmp_path, "--taps", *[1] * 200))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--steps", "0"], "steps must be a whole number, at least 1"),
        (["--learning-rate", "nan"], "learning_rate must be from"),
        (["--taps", "9"], "taps must be from 0 to the target's 2 layers"),
        (["--format", "specforge", "--layers", "2"], "cannot hold this drafter"),
        (["--format", "specforge", "--compact"], "save it without compact"),
        (["--kv-heads", "3"], "kv_heads must divide"),
        (["--method", "mtp", "--layers", "2"], "shaped by its target"),
        (["--init", "mtp"], "no MTP weights"),
        (["--init", "mtp", "--draft-vocab", "9"], "--init keeps"),
        (["--length", "2"], "nothing to learn from"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(command, capsys, arguments, cause):
    assert main(command(*arguments)) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_bad_shape_is_refused_before_any_answer_is_generated(command, tmp_path):
    assert main(command("--taps", 9, "--own-prompts", 4, data=False)) == 1
    assert not (tmp_path / "out").exists()


def test_a_dflash_that_taps_the_last_layer_fits_z_labs_layout(tmp_path):
    drafter = new_drafter(TARGET, [], Recipe(method="dflash", taps=(1, 2)))
    config = json.loads((save_drafter(drafter, TARGET, tmp_path) / "config.json").read_text())
    assert config["dflash_config"]["target_layer_ids"] == [0, 1]
    assert "taps" not in config["specdec"]


@pytest.mark.parametrize("spelling", ["{home}/target", "~/target", "target/../target"])
@pytest.mark.parametrize("state", [False, True])
def test_the_targets_folder_is_never_overwritten(
    command, refusal, nothing_fetched, tmp_path, monkeypatch, spelling, state
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    if state:
        (tmp_path / "target/state").mkdir()
    assert "overwrite" in refusal(command("--out", spelling.format(home=tmp_path)))


@pytest.mark.parametrize(
    "file",
    [
        "model.safetensors",
        "config.json",
        "thesis.tex",
        "skipped.txt",
        "state",
        "state/notes.txt",
        "state/100/params",
        "state/100/notes/metadata",
        "answers/week-1.txt",
    ],
)
def test_a_strangers_folder_is_refused_before_any_work(tmp_path, refusal, nothing_fetched, file):
    before = plant(tmp_path / "out", file)
    assert str(tmp_path / "out") in refusal(command_in(tmp_path))
    assert contents(tmp_path / "out") == before


def test_a_drafter_is_overwritten_only_by_its_own_run(tmp_path, refusal, nothing_fetched):
    save_drafter(tiny_drafter("eagle3", TARGET), TARGET, tmp_path / "out")
    assert "would overwrite" in refusal(command_in(tmp_path))
    (tmp_path / "out/state").mkdir()
    assert "--init checkpoint" in refusal(command_in(tmp_path, "--init", tmp_path / "out"))


def test_a_folder_that_cannot_take_the_export_is_refused_at_once(
    tmp_path, refusal, nothing_fetched
):
    plant(tmp_path, "file")
    assert "file is not a folder" in refusal(command_in(tmp_path, out="file/out"))
    assert "outside --out" in refusal(command_in(tmp_path, "--answers", tmp_path / "out/mine"))

"""Two real `jax.distributed` processes on loopback, against one."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from specdec.checkpoints import save_target
from tests.helpers import pair

SCRIPT = Path(__file__).with_name("script.py")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def run_together(*argument_lists, script=SCRIPT):
    command = [sys.executable, script]
    pipes = {"stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command + arguments, **pipes) for arguments in argument_lists]
    try:
        outputs = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.slow
def test_both_processes_generate_and_train_as_one_does(tmp_path):
    target, mtp = pair("mtp", vocab_size=6)
    save_target(target, tmp_path / "target", mtp=mtp)
    folder, address = str(tmp_path / "target"), free_address()

    (alone,) = run_together([folder])
    for found in run_together([folder, address, "0"], [folder, address, "1"]):
        assert [run["results"] for run in found["runs"]] == [alone["runs"][0]["results"]] * 4
        assert [run["read"] for run in found["runs"]] == [[1] * 3] + [[0.5] * 3] * 3
        assert found["fit"]["loss"] == pytest.approx(alone["fit"]["loss"], rel=1e-4)
        assert found["fit"]["weights"] == pytest.approx(alone["fit"]["weights"], abs=1e-4)


@pytest.mark.slow
def test_hosts_whose_clocks_disagree_choose_draft_lengths_by_the_slower():
    address, script = free_address(), SCRIPT.with_name("clocks.py")
    first, second = run_together([address, "0"], [address, "1"], script=script)
    assert first == second
    assert {2, 3} <= set(first)
    assert max(first[-10:]) == 0

"""The real lm-eval, on local tasks of its three kinds, against transformers' recorded answers."""

import json

import pytest

from specdec import Engine, SpecdecError
from specdec.cli import main
from tests.engine.numpy_runner import answer
from tests.parity.recordings import FIXTURES
from tests.serve.helpers import HI, serving, stand_in

RECORDED = json.loads((FIXTURES / "gpt2_likelihoods.json").read_text())
GREEDY = json.loads((FIXTURES / "gpt2_greedy.json").read_text())["rows"]
TASKS = {
    "loglikelihood": (RECORDED["pairs"], "context", "continuation", "acc"),
    "loglikelihood_rolling": (RECORDED["documents"], "", "text", "bits_per_byte"),
    "generate_until": (GREEDY, "prompt", "text", "exact_match"),
}


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """A folder of them, which are read without the network."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for kind, (rows, text, target, metric) in TASKS.items():
        (data := tmp_path / f"{kind}.json").write_text(json.dumps(rows))
        source = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")}
        task = {"task": kind, "output_type": kind, "metric_list": [{"metric": metric}]}
        task |= {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        task |= {"doc_to_text": text, "doc_to_target": target, "target_delimiter": ""}
        if kind == "generate_until":
            task["generation_kwargs"] = {"until": ["."], "max_gen_toks": 24}
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task))
    return tmp_path


def evaluate(tasks, model, arguments):
    import lm_eval
    from lm_eval.tasks import TaskManager

    own = TaskManager(include_path=str(tasks), include_defaults=False)
    how = {"tasks": list(TASKS), "task_manager": own, "bootstrap_iters": 0}
    samples = lm_eval.simple_evaluate(model, arguments, **how)["samples"]
    return {kind: [row["filtered_resps"][0] for row in rows] for kind, rows in samples.items()}


def assert_as_recorded(found, window):
    totals, greedy = zip(*found["loglikelihood"], strict=True)
    assert totals == pytest.approx([row["total"] for row in RECORDED["pairs"]], abs=1e-3)
    assert list(greedy) == [row["greedy"] for row in RECORDED["pairs"]]
    rolling = [row["totals"][str(window)] for row in RECORDED["documents"]]
    assert found["loglikelihood_rolling"] == pytest.approx(rolling, abs=1e-3)
    assert found["generate_until"] == [row["text"].partition(".")[0] for row in GREEDY]


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_gpt2_by_name_and_through_the_server_cold_and_warm(gpt2, tasks):
    import specdec.evaluation  # noqa: F401

    sizes = {"batch_size": 2, "max_length": 128, "page_size": 16, "cache_pages": 128}
    engine = Engine.from_pretrained(gpt2[0], dtype="float32", greedy_only=True, **sizes)
    with serving(engine.replace(), "m") as served:
        remote = {"model": "m", "base_url": f"{served.url}/v1/completions", "max_length": 128}
        remote |= {"tokenizer": str(gpt2[0]), "tokenizer_backend": "huggingface"}
        for _ in range(2):
            assert_as_recorded(evaluate(tasks, "specdec", {"pretrained": engine}), 128)
            assert_as_recorded(evaluate(tasks, "local-completions", remote), 126)
    assert engine.score([RECORDED["pairs"][0]["context"]], [" a"])[0].cached_tokens > 0


@pytest.mark.slow
def test_the_command_passes_its_flags_to_the_harness(tasks, monkeypatch):
    engine, loaded = stand_in(), []
    monkeypatch.setattr(
        Engine, "from_pretrained", lambda *name, **rest: loaded.append((name, rest)) or engine
    )
    flags = ["--model_args", "pretrained=T,drafter=D", "--batch_size", "2", "--log_samples"]
    flags += ["--tasks", str(tasks / "generate_until.yaml"), "--output_path", str(tasks / "out")]
    assert main(["eval", *flags]) == 0
    assert loaded == [(("T",), {"drafter": "D", "batch_size": 2})]
    (file,) = (tasks / "out").rglob("samples*.jsonl")
    found = [json.loads(line)["filtered_resps"][0] for line in file.read_text().splitlines()]
    expected = engine.generate([row["prompt"] for row in GREEDY], chat=False, max_new_tokens=24)
    assert found == [result.text for result in expected]


def generated(lm, *requests):
    from lm_eval.api.instance import Instance

    return lm.generate_until([Instance("generate_until", {}, one, 0) for one in requests])


def test_generation_follows_the_harnesss_conventions():
    from specdec.evaluation import SpecdecLM

    lm = SpecdecLM(engine := stand_in(), batch_size="auto", device="cuda:0")
    decode, long = lm.tokenizer.decode, "abc" * 100
    expected = decode(answer(lm.tok_encode(long)[-226:], 30))
    stop = expected[10:13]
    requests = (long, {"max_gen_toks": 30}), (long, {"max_gen_toks": 30, "until": ["", stop]})
    assert generated(lm, *requests) == [expected, expected.partition(stop)[0]]
    thinking = SpecdecLM(engine, think_end_token=stop)
    assert generated(thinking, requests[1]) == [expected.rpartition(stop)[2]]
    assert lm.apply_chat_template(HI) == "user: hi\nassistant:"
    assert lm.tok_encode("<s>a") == lm.tok_encode("a") == [256, *lm.tok_encode("a", False)]
    for settings, cause in ({"num_beams": 4}, "num_beams"), ({"max_gen_toks": 256}, "no room"):
        with pytest.raises(SpecdecError, match=cause):
            generated(lm, ("a", settings))


def test_the_harness_keeps_its_own_models():
    from lm_eval.api.registry import get_model

    import specdec.evaluation  # noqa: F401

    assert get_model("dummy").__name__ == "DummyLM"

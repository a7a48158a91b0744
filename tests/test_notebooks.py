import functools
import json
from pathlib import Path
from types import SimpleNamespace

import nbclient
import nbformat
import pytest

from tests.parity.recordings import FIXTURES

PROBE = Path(__file__).parents[1] / "notebooks" / "5-warm-and-cold.ipynb"
# The probe is last, so that the worker that runs it goes on to the test of its results.
NOTEBOOKS = sorted(PROBE.parent.glob("*.ipynb"), key=lambda path: (path == PROBE, path))
REAL = [path for path in NOTEBOOKS if path.name.startswith(("1-", "2-", "5-"))]
(OWN_TARGET,) = PROBE.parent.glob("7-*")


def each(notebooks):
    return pytest.mark.parametrize("path", notebooks, ids=lambda path: path.stem)


def plots(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", ()) for output in outputs)


@each(NOTEBOOKS)
def test_it_is_saved_with_its_outputs(path):
    assert plots(nbformat.read(path, as_version=4))


@pytest.fixture(scope="module")
def executed(pytestconfig):
    """Runs a notebook once. The probe's gets a last cell whose value is its results."""

    @functools.cache
    def run(path):
        notebook = nbformat.read(path, as_version=4)
        if path == PROBE:
            # A value arrives whole, where printed text is cut wherever the kernel flushes.
            source = "from IPython.display import JSON; JSON([vars(arm) for arm in arms])"
            notebook.cells.append(nbformat.v4.new_code_cell(source))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JAX_COMPILATION_CACHE_DIR", str(pytestconfig.cache.mkdir("jax")))
            return nbclient.NotebookClient(notebook, timeout=900).execute(cwd=path.parent)

    return run


@pytest.mark.slow
@each([path for path in NOTEBOOKS if path not in [*REAL, OWN_TARGET]])
def test_it_runs_with_no_download(executed, path, request):
    if "train" in path.name:  # the others spend their time compiling
        request.getfixturevalue("optimized")
    assert plots(executed(path))


@pytest.mark.slow
@pytest.mark.usefixtures("optimized", "smollm2")
@each(REAL)
def test_it_runs_with_the_default_model(executed, path):
    assert plots(executed(path))


@pytest.mark.slow
@pytest.mark.usefixtures("optimized", "gpt2")
def test_gpt2_in_plain_flax_gives_the_text_of_transformers(executed):
    notebook = executed(OWN_TARGET)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    (shown,) = (o.data["text/plain"] for o in outputs if o.output_type == "execute_result")
    recorded = json.loads((FIXTURES / "gpt2_greedy.json").read_text())["rows"][0]
    assert f"text={recorded['text']!r}" in shown
    assert plots(notebook)


@pytest.mark.slow
@pytest.mark.usefixtures("optimized", "smollm2")
def test_a_prefix_hit_costs_no_acceptance_unless_the_drafter_is_blind(executed):
    outputs = executed(PROBE).cells[-1].outputs
    (value,) = (output for output in outputs if output.output_type == "execute_result")
    arms = {arm["name"]: SimpleNamespace(**arm) for arm in value.data["application/json"]}
    assert all(arm.cold == arms["shared"].cold > 1.5 for arm in arms.values())
    assert [arm.reused for arm in arms.values()] == [192 / 200] * 3 + [0]
    for name in ("shared", "separate", "reuse off"):
        assert abs(arms[name].change) <= 0.02
    assert arms["separate-blind"].change < -0.1

"""The public surface: documented, with examples that run, and no work at import."""

import doctest
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from specdec import Engine, SamplingParams
from specdec.engine.options import OptionKeywords, Options
from specdec.policy.params import SamplingKeywords

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = ["specdec", "pallas_kernels"]
PUBLIC += [f"specdec.{name}" for name in ("bench", "checkpoints", "testing", "train")]
PUBLIC += ["specdec.evaluation", "specdec.serve"]


@pytest.mark.parametrize("package", PUBLIC)
def test_every_public_name_is_in_the_manual(package):
    manual = "".join(page.read_text() for page in PAGES)
    names = importlib.import_module(package).__all__
    assert [name for name in names if not re.search(rf"[`.]{name}\b", manual)] == []


@pytest.mark.parametrize("package", [name for name in PUBLIC if name.startswith("specdec")])
def test_every_public_name_has_an_example(package):
    module = importlib.import_module(package)
    members = {name: getattr(module, name) for name in module.__all__}
    assert [n for n, x in members.items() if callable(x) and ">>>" not in (x.__doc__ or "")] == []


@pytest.mark.parametrize(
    ("keywords", "fields"), [(OptionKeywords, Options), (SamplingKeywords, SamplingParams)]
)
def test_editors_are_told_every_keyword(keywords, fields):
    assert keywords.__annotations__ == fields.__annotations__


def test_signatures_name_every_option():
    for method in Engine, Engine.from_pretrained, Engine.replace:
        assert inspect.signature(method).parameters["batch_size"].default == 8
    for method in Engine.generate, Engine.submit, Engine.stream, Engine.prefill:
        assert inspect.signature(method).parameters["max_new_tokens"].default == 256


@pytest.mark.slow
@pytest.mark.parametrize("page", ["targets", "drafters", "policies"])
def test_a_page_on_writing_your_own_runs_from_top_to_bottom(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    exec("".join(blocks), {"__name__": page})
    assert "testing.check_" in blocks[-1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]


def test_the_manuals_compiler_options_are_where_it_says_and_compile():
    manual = (ROOT / "docs/performance.md").read_text()
    (name,) = re.findall(r"`([\w.]+GPU_OPTIONS)`", manual)
    assert jax.jit(abs, compiler_options=pkgutil.resolve_name(name))(-2) == 2


@pytest.mark.slow
def test_the_examples_in_docstrings_hold():
    folders = [(name, ROOT / name) for name in ("specdec", "pallas_kernels")]
    names = [m.name for name, path in folders for m in pkgutil.walk_packages([path], f"{name}.")]
    modules = [importlib.import_module(name) for name in names if "__main__" not in name]
    failed, attempted = map(sum, zip(*map(doctest.testmod, modules), strict=True))
    assert (failed, attempted > 0) == (0, True)


def test_importing_starts_no_back_end_and_needs_no_torch():
    program = """
import sys, jax, specdec
assert not [name for name in sys.modules if "orbax" in name or "mosaic.gpu" in name]
import specdec.cli, specdec.testing, specdec.train
jax.config.update("jax_num_cpu_devices", 3)  # refused once a back end has started
assert not {"torch", "transformers", "pallas_kernels.gqa.gpu"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_importing_a_kernel_late_causes_no_second_trace():
    """A kernel is imported during a trace, and an import can add an option to JAX's cache keys."""
    program = """
import importlib, pkgutil, jax, pallas_kernels
traces = []
traced = jax.jit(lambda: traces.append(None))
traced()
for module in pkgutil.walk_packages(pallas_kernels.__path__, "pallas_kernels."):
    importlib.import_module(module.name)
traced()
assert len(traces) == 1
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

"""The commands' cache of compiled programs."""

import os
import subprocess
import sys

PROGRAM = """
import jax, numpy, specdec.cli as cli
cli._COMPILED_BYTES = 20_000
cli._keep_compiled_programs()
for size in range(1, 25):
    jax.jit(abs)(numpy.ones(size))
"""


def test_it_keeps_to_its_limit(tmp_path):
    env = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    env["XDG_CACHE_HOME"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", PROGRAM], env=env, check=True)
    sizes = [path.stat().st_size for path in (tmp_path / "specdec/programs").glob("*-cache")]
    assert 1 < len(sizes) < 24
    assert sum(sizes) <= 20_000

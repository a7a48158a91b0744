import gc
import os
from pathlib import Path

import jax
import jaxtyping
import pytest

from tests import shapes

pytest_plugins = ["tests.hub"]
jaxtyping.install_import_hook(shapes.PACKAGES, "tests.shapes.checked")

# Tiny models spend their time compiling, not running. The variable is for subprocesses.
UNOPTIMIZED = "jax_disable_most_optimizations"
os.environ[UNOPTIMIZED.upper()] = "1"
jax.config.update(UNOPTIMIZED, True)
# For the workers: idle BLAS threads spin, on the cores that the other workers need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(100_000)  # Traces leave many objects that last, and a full collection visits all.


def pytest_configure(config):
    """Modules and workers share their compiled programs."""
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture
def optimized(monkeypatch):
    """Compiles as users do, for a test that spends its time running: that goes twice as fast."""
    monkeypatch.delenv(UNOPTIMIZED.upper())
    jax.config.update(UNOPTIMIZED, False)
    yield
    jax.config.update(UNOPTIMIZED, True)


@pytest.fixture(autouse=True, scope="module")
def _forget_traces():
    """Some tests trace patched code, which no other module may find in a cache."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _release_programs():
    """A CPU program takes up to thousands of memory maps, and Linux allows a process 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA is asked for a program."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)

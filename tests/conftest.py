import gc
import importlib
import os
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"

JAX_OPTIONS = {
    "jax_compilation_cache_dir": str(ROOT / "build" / "jax-cache"),
    "jax_persistent_cache_min_compile_time_secs": 0,
    "jax_traceback_in_locations_limit": 0,
}

# Each worker has one core, on which further BLAS threads only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Compilation is most of the tests' time; only the long checks repay optimising."""
    level = 1 if config.option.markexpr == "accuracy" else 0
    flags = [
        f"--xla_backend_optimization_level={level}",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
    ]
    if jax.__version_info__ < (0, 11):  # An unknown flag ends the process.
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))
    for option, value in JAX_OPTIONS.items():
        if option.upper() not in os.environ:
            os.environ[option.upper()] = str(value)  # For subprocesses.
            jax.config.update(option, value)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart():
    """The day's first import of ArviZ 0 writes a file, for which workers would race."""
    importlib.import_module("numpyro")  # First, as in `cvi/__init__.py`.
    importlib.import_module("arviz")


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk every module."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data; its suite becomes importable."""
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    sys.path.insert(0, str(SHARED / "suite"))
    return SHARED

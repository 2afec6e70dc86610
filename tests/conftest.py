import os
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

# Compilation is most of the tests' time, and this level halves it.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
# Each worker has one core, on which further BLAS threads only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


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

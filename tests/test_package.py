"""The package as a user installs it."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.slow
def test_the_wheel_holds_only_the_typed_package(tmp_path):
    command = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "-t",
        "wheel",
        "-d",
        tmp_path,
    ]
    subprocess.run(command, cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"cvi"}
    assert "cvi/py.typed" in names


@pytest.mark.slow
def test_numpyro_loads_once_when_arviz_is_imported_first():
    script = "import arviz, cvi, numpyro; numpyro.factor('tilt', 1.0)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)

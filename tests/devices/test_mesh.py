"""Fits on several devices and processes, which `worker.py` runs."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import cvi
from tests.tiers import accuracy, slow

HERE = Path(__file__).resolve().parent
LIMIT = 600  # Against a hang.
LIMIT_AFTER_DEATH = 60  # Three of the workers' heartbeat timeouts.


def launch(folder, *commands, victim=None):
    """Run workers side by side; return each one's exit code, results and errors."""
    env = os.environ | {"PYTHONPATH": str(HERE.parents[1]), "JAX_PLATFORMS": "cpu"}
    logs = [folder / f"{index}.log" for index in range(len(commands))]
    with ExitStack() as stack:
        workers = []
        for command, log in zip(commands, logs, strict=True):
            call = [sys.executable, HERE / "worker.py", *map(str, command)]
            file = stack.enter_context(log.open("w"))
            env["PYTHONHASHSEED"] = str(len(workers) + 1)  # Sets differ in order.
            workers.append(subprocess.Popen(call, env=env, stdout=file, stderr=file))
            stack.callback(workers[-1].kill)
        if victim is not None:
            workers[victim].wait(LIMIT)
        codes = [
            w.wait(LIMIT if victim is None else LIMIT_AFTER_DEATH) for w in workers
        ]
    texts = [log.read_text() for log in logs]
    results = [
        dict(json.loads(line) for line in text.splitlines() if line.startswith('["'))
        for text in texts
    ]
    return zip(codes, results, texts, strict=True)


def pair(folder, task, *arguments, victim=None):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [(task, address, process, *arguments) for process in (0, 1)]
    return launch(folder, *commands, victim=victim)


@pytest.mark.parametrize(
    ("name", "sizes", "local_arrays"),
    [
        slow("logistic", (40_001, 50_001), 2),
        accuracy("glmm", (4001, 9001), 2),
        slow("mixture", (1001, 3001), 1),
        slow("fieldless", (7001, 7051), 0),
    ],
)
def test_two_devices(tmp_path, name, sizes, local_arrays):
    ((code, found, log),) = launch(tmp_path, ("one_process", name, *sizes))
    assert code == 0, log
    assert found["gap"] < 1e-8
    small, large = found["steps"]
    assert 0 < large["sent"] <= small["sent"]  # More rows may mean fewer draws.
    assert small["collectives"] == large["collectives"] == ["all-reduce"]
    for step, rows in zip(found["steps"], sizes, strict=True):
        assert step["shards"] == [(rows + 1) // 2] * local_arrays
        assert step["host"] == []


@pytest.mark.parametrize(("name", "victim"), [accuracy("glmm", 1), slow("mixture", 0)])
def test_two_processes_agree_resume_and_end_together(tmp_path, name, victim):
    workers = pair(tmp_path, "two_processes", name, tmp_path / "fit", victim=victim)
    for process, (code, found, log) in enumerate(workers):
        assert "resumed" in found, log
        assert found["gap"] < 1e-8
        first, again = found["resumed"]
        assert abs(again[0] - first[-1]) < min(0.5, abs(first[0] - first[-1]) / 10)
        assert code != 0 and "outlived" not in found
        assert ("died" in found) == (process == victim), log


@pytest.mark.slow
def test_processes_refuse_together_what_cannot_be_joined(tmp_path):
    complaints = {
        "same": "No array argument differs",
        "ambiguous": "`weight` is equal in all processes",
        "scalar": "`weight` differs between the processes",
        "key": "differ in their key",
        "numpy": "must not read their values with NumPy",
        "captured": "traced different models",
        "nan": "NaN or infinity (nan at position [5])",
    }
    for code, found, log in pair(tmp_path, "refusals"):
        assert code == 0, log
        assert found["join 0"] and found["join 1"] and found["join 9"]
        for name, complaint in complaints.items():
            assert complaint in found[name]
        assert found["named"] < 1e-10
        assert found["predicted"] == [3, 10]


def normal(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1), obs=y)


def test_a_mesh_of_one_device_gives_the_closed_form():
    mesh, y = jax.make_mesh((1,), ("rows",)), np.array([1.0, 2.0, 5.0])
    fit = cvi.CVI(normal, mesh=mesh, progress_bar=False).run(jax.random.key(0), y)
    np.testing.assert_allclose(
        [fit.marginal("mu").loc, fit.marginal("mu").scale], [2, 0.5]
    )


def test_bad_options_are_refused():
    with pytest.raises(TypeError, match="mesh must be"):
        cvi.CVI(normal, mesh=jax.devices())
    with pytest.raises(ValueError, match="rows= needs mesh="):
        cvi.CVI(normal, rows=["y"])
    with pytest.raises(ValueError, match="no rows to shard"):
        cvi.CVI(normal, mesh=jax.make_mesh((1,), ("rows",))).run(jax.random.key(0), 1.0)

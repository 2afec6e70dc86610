"""The benchmark command, end to end, on a case with a known posterior."""

import json

import pytest

pytest.importorskip("matplotlib")

from benchmarks.__main__ import main
from benchmarks.cases import suite_cases
from benchmarks.methods import METHODS
from tests.tiers import tiered

PLUGIN = """
import time

import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.cases import Case
from benchmarks.methods import Method

def model(y):
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    numpyro.sample("y", dist.Normal(mu, 1), obs=y)

def prior(case, key, data):
    return {"draws": {"mu": np.random.default_rng(0).normal(size=case.num_draws)}}

CASES = {"tiny": Case(model, lambda: {"y": np.array([0.5, 1.0, 2.5])})}
METHODS = {
    "prior": Method(prior),
    "broken": Method(lambda *_: 1 / 0),
    "stuck": Method(lambda *_: time.sleep(600)),
}
"""
TRUTH = {"sites": {"mu": {"mean": 1.0, "sd": 0.5}}, "noisy_sd": {}}


@pytest.fixture
def run(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "tiny.json").write_text(json.dumps(TRUTH))

    def run(line):
        paths = ["--out", str(tmp_path), "--references", str(tmp_path)]
        main(
            [
                *paths,
                "--plugin",
                str(tmp_path / "plugin.py"),
                "--cases",
                "own",
                *line.split(),
            ]
        )
        records = json.loads((tmp_path / "results.json").read_text())
        return {record["method"]: record for record in records}

    return run


@pytest.mark.slow
def test_measures_grades_reports_and_resumes(run, tmp_path):
    first = run("--methods cvi")["cvi"]
    assert (first["status"], first["verdict"]) == ("ok", "exact")
    assert first["reference_grade"]
    assert first["compilations"] > first["recompilations"] == 0
    records = run("--methods cvi prior")
    assert records["cvi"] == first
    assert not records["prior"]["reference_grade"]
    assert "MISS" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").exists()
    assert run("--methods prior --seed 1")["prior"]["seed"] == 1


def test_an_unknown_name_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("--methods nutz")
    assert "nutz" in capsys.readouterr().err


@pytest.mark.slow
def test_caps_and_failures_are_recorded(run):
    assert run("--methods stuck --timeout 1")["stuck"]["status"] == "over 1 s"
    assert "memory" in run("--methods prior --memory 0.01")["prior"]["status"]
    assert "ZeroDivisionError" in run("--methods broken")["broken"]["log"]


@pytest.mark.parametrize(
    "method",
    tiered(
        ["nuts", "nutpie", "normal", "full_rank", "laplace", "pathfinder"],
        slow=["nuts", "normal"],
    ),
)
def test_each_peer_fits_a_gaussian_and_is_timed_compiled(run, method):
    for module in METHODS[method].imports:
        pytest.importorskip(module)
    record = run(f"--methods {method}")[method]
    assert record["reference_grade"], record
    assert record["recompilations"] == 0
    assert not method.startswith("nut") or 100 < record["ess"] < 3000


def test_the_suite_gives_its_groups_with_their_references(shared):
    cases = suite_cases(shared / "suite")
    assert {case.group for case in cases.values()} == {"cases", "frontier", "applied"}
    assert all((x.references / f"{name}.json").exists() for name, x in cases.items())


@pytest.mark.slow
def test_a_missing_reference_is_made_and_cached(run, tmp_path):
    (tmp_path / "tiny.json").unlink()
    assert run("--methods cvi")["cvi"]["reference_grade"]
    made = json.loads((tmp_path / "references" / "tiny.json").read_text())
    assert made["sound"]
    assert made["sites"]["mu"] == pytest.approx(TRUTH["sites"]["mu"], abs=0.03)

"""The accuracy command: what counts as a miss, its limits, and how it resumes."""

import os
import time
from functools import partial

import numpy as np
import pytest

from benchmarks.accuracy import __main__ as command
from benchmarks.accuracy import groups, jobs, trials
from benchmarks.accuracy.groups import Case
from benchmarks.accuracy.outcomes import (
    ALLOWS,
    Result,
    objection,
    outcome_of,
    read_known,
)
from models.grade import Grade


@pytest.mark.parametrize(
    ("error", "trusted", "untrusted"),
    [
        (Grade(0.1, 0.9, 1.1), "pass", "unsure"),
        (Grade(0.1, 0.75, 1.1), "near", "flagged"),
        (Grade(0.4, 0.9, 1.1), "wrong", "flagged"),
        (Grade(np.nan, np.nan, np.nan), "wrong", "flagged"),
    ],
)
def test_a_fit_passes_only_if_it_is_right_and_trusted(error, trusted, untrusted):
    assert {outcome_of(verdict, error) for verdict in ("exact", "good")} == {trusted}
    assert {outcome_of(x, error) for x in ("doubtful", "bad")} == {untrusted}


@pytest.mark.parametrize(
    ("listed", "outcomes", "whole", "reason"),
    [
        (None, "pass skipped", True, ""),
        (None, "pass unsure", True, "a new miss"),
        ("flagged", "pass unsure flagged", True, ""),
        ("unsure", "flagged", True, "worse than listed"),
        ("flagged", "flagged wrong", True, "worse than listed"),
        ("failed", "near", True, "worse than listed"),
        ("wrong", "failed", True, "worse than listed"),
        ("flagged", "pass pass", True, "passes now"),
        ("flagged", "pass", False, ""),
    ],
)
def test_known_misses_may_only_shrink(listed, outcomes, whole, reason):
    results = [Result(outcome) for outcome in outcomes.split()]
    found = objection(results, ALLOWS.get(listed, set()), whole)
    assert found.partition(":")[0] == reason


def test_known_misses_name_their_groups():
    assert {name.partition("/")[0] for name in read_known()} <= set(groups.GROUPS)


@pytest.mark.parametrize(("scale", "passes"), [(1, True), (0.6, False), (1.7, False)])
def test_simulated_values_expose_a_wrong_spread(scale, passes):
    value, *draws = np.random.default_rng(0).normal(size=(1001, 500))
    found = trials.calibration({"x": value}, False, {"x": scale * np.array(draws)})
    assert found.reference_grade == passes


def test_the_command_resumes_on_the_same_source(tmp_path, monkeypatch, capsys):
    ran = []

    def in_process(due, side_by_side):
        for job in due:
            for seed in job.missing():
                ran.append(seed)
                job.keep(seed, job.case.trial(seed))
            yield job

    def run(line, source="first", outcome="pass"):
        case = Case("hard", "tiny", lambda seed: Result(outcome), source)
        monkeypatch.setattr(command, "catalogue", lambda *_: [case])
        ran.clear()
        return command.main(["--out", str(tmp_path), *line.split()]), ran

    monkeypatch.setattr(jobs, "run", in_process)
    monkeypatch.setattr(command, "read_known", dict)
    assert run("tiny --seeds 1") == (0, [1])
    assert run("hard") == (0, [0, 2])
    assert run("--stale", "second", "wrong") == (0, [])
    assert "3 of these results come from an earlier source" in capsys.readouterr().out
    assert run("hard/t*", "second", "wrong") == (1, [0, 1, 2])
    assert run("", "second") == (1, [])
    assert "FAIL hard/tiny: a new miss: wrong" in capsys.readouterr().out
    assert run("--redo", "second") == (0, [0, 1, 2])
    monkeypatch.setattr(command, "read_known", lambda: {"hard/gone": {"unsure"}})
    assert run("", "second") == (1, [])
    with pytest.raises(SystemExit):
        run("tinny")


@pytest.mark.slow
def test_a_worker_that_does_not_end_well_is_a_miss(tmp_path):
    endings = {
        "ValueError": (time.sleep, -1, 5),
        "status 3": (os._exit, 3, 5),
        "Over 1 s": (partial(pow, 3), 10**9, 5),
        "hung": (time.sleep, 600, 5),
        "Over 0.001 GB": (time.sleep, 600, 0.001),
    }
    due = [
        jobs.Job(Case("own", name, trial, ""), [seed, seed - 1], tmp_path, 1, memory)
        for name, (trial, seed, memory) in endings.items()
    ]
    for job in jobs.run(due, 2):
        first, second = job.results().values()
        assert first.outcome == second.outcome == "failed"
        assert job.case.name in first.note
        assert ("Not run" in second.note) == (job.case.name != "ValueError")

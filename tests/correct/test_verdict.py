from dataclasses import replace

import pytest

from cvi.correct.error import Report, Worst
from cvi.correct.verdict import Course, Flaws, Modes, judge

DONE = Course(exact=False, rising=False, settled=True)
WEIGHED = Report(("a",), "weights", Worst(900, "a[3]"), 0.4, 4000, distinct=3000)
MOVED = replace(WEIGHED, method="moves", pareto_k=1.5, rhat=Worst(1.005, "a[1]"))


def verdict(report, course=DONE, ess=400):
    return judge(course, Flaws(), [report], Modes(), ess)


def test_a_good_fit_names_its_worst_latent_and_only_what_was_measured():
    weighed, moved = verdict(WEIGHED), verdict(MOVED)
    assert weighed.verdict == moved.verdict == "good" and weighed.ess == 900
    assert "900 effective draws of 'a[3]'" in weighed.reason
    assert "R-hat" not in weighed.reason and "Pareto" not in moved.reason
    untested = verdict(Report(("a",), "test"))
    assert untested.verdict == "doubtful" and "Pareto" not in untested.reason


@pytest.mark.parametrize(
    "report, words",
    [
        (replace(WEIGHED, pareto_k=0.71), "unsound"),
        (replace(WEIGHED, pareto_k=0.55, weighed=100), "unsound"),
        (replace(WEIGHED, ess=Worst(399, "a[3]")), "fewer than 400"),
        (replace(WEIGHED, distinct=999), "1,000 distinct"),
        (replace(WEIGHED, bias=Worst(0.16, "a[0]")), "biased"),
        (replace(MOVED, rhat=Worst(1.011, "a[1]")), "disagree"),
        (replace(MOVED, divergent=0.01), "cannot enter"),
    ],
)
def test_each_limit_counts(report, words):
    assert verdict(report).verdict == "doubtful" and words in verdict(report).reason


def test_the_effective_draws_that_were_asked_for_are_required():
    assert "fewer than 5,000" in verdict(MOVED, ess=5000).reason


def test_more_steps_are_advised_only_while_the_elbo_rises():
    assert "max_steps" in verdict(WEIGHED, Course(False, True, False)).remedy
    assert "max_steps" not in verdict(WEIGHED, Course(False, False, False)).remedy

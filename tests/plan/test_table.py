"""The printout of a plan."""

import pytest

from cvi.plan.table import FactorRow, LatentRow, StepCost, Table

LATENTS = (
    LatentRow("sd", "outer", "dense Gaussian, unconstrained", "-"),
    LatentRow("u", "field", "Gaussian, arrow: banded, border 2, unconstrained", "-"),
)
FACTORS = (FactorRow("u", "closed form", "-"), FactorRow("y<1>", "quadrature", "-"))


def test_the_key_has_just_the_words_that_appear():
    both, one = (str(Table(x, FACTORS)) for x in (LATENTS, LATENTS[:1]))
    assert "\nfield: " in both and "\narrow: " in both and "\nouter: " in one
    assert "field" not in one and "arrow" not in one and "labels" not in both
    assert "matrix is arrow: banded, border 2." in both


def test_a_prior_is_told_from_an_observed_site():
    text = str(Table(LATENTS, FACTORS))
    assert "u (prior)" in text and "y<1> (prior)" not in text and "step" not in text


@pytest.mark.parametrize(
    "seconds, memory, words, named",
    [
        (1e-5, 2.3e8, ("1 ms", "200 MB"), False),
        (0.044, 9.7e8, ("40 ms", "1 GB"), False),
        (0.044, 2.4e10, ("40 ms", "20 GB"), True),
        (1234, 2e8, ("1,000 s", "200 MB"), True),
    ],
)
def test_a_cost_has_one_digit_and_a_cause_if_high(seconds, memory, words, named):
    text = str(Table(LATENTS, FACTORS, cost=StepCost(seconds, memory, "u", "because")))
    assert all(f"about {x}" in text for x in words) and ("because" in text) == named


def test_names_are_escaped_in_a_notebook():
    html = Table(LATENTS, FACTORS, ("a < b",))._repr_html_()
    assert html.count("<table>") == 2 and "y&lt;1&gt;" in html and "a &lt; b" in html

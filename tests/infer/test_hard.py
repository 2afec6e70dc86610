"""A fit of a hard posterior is right, or its verdict says that it may not be."""

import warnings

import jax
import pytest

import cvi
from models.hard import CASES
from models.truth import is_wrong

QUICK = {"unequal_modes", "funnel", "at_bound"}
SOLVED = {"banana", "funnel", "at_bound", "binary_pairs_200", "binary_pairs_2000"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in CASES],
)
def test_a_wrong_fit_is_never_trusted(name):
    case = CASES[name]
    with warnings.catch_warnings(record=True, action="always") as caught:
        method = cvi.CVI(case.model, progress_bar=False)
        fit = method.run(jax.random.key(0), **case.load())
    found = case.error(case.truth(), fit.sample(jax.random.key(100), 4000))
    if fit.diagnostics.verdict in ("exact", "good"):
        assert not is_wrong(found), found
    else:
        assert any(fit.diagnostics.reason in str(item.message) for item in caught)
    if name in SOLVED:
        assert found.reference_grade, found

"""A fit of a hard posterior is right, or its verdict says that it may not be.

These are samples: `python -m benchmarks.accuracy hard` takes every case, on 3 seeds.
"""

import warnings

import jax
import pytest

import cvi
from models.hard import CASES
from models.truth import is_wrong
from tests.tiers import tiered

SOLVED = ["banana", "funnel", "at_bound"]


@pytest.mark.parametrize("name", ["unequal_modes", "narrow_and_wide", *tiered(SOLVED)])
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

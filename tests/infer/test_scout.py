"""Which far points of a scan get a start of their own."""

import numpy as np
import pytest
from scipy.stats import norm

from cvi.infer import scout

THETA = np.array([[0.0], [-30.0], [12.0]])
SHAPES = {
    "a skewed peak": (lambda x: x / 2 - np.exp(x / 8) * 4, []),
    "a second peak": (lambda x: np.logaddexp(-(x**2), -9 - (x - 12) ** 2), [2]),
    "a slab": (lambda x: np.logaddexp(norm.logpdf(x), norm.logpdf(x, 0, 1e4)), [1, 2]),
    "a higher point": (lambda x: x, [2]),
}


@pytest.mark.parametrize(("density", "kept"), SHAPES.values(), ids=SHAPES)
def test_only_a_point_on_the_flank_is_passed_over(monkeypatch, density, kept):
    monkeypatch.setattr(scout, "heights", lambda _, theta: density(theta[:, 0]))
    found = scout.off_the_flanks(None, THETA, density(THETA[:, 0]), np.array([1, 2]))
    assert found.tolist() == kept

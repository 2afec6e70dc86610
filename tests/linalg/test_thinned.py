"""Dropped couplings, against the partially factorised Gaussian in dense algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cvi.linalg import choose
from tests.linalg.test_structures import results
from tests.tiers import slow


@pytest.mark.parametrize("columns", [(0, 3), slow(())])
def test_groupings_are_independent_once_the_border_is_integrated_out(
    x64, models, columns
):
    (prior, data), size = models.crossed(400, 60, 25)
    nested = 61 + data.index[:, 0] % 10 + 25
    data = data._replace(columns=columns, index=np.c_[data.index, nested])
    patterns, size = [prior._replace(index=np.arange(96)[:, None]), data], size + 10
    structure, terms = choose._thinned(patterns, size), models.fill(patterns, size)
    label = structure.groupings.label
    assert label[1] == label[60] == label[95] != label[61] == label[85]

    matrices = [models.matrix(rows) for rows, _ in terms]
    full = sum(a.T * w @ a for a, (_, w) in zip(matrices, terms, strict=True))
    border = full[:, label < 0]
    explained = border @ np.linalg.solve(border[label < 0], border.T)
    precision = np.where(label[:, None] == label, full, explained)
    inverse, b = np.linalg.inv(precision), np.sin(np.arange(size))
    # So the bound needs no term for the couplings that are dropped.
    assert np.trace(full @ inverse) == pytest.approx(size)
    variances = [np.diag(a @ inverse @ a.T) for a in matrices]
    truths = np.linalg.slogdet(precision)[1], inverse @ b, inverse, *variances
    for result, truth in zip(results(structure, terms, b), truths, strict=True):
        assert_allclose(result, truth, atol=1e-11)

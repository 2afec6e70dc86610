"""The labels that start a mixture find clusters of any size, and invent none."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from cvi.blocks.clusters import cluster, regrouped


@pytest.mark.parametrize("seed", range(3))
def test_regrouping_finds_the_small_clusters_that_k_means_gives_up(seed):
    rng = np.random.default_rng(seed)
    truth = np.repeat(np.arange(4), [4000, 300, 300, 15])
    centres = np.array([[-30, 0, 0], [8, 0, 0], [8, 4, 0], [8, 0, 8]])
    x = centres[truth] + np.where(truth, 0.4, 4)[:, None] * rng.normal(size=(4615, 3))
    labels = cluster(x, 4, rng)
    assert adjusted_rand_score(truth, labels) < 0.5
    assert adjusted_rand_score(truth, regrouped(x, labels, 4)) == 1


def test_regrouping_leaves_clusters_that_overlap():
    rng = np.random.default_rng(0)
    x = 2.0 * rng.integers(3, size=(3000, 1)) + rng.normal(size=(3000, 1))
    labels = cluster(x, 3, rng)
    np.testing.assert_array_equal(regrouped(x, labels, 3), labels)

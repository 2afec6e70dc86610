import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cvi.correct.grid import Grid, along
from cvi.correct.space import log_normal
from tests.correct.spaces import space_of


def grid_of(space, spacing=1.0):
    return Grid(space, lambda *_: None, spacing, np.eye(space.size))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_grid_follows_a_long_tail(size):
    truth = stats.loggamma(2, loc=-1, scale=2)
    grid = grid_of(
        space_of(size, lambda u: truth.logpdf(u[:, 0]) + log_normal(u[:, 1:]))
    )
    assert grid.cover(3000) and grid.ends[0, 0] < -5
    logs = grid.table(lambda x: x.log_density)
    sample = grid.sample(logs, np.random.default_rng(0), 8000)
    x, weights = sample.points.noise[:, 0], sample.posterior
    assert weights.values @ (x < truth.ppf(0.025)) == pytest.approx(0.025, abs=0.003)
    assert weights.log_mean == pytest.approx(0, abs=0.02) and weights.ess > 5000


def test_a_grid_declines_a_nan_beside_the_mass_and_a_tail_without_end():
    cut = space_of(1, lambda u: np.where(u[:, 0] > 2, np.nan, log_normal(u)))
    assert not grid_of(cut).cover(3000)
    assert not grid_of(space_of(1, lambda u: 0 * u[:, 0])).cover(3000)


@given(st.integers(1, 3), st.sampled_from([2, 4]), st.integers(0, 1000))
def test_a_stencil_is_exact_for_polynomials(size, width, seed):
    grid, rng = grid_of(space_of(size, log_normal)), np.random.default_rng(seed)
    nodes = along(np.stack(np.meshgrid(*grid.axes, indexing="ij"), -1)).reshape(
        -1, size
    )
    noise = rng.uniform(-5, 5, (20, size))
    index, weights = grid.stencil(noise, width)
    at_nodes, wanted = (np.prod((x + 1) ** (width - 1), axis=1) for x in (nodes, noise))
    np.testing.assert_allclose(np.sum(weights * at_nodes[index], 1), wanted, atol=1e-6)

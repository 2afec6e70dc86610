"""The von Mises–Fisher distribution, from uniform to concentration 1e5."""

import jax
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from cvi.families import VonMisesFisher, VonMisesFisherDistribution
from cvi.families.sphere import _draw_angle
from tests.tiers import slow

pytestmark = pytest.mark.usefixtures("x64")
KAPPAS = np.array([0, 1e-6, 0.1, 1, 5, 20, 100, 500, 1e3, 1e4, 1e5])


def angle_law(size, kappa):
    """A grid of angles, their density, and the log normaliser, by brute force."""
    top = min(np.pi, (np.sqrt(size) + 12) * np.pi / 2 / np.sqrt(kappa + 1e-9))
    angle = np.linspace(0, top, 100_001)
    log_density = -2 * kappa * np.sin(angle / 2) ** 2
    log_density += special.xlogy(size - 2, np.sin(angle))
    density = np.exp(log_density - log_density.max())
    total = integrate.simpson(density, x=angle)
    log_area = np.log(2) + (size - 1) / 2 * np.log(np.pi)
    log_area -= special.gammaln((size - 1) / 2)
    return angle, density / total, np.log(total) + log_density.max() + log_area


@pytest.mark.parametrize("size", [2, slow(3), slow(10), slow(41), 2000])
@pytest.mark.parametrize(("double", "tolerance"), [(True, 1e-10), (False, 1e-4)])
def test_log_prob_entropy_and_variance(size, double, tolerance):
    loc = np.eye(1, size)[0]

    @jax.jit
    def compute(kappa):
        law = VonMisesFisherDistribution(loc, kappa)
        solved = VonMisesFisher(size).inverse_fisher_vector_product(
            kappa[:, None] * loc, loc
        )
        return law.log_prob(loc), law.entropy(), law.mean[:, 0], 1 / solved[:, 0]

    with jax.enable_x64(double):
        results = np.transpose(jax.device_get(compute(KAPPAS)))
    for kappa, (log_prob, entropy, mean, variance) in zip(KAPPAS, results, strict=True):
        angle, density, log_normaliser = angle_law(size, kappa)
        versine = 2 * np.sin(angle / 2) ** 2
        gap = integrate.simpson(density * versine, x=angle)
        spread = integrate.simpson(density * (versine - gap) ** 2, x=angle)
        assert_allclose(
            [log_prob, entropy, mean],
            [-log_normaliser, log_normaliser + kappa * gap, 1 - gap],
            rtol=tolerance / 100,
            atol=tolerance,
        )
        assert_allclose(variance, spread, rtol=100 * tolerance)


@pytest.mark.parametrize(
    ("size", "double"), [slow(2, True), (3, False), slow(300, True)]
)
def test_draws_follow_the_density(size, double):
    loc = -np.ones(size) / np.sqrt(size)
    with jax.enable_x64(double):
        draws = jax.jit(
            lambda key: VonMisesFisherDistribution(loc, KAPPAS).sample(key, (2000,))
        )(jax.random.key(0))
    draws = np.asarray(draws, float)
    assert_allclose(np.linalg.norm(draws, axis=-1), 1, atol=1e-6)
    for kappa, x in zip(KAPPAS, draws.swapaxes(0, 1), strict=True):
        grid, density, _ = angle_law(size, kappa)
        cdf = integrate.cumulative_trapezoid(density, grid, initial=0)
        angle = 2 * np.arcsin(np.minimum(np.linalg.norm(x - loc, axis=-1) / 2, 1))
        assert stats.kstest(np.interp(angle, grid, cdf), "uniform").pvalue > 1e-4
        across = x - np.outer(x @ loc, loc)
        assert np.all(np.abs(across.mean(0)) < 5 * across.std(0) / np.sqrt(len(x)))


@pytest.mark.parametrize("size", [2, slow(300)])
def test_derivative_of_a_draw_keeps_its_quantile(size):
    kappas = np.tile(KAPPAS[2:], 3)
    angles, slopes = jax.jit(
        lambda key: jax.jvp(
            lambda kappa: _draw_angle(size, key, kappa), (kappas,), (kappas,)
        )
    )(jax.random.key(0))
    for kappa, angle, slope in zip(kappas, *np.array([angles, slopes]), strict=True):
        grid, density, _ = angle_law(size, kappa)
        versine = 2 * np.sin(grid / 2) ** 2
        score = integrate.simpson(density * versine, x=grid) - versine
        d_cdf = integrate.cumulative_trapezoid(density * score, grid, initial=0)
        expected = -np.interp(angle, grid, d_cdf) / np.interp(angle, grid, density)
        assert_allclose(slope, kappa * expected, rtol=1e-4)


def test_curvature_at_the_uniform_law():
    fisher = jax.jit(jax.hessian(VonMisesFisher(3).log_partition))(np.zeros(3))
    assert_allclose(fisher, np.eye(3) / 3)


def test_inside_a_plate():
    def model():
        with numpyro.plate("rows", 5):
            return numpyro.sample("x", VonMisesFisherDistribution(np.eye(3)[0], 2))

    assert jax.eval_shape(numpyro.handlers.seed(model, 0)).shape == (5, 3)


def test_bad_parameters_are_refused():
    with pytest.raises(ValueError, match="at least two entries"):
        VonMisesFisherDistribution(np.ones(1), 1.0)
    with pytest.raises(ValueError, match="loc"):
        VonMisesFisherDistribution(np.ones(2), 1.0, validate_args=True)

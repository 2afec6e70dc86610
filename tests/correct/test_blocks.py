"""A plan that cuts dependences is good only on evidence, even if its starts agree."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from scipy import special, stats

import cvi

pytestmark = pytest.mark.filterwarnings("ignore:Verdict")
rng = np.random.default_rng(0)
X = rng.normal(size=(100, 1)) + 0.02 * rng.normal(size=(100, 2))  # Nearly twins.
Y = X.mean(1) + 0.5 * rng.normal(size=100)


def verdicts(model, *args, seeds=4, num_starts=2, **options):
    method = cvi.CVI(model, num_starts=num_starts, progress_bar=False, **options)
    return {
        method.run(jax.random.key(i), *args).diagnostics.verdict for i in range(seeds)
    }


def switched(x, y):
    with plate("predictors", 2):
        used, slab = (
            sample("used", dist.Bernoulli(0.2)),
            sample("slab", dist.Normal(0, 3)),
        )
    sample("y", dist.Normal(x @ (used * slab), 0.5), obs=y)


def narrowed(x, y):
    with plate("predictors", 2):
        used = sample("used", dist.Bernoulli(0.2))
        beta = sample("beta", dist.Normal(0, jnp.where(used, 3.0, 0.01)))
    sample("y", dist.Normal(x @ beta, 0.5), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("model, site", [(switched, "slab"), (narrowed, "beta")])
def test_spike_and_slab_in_mean_field_is_never_good(model, site):
    found = verdicts(model, X, Y, seeds=20, families={site: cvi.families.Normal})
    assert found <= {"doubtful", "bad"}


@pytest.mark.slow
@pytest.mark.parametrize("model, spike", [(switched, 0), (narrowed, 0.01)])
def test_spike_and_slab_beside_a_field_is_right_where_it_is_good(model, spike):
    states = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    covariances = (X * np.where(z, 9, spike**2) @ X.T + np.eye(100) / 4 for z in states)
    logs = [stats.multivariate_normal.logpdf(Y, cov=x) for x in covariances]
    truth = special.softmax(logs + stats.bernoulli.logpmf(states, 0.2).sum(axis=1))
    method = cvi.CVI(model, num_starts=2, progress_bar=False)
    fits = [method.run(jax.random.key(i), X, Y) for i in range(20)]
    good = [fit for fit in fits if fit.diagnostics.verdict == "good"]
    assert good
    for fit in good:
        used = fit.sample(jax.random.key(0), 8000)["used"]
        found = np.bincount(used @ [2, 1], minlength=4) / 8000
        np.testing.assert_allclose(found, truth, atol=0.075)  # Three errors at ESS 400.


def two_slopes(x, y):
    a, b = sample("a", dist.Normal(0, 3)), sample("b", dist.Normal(0, 3))
    sample("y", dist.Normal(a * x[:, 0] + b * x[:, 1], 0.5), obs=y)


def test_a_cut_is_good_only_where_it_loses_nothing():
    apart, cut = np.random.default_rng(1).normal(size=(100, 2)), [("a",), ("b",)]
    assert verdicts(two_slopes, apart, Y, blocks=cut) == {"good"}
    assert verdicts(two_slopes, apart, Y, blocks=cut, num_starts=1) == {"doubtful"}
    assert "good" not in verdicts(two_slopes, apart / 2 + X, Y, blocks=cut)

"""A mixture with its labels put back has NumPyro's density, and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy.special import logsumexp

from cvi.graph import host
from cvi.graph.read.reader import read
from cvi.labels.opened import NORMALISER, mixtures, opened
from cvi.plan.choose import Choices
from cvi.plan.mixtures import by_labels

rng = np.random.default_rng(0)
X, COUNTS = rng.normal(size=(6, 2)), np.array([0, 0, 1, 3, 0, 2])
VALUES = {"w": np.array([0.2, 0.3, 0.5]), "p": np.array(0.3), "r": np.array(1.7)}
VALUES["mu"] = rng.normal(size=(3, 2))


def mixed(w, components):
    return dist.MixtureSameFamily(dist.Categorical(w), components)


CASES = {  # The distribution, its value, and whether it has closed forms.
    "diagonal": (lambda w, mu, r, p: mixed(w, dist.Normal(mu, r).to_event(1)), X, True),
    "full": (
        lambda w, mu, r, p: mixed(
            w, dist.MultivariateNormal(mu, precision_matrix=r * jnp.eye(2))
        ),
        X,
        True,
    ),
    "regressions": (
        lambda w, mu, r, p: mixed(w, dist.Normal(X @ mu.T, r)),
        X[:, 0],
        True,
    ),
    "unnormalised": (lambda w, mu, r, p: mixed(w * r, dist.Poisson(w)), COUNTS, None),
    "heavy": (lambda w, mu, r, p: mixed(w, dist.Cauchy(mu[:, 0], r)), X[:, 0], False),
    "poisson": (lambda w, mu, r, p: dist.ZeroInflatedPoisson(p, r), COUNTS, True),
    "binomial": (
        lambda w, mu, r, p: dist.ZeroInflatedDistribution(
            dist.Binomial(5, p), gate_logits=jnp.log(r)
        ),
        COUNTS,
        True,
    ),
}


def model(make, y):
    w, p = sample("w", dist.Dirichlet(jnp.ones(3))), sample("p", dist.Beta(1, 1))
    mu = sample("mu", dist.Normal().expand([3, 2]).to_event(2))
    sample("y", make(w, mu, sample("r", dist.Gamma(2, 1)), p), obs=y)


@pytest.mark.parametrize("make, y, closed", CASES.values(), ids=CASES)
def test_the_labels_sum_to_the_density_as_written(make, y, closed):
    with jax.enable_x64(True):
        reading = read(lambda y: model(make, y), (y,), {})
        written = reading.build()
        found = opened(written, tuple(written.latents))
        (label,) = (x for n, x in found.latents.items() if n not in written.latents)
        nodes = [x.log_prob for x in found.factors_of([label.name])]
        rest = [x.log_prob for n, x in found.factors.items() if n.endswith(NORMALISER)]

        def at(nodes, state):
            values = {**VALUES, label.name: np.full(6, state)}
            rows = host.compute(nodes, found.known(reading.data, values))
            return sum(x.sum(axis=tuple(range(1, x.ndim))) for x in map(np.array, rows))

        rows = logsumexp([at(nodes, k) for k in range(label.num_states)], axis=0)
        truth = at([written.factors["y"].log_prob], 0)
        np.testing.assert_allclose(rows.sum() + at(rest, 0), truth.sum(), rtol=1e-10)
        assert closed in (None, bool(by_labels(written, Choices())))


def test_a_scaled_mixture_and_a_class_of_the_users_stay_as_they_are():
    class Shifted(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value - 1)

    for make in (
        lambda w, mu, r, p: mixed(w, Shifted(mu[:, 0], r)),
        lambda w, mu, r, p: mixed(w, dist.Normal(mu[:, 0], r)).mask(COUNTS > 0),
    ):
        with jax.enable_x64(True):
            found = read(lambda y, make=make: model(make, y), (X[:, 0],), {}).build()
        assert not mixtures(found, tuple(found.latents))

"""A weighted sample of rows has the density of them all, or shows that it has not."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import plate, sample
from scipy import special, stats

from cvi.correct.sketch import DRAWS, Sketch, Sums, calibrated
from cvi.graph.analyse.rowwise import Rowwise
from cvi.graph.read.reader import read

CENTRES = np.array([[-4.0, 0], [0, 3], [4, 0]])


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.integers(1, 3), st.sampled_from([0.0, 1e4]))
def test_the_sample_has_each_states_sums_of_products(seed, columns, offset):
    rng = np.random.default_rng(seed)
    x = offset + rng.normal(size=(4000, columns))
    r, counts = rng.dirichlet([0.1, 0.1, 0.01], 4000), rng.integers(1, 4, 4000)
    rows, w, c = calibrated(x, counts.astype(float), r, rng)
    ones = np.column_stack([np.ones(4000), x - offset])
    whole = np.einsum("ik,ia,ib->kab", counts[:, None] * r, ones, ones)
    part = np.einsum("ik,ia,ib->kab", w[:, None] * r[rows] + c, ones[rows], ones[rows])
    assert len(rows) < 1500
    np.testing.assert_allclose(part, whole, atol=1e-6)


def mixture(component):
    def model(x):
        mu = sample("mu", dist.Normal(0, 10).expand([3, 2]).to_event(2))
        with plate("rows", len(x)):
            z = sample("z", dist.Categorical(jnp.ones(3) / 3))
            sample("x", component(mu[z]).to_event(1), obs=x)

    return model


def rowwise_of(model, x):
    reading = read(model, (x,), {})
    built = reading.build()
    return Rowwise.of(built, built.latents["z"], built.factors_of(["z"])), reading.data


@pytest.mark.parametrize(
    "component, twin, close",
    [(dist.Normal, stats.norm, True), (dist.Laplace, stats.laplace, False)],
)
def test_a_sketch_knows_its_error(component, twin, close):
    rng = np.random.default_rng(0)
    x = 2 * CENTRES[rng.integers(3, size=20_000)] + rng.laplace(size=(20_000, 2))
    mu = 2 * CENTRES + 0.012 * rng.normal(size=(DRAWS, 3, 2))  # A posterior sd.
    logits = twin.logpdf(x[:, None], mu[:, None]).sum(axis=-1) - np.log(3)
    truth = special.logsumexp(logits, axis=-1).sum(axis=-1)
    with jax.enable_x64(True):
        rowwise, data = rowwise_of(mixture(component), x)
        r = special.softmax(logits[0], axis=-1)
        sketch = Sketch.of(Sums(rowwise, dict), data, {}, r, rng)
        total, probabilities = sketch.total(sketch.sample, {"mu": mu})
        errors = sketch.errors({"mu": mu})
    assert len(sketch.sample.rows) < 1500
    np.testing.assert_allclose(total + errors, truth, rtol=1e-12)
    np.testing.assert_allclose(probabilities[0], r[sketch.watched], atol=1e-9)
    assert errors.std() < 0.01 if close else errors.std() > 0.15


@pytest.mark.parametrize(
    "loc",
    [
        lambda mu: jnp.cumsum(mu, axis=0),
        lambda mu: mu - mu.mean(axis=0),
        lambda mu: mu + sample("own", dist.Normal())[:, None],
    ],
)
def test_rows_that_read_more_than_their_data_have_no_sketch(loc):
    with jax.enable_x64(True):
        model = mixture(lambda mu: dist.Normal(loc(mu)))
        assert rowwise_of(model, np.ones((7, 2)))[0] is None

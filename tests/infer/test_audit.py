"""Every fit is held against NumPyro's own density."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

import cvi
from cvi.blocks.conditional import Field
from cvi.correct import parts
from cvi.graph.read import sites, terms
from cvi.infer.program import models

KEY = jax.random.key(0)
X = np.linspace(-1, 2, 7)
Y = 1.5 * X + np.random.default_rng(0).normal(size=7)


def fit(model, *args, **options):
    return cvi.CVI(model, progress_bar=False, **options).run(KEY, *args)


def line(x, y):
    w = numpyro.sample("w", dist.Normal(0, 10))
    with numpyro.handlers.scale(scale=2.0):
        numpyro.sample("y", dist.Normal(w * x, 0.5), obs=y)


def test_a_reader_that_drops_a_scale_is_caught(monkeypatch):
    assert fit(line, X, Y).diagnostics.verdict == "exact"
    density = sites.density
    monkeypatch.setattr(sites, "density", lambda s, x: density(s | {"scale": None}, x))
    with pytest.raises(ValueError, match="Site 'y' was misread"):
        fit(line, X, Y)


def test_a_model_that_changes_between_calls_is_caught():
    calls = itertools.count()
    with pytest.raises(ValueError, match=r"'y' was misread.*from one call to the next"):
        fit(lambda x, y: line(x, y + np.full(7, next(calls), float)), X, Y)


def test_a_wrong_closed_form_is_not_called_exact(monkeypatch):
    def wrong(d, value):
        return terms.of_normal(d, value) | {"precision": 1 / d.scale}

    monkeypatch.setitem(terms.TERMS, dist.Normal, wrong)
    with pytest.warns(UserWarning, match="closed form for 'w' does not match"):
        assert fit(line, X, Y).diagnostics.verdict == "bad"


def test_a_wrong_conjugate_block_is_not_called_exact(monkeypatch):
    def model(y):
        rate = numpyro.sample("rate", dist.Gamma(2, 1))
        numpyro.sample("y", dist.Poisson(rate), obs=y)

    assert fit(model, np.arange(7)).diagnostics.verdict == "exact"
    with pytest.warns(UserWarning, match=r"before it converged\. Raise"):
        fit(model, np.arange(7), step_size=0.1, max_steps=2)
    members = parts.Members
    monkeypatch.setattr(parts, "Members", lambda eta, *x: members(1.5 * eta, *x))
    with pytest.warns(UserWarning, match="closed form for 'rate' does not match"):
        assert fit(model, np.arange(7)).diagnostics.verdict == "bad"


@pytest.mark.slow
def test_a_field_that_is_wrong_given_the_outer_latents_is_not_called_good(monkeypatch):
    def model(x, y):
        w = numpyro.sample("w", dist.Normal(0, 9))
        noise = numpyro.sample("noise", dist.LogNormal())
        numpyro.sample("y", dist.Normal(w * x, noise), obs=y)

    key, precision = jax.random.key(1), Field.precision_of
    sd = fit(model, X, Y).sample(key, 4000)["w"].std()
    models.clear()
    monkeypatch.setattr(Field, "precision_of", lambda *x: 2 * precision(*x))
    found = fit(model, X, Y)  # Weights on the model's own density repair a small field.
    assert found.diagnostics.verdict == "good"
    assert found.sample(key, 4000)["w"].std() == pytest.approx(sd, rel=0.1)
    monkeypatch.setattr("cvi.correct.joint.whole.MAX_DRAWN", 0)
    with pytest.warns(UserWarning, match="closed form for .* does not match"):
        assert fit(model, X, Y).diagnostics.verdict == "bad"


@pytest.mark.slow
def test_draws_outside_their_supports_are_caught(monkeypatch):
    def model(high):
        def step(_, high):
            return None, numpyro.sample("x", dist.Uniform(0, high))

        scan(step, None, high, reverse=True)

    monkeypatch.setattr(sites, "as_executed", lambda site, tree: tree)
    with pytest.warns(UserWarning, match="draws of 'x' lie outside their support"):
        assert fit(model, np.array([1.0, 50.0])).diagnostics.verdict == "bad"


def separated(scale, x):
    """A likelihood that rounds to NaN once a logit passes 37."""
    p = jax.nn.sigmoid(numpyro.sample("b", dist.Normal(0, scale)) * x)
    numpyro.factor("y", (x > 0) * jnp.log(p) + (x < 0) * jnp.log(1 - p) * 1.0)
    numpyro.factor("z", 0.0 * jnp.log(1 - p))


def test_a_nan_density_is_reported_where_the_posterior_has_mass():
    x = np.array([-3, -1, 0.5, 3.0])
    with pytest.warns(UserWarning, match="density of .*'z' turns NaN where .* 'b'"):
        assert fit(separated, 30.0, x).diagnostics.verdict in ("doubtful", "bad")
    assert fit(separated, 2.0, x).diagnostics.verdict == "good"


@pytest.mark.slow
def test_a_density_that_has_fallen_away_before_it_turns_nan_is_no_fault():
    def model(y):
        scale = numpyro.sample("scale", dist.Normal(1, 1))
        numpyro.sample("y", dist.Normal(0, scale), obs=y)

    assert fit(model, Y[:3]).diagnostics.verdict == "good"


@pytest.mark.slow
def test_a_nan_density_is_reported_in_a_field():
    def model(x, y):
        p = jax.scipy.stats.norm.cdf(
            x @ numpyro.sample("b", dist.Normal(0, 5), sample_shape=(10,))
        )
        numpyro.factor("y", y * jnp.log(p) + (1 - y) * jnp.log(1 - p))

    group = np.repeat(np.arange(10), 40)
    x, mixed = np.eye(10)[group], np.arange(400.0) % 2
    assert fit(model, x, mixed).diagnostics.verdict == "good"
    with pytest.warns(UserWarning, match="density of 'y' turns NaN"):
        fit(model, x, np.where(group == 0, 1, mixed))


@pytest.mark.slow
def test_large_narrow_counts_are_no_misreading():
    counts = jnp.array([100_300, 149_900], jnp.int32)

    def model():
        p = numpyro.sample("p", dist.Beta(1, 1))
        numpyro.sample("k", dist.Binomial(2 * counts, p), obs=counts)

    assert fit(model).diagnostics.verdict == "exact"

"""A refit with `init=` beside a cold one, by their steps and their answers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import cvi
from cvi.blocks.conditional import FIELD
from cvi.infer.resume import flatten, restore
from cvi.messages.quadrature import Pseudo
from tests.infer.test_cvi import cubic, scaled_regression

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(np.exp(4 + np.cumsum(RNG.normal(0, 0.1, 80))))


def fit(model, *args, seed=0, **options):
    return cvi.CVI(model, **options).run(jax.random.key(seed), *args)


def series(y):
    first = numpyro.sample("first", dist.Normal(0, 5))
    sd = numpyro.sample("sd", dist.HalfNormal(1))
    level = numpyro.sample("level", dist.GaussianRandomWalk(sd, len(y)))
    numpyro.sample("y", dist.Poisson(jnp.exp(first + level)), obs=y)


def test_pseudo_observations_keep_their_rows_and_other_blocks_their_shapes():
    old = {
        FIELD: [Pseudo(np.arange(2.0), np.ones(2))],
        "a": np.ones(2),
        "b": np.ones(2),
    }
    new = {FIELD: [Pseudo(*np.full((2, 3), 9.0))], "a": np.zeros(2), "b": np.zeros(3)}
    found = restore(flatten(old), new | {"empty": []})
    assert list(found) == [FIELD, "a"] and found["a"].tolist() == [1, 1]
    assert np.array(found[FIELD]).tolist() == [[[0, 1, 9], [1, 1, 9]]]
    assert restore(flatten(new), old)[FIELD][0].shift.tolist() == [9, 9]


@pytest.mark.slow
def test_one_more_month_takes_fewer_steps_and_gives_the_same_answer():
    before, steps = fit(series, COUNTS[:-1]), []
    for seed in range(4):
        cold, warm = (fit(series, COUNTS, seed=seed, init=x) for x in (None, before))
        assert warm.diagnostics.verdict == cold.diagnostics.verdict == "good"
        assert warm.log_evidence == pytest.approx(cold.log_evidence, abs=0.15)
        assert warm.history.elbo[0] > cold.elbo - 10
        steps.append([len(cold.history), len(warm.history)])
    assert np.less(*np.sum(steps, axis=0)[::-1])


def test_a_fit_of_other_data_that_begins_below_a_fresh_start_is_passed_over():
    x, y = cubic(50)
    stale = fit(scaled_regression, x, x @ np.ones(4) + 1e-4 * y)
    cold, warm = (fit(scaled_regression, x, y, init=x_) for x_ in (None, stale))
    assert warm.diagnostics.verdict == "good"
    assert warm.history.elbo[0] > 2 * cold.history.elbo[0]
    assert warm.log_evidence == pytest.approx(cold.log_evidence, abs=0.05)


@pytest.mark.slow
def test_a_fit_in_a_mode_that_has_faded_does_not_hold_the_refit_there():
    def model(y):
        x = numpyro.sample("x", dist.Normal(0, 5))
        numpyro.sample("square", dist.Normal(x**2, 0.1), obs=9.0)
        numpyro.sample("y", dist.Normal(x, 1), obs=y)

    warm = fit(model, -3.0, init=fit(model, 3.0))
    assert warm.diagnostics.verdict == "good"
    assert warm.sample(jax.random.key(0))["x"].mean() == pytest.approx(-3, abs=0.01)

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.special import logsumexp

import cvi
from tests.results import test_export
from tests.results.test_predict import Y, process, scanned, summed, walk
from tests.tiers import tiered

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY, N = jax.random.key(1), 20_000
X, GROUP, NEW = np.array([-1.0, 0, 2]), np.array([5, 0, 2]), np.array([0.5, -1, 4])


def predictive(x):
    return logsumexp(x, axis=0) - np.log(len(x))


def test_training_rows_score_as_in_arviz(grouped):
    found = grouped.fit.log_likelihood(KEY, grouped.x, grouped.group, 6, grouped.y)
    exported = grouped.fit.to_arviz(KEY)["log_likelihood"]["y"].values[0]
    assert list(found) == ["y"] and type(found["y"]) is np.ndarray
    np.testing.assert_allclose(found["y"], exported, rtol=1e-12)


def test_new_rows_score_at_the_draws_of_sample(grouped, tmp_path, compilations):
    draws = grouped.fit.sample(KEY)
    mean = draws["slope"][:, None] * X + draws["effect"][:, GROUP]
    found = grouped.fit.log_likelihood(KEY, X, GROUP, 6, y=NEW)["y"]
    np.testing.assert_allclose(found, stats.norm(mean, 0.5).logpdf(NEW))
    grouped.fit.save(tmp_path / "fit.npz")
    loaded = cvi.load(tmp_path / "fit.npz", grouped.model)
    compilations.clear()
    found = loaded.log_likelihood(KEY, X, GROUP, 6, y=-NEW)["y"]
    np.testing.assert_allclose(found, stats.norm(mean, 0.5).logpdf(-NEW))
    assert not compilations


def test_a_new_group_is_integrated_over_its_prior(grouped):
    draws = grouped.fit.sample(KEY, N)
    found = grouped.fit.log_likelihood(KEY, X, np.full(3, 6), 7, NEW, num_samples=N)
    sd = np.hypot(draws["tau"], 0.5)[:, None]
    expected = stats.norm(draws["slope"][:, None] * X, sd).logpdf(NEW)
    np.testing.assert_allclose(predictive(found["y"]), predictive(expected), atol=0.06)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((X, GROUP, 6), "observes nothing.*Pass the observations"),
        (
            (X, GROUP, 6, NEW * [1, np.nan, 1]),
            r"'y' cannot be scored.*NaN.*\[1\].*mask",
        ),
        (
            (X * [1, 1, np.nan], GROUP, 6, NEW),
            r"'y' cannot be scored at row \[2\].*NaN",
        ),
        ((X, GROUP + 1, 6, NEW), "index 6"),
        ((X, GROUP, 6, NEW[:, None]), "'y' has a value of shape"),
    ],
)
def test_bad_data_are_refused(grouped, arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        grouped.fit.log_likelihood(KEY, *arguments)


def masked_walk(y, mask):
    x = numpyro.sample("x", dist.GaussianRandomWalk(1.0, len(y)))
    with handlers.mask(mask=mask):
        numpyro.sample("y", dist.Normal(x, 0.5), obs=y)


def gappy_walk(y, mask):
    x = numpyro.sample("x", dist.GaussianRandomWalk(1.0, len(y)))
    numpyro.sample("y", dist.Normal(x, 0.5), obs=y, obs_mask=mask)


def masked_scan(y, mask):
    def step(last, now):
        x = numpyro.sample("x", dist.Normal(last, 1))
        numpyro.sample("y", dist.Normal(x, 0.5).mask(now[1]), obs=now[0])
        return x, None

    scan(step, 0.0, (y, mask))


def given_others(y, row, others):
    """The log density of one row of a noisy random walk."""
    time = np.arange(len(y)) + 1
    cov = np.minimum.outer(time, time) + np.eye(len(y)) / 4
    both, rest = (
        stats.multivariate_normal(cov=cov[np.ix_(at, at)]).logpdf(y[at])
        for at in (np.r_[others, row], others)
    )
    return both - rest


@pytest.mark.parametrize(
    "model", tiered([masked_walk, gappy_walk, masked_scan], quick=[masked_walk])
)
def test_folds_by_mask_keep_a_series_and_compile_once(fitted, compilations, model):
    for fold, row in enumerate([1, 3]):
        held = np.arange(5) == row
        fit = fitted(model, Y, ~held)
        compilations.clear()
        (found,) = fit.log_likelihood(KEY, Y, held, num_samples=N).values()
        assert not (fold and compilations)
        assert found.shape == (N, 5) and not found[:, ~held].any()
        expected = given_others(Y, row, np.flatnonzero(~held))
        assert predictive(found)[row] == pytest.approx(expected, abs=0.03)
    with pytest.warns(UserWarning, match="'x'.*'y' has changed"):
        (found,) = fit.log_likelihood(KEY, np.where(held, Y, np.nan), held).values()
    assert np.isfinite(found).all()


@pytest.mark.slow
@pytest.mark.parametrize("model", [scanned, walk, summed, process])
def test_a_longer_series_goes_on_from_the_fit(fitted, model):
    y = np.r_[Y, 6.5, 5.0]
    found = fitted(model, 5, Y).log_likelihood(KEY, 7, y, num_samples=N)["y"]
    expected = [given_others(y, row, np.arange(5)) for row in (5, 6)]
    np.testing.assert_allclose(predictive(found)[5:], expected, atol=0.04)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Verdict")
def test_new_rows_draw_their_own_labels(fitted):
    def model(y):
        centres = numpyro.sample("centres", dist.Normal(np.array([-3.0, 3.0]), 1))
        with numpyro.plate("rows", len(y)):
            label = numpyro.sample("label", dist.Categorical(jnp.array([0.3, 0.7])))
            numpyro.sample("y", dist.Normal(centres[label], 0.5), obs=y)

    fit, new = fitted(model, np.array([-3.2, -2.9, 3.1, 2.8, 3.3])), np.array([3.0, -3])
    centres = fit.sample(KEY, N)["centres"]
    expected = np.log(stats.norm(centres[:, None], 0.5).pdf(new[:, None]) @ [0.3, 0.7])
    found = fit.log_likelihood(KEY, new, num_samples=N)["y"]
    np.testing.assert_allclose(predictive(found), predictive(expected), atol=0.04)


@pytest.mark.slow
def test_every_kind_of_site_scores_by_observation(fitted):
    y, mask = test_export.Y, test_export.MASK
    fit = fitted(test_export.every_kind, -y, ~mask)
    m = fit.sample(KEY)["m"][:, None]
    first, second = (stats.norm(m).logpdf(column) for column in y.T)
    expected = {
        "event": first + second,
        "masked": first * mask,
        "scaled": first / 2,
        "gappy_observed": first * mask,
        "unplated": first,
        "series": stats.norm(m).logpdf(np.diff(y[:, 0], prepend=0)),
    }
    found = fit.log_likelihood(KEY, y, mask)
    assert list(found) == list(expected)
    for name, truth in expected.items():
        np.testing.assert_allclose(found[name], truth)


@pytest.mark.slow
def test_a_subsampled_plate_scores_every_row_unscaled(fitted):
    def model(y):
        m = numpyro.sample("m", dist.Normal(0, 1))
        with numpyro.plate("rows", len(y), subsample_size=2) as rows:
            numpyro.sample("y", dist.Normal(m, 1), obs=y[rows])

    fit = fitted(model, Y)
    expected = stats.norm(fit.sample(KEY)["m"][:, None]).logpdf(NEW)
    np.testing.assert_allclose(fit.log_likelihood(KEY, NEW)["y"], expected)


@pytest.mark.slow
def test_factors_and_forecasts_have_no_score(fitted):
    def model(y, future=0):
        m = numpyro.sample("m", dist.Normal(0, 1))
        numpyro.factor("tilt", m)
        with handlers.condition(data={"y": y}):
            step = lambda last, _: (numpyro.sample("y", dist.Normal(last + m)), None)  # noqa: E731
            scan(step, 0.0, None, length=5 + future)

    fit = fitted(model, Y)
    with pytest.raises(ValueError, match=r"factor sites \['tilt'\] do not count"):
        fit.log_likelihood(KEY, None)
    with pytest.raises(ValueError, match=r"'y' cannot be scored.*past its data"):
        fit.log_likelihood(KEY, Y, future=2)


OLD, FRESH = np.random.default_rng(0).normal(size=(2, 12))


def innovations(y):
    steps = numpyro.sample("z", dist.Normal().expand([len(y) - 1]).to_event(1))
    numpyro.sample("y", dist.Normal(jnp.cumsum(jnp.append(0, steps)), 0.3), obs=y)


def imputed(y):
    gaps = numpyro.sample("z", dist.Normal().expand([2]).to_event(1))
    x = jnp.roll(y, 1).at[np.array([0, 5])].set(gaps)
    numpyro.sample("y", dist.Normal(x, 0.3), obs=y)


def one_table(y):
    z = numpyro.sample("z", dist.Normal().expand([len(y)]).to_event(1))
    table = dist.Normal(z[:, None] * np.ones(2), 0.3).to_event(2)
    numpyro.sample("y", table, obs=jnp.stack([y, y], 1))


@pytest.mark.slow
@pytest.mark.parametrize("model", [innovations, one_table, imputed])
def test_latents_that_may_be_another_data_sets_are_kept_with_a_warning(fitted, model):
    fit = fitted(model, OLD)
    fit.log_likelihood(KEY, OLD)
    with pytest.warns(
        UserWarning, match="'z' keeps its fitted values.*'y' has changed"
    ):
        fit.log_likelihood(KEY, FRESH)


@pytest.mark.slow
def test_new_rows_are_recognised_inside_an_object(fitted):
    def model(data):
        with numpyro.plate("row", 12):
            z = numpyro.sample("z", dist.Normal())
            numpyro.sample("y", dist.Normal(z, 1), obs=data.y)

    fit = fitted(model, SimpleNamespace(y=OLD))
    with pytest.warns(UserWarning, match=r"'data\.y' has changed"):
        found = fit.log_likelihood(KEY, SimpleNamespace(y=FRESH), num_samples=N)["y"]
    truth = stats.norm(0, 2**0.5).logpdf(FRESH)
    np.testing.assert_allclose(predictive(found), truth, atol=0.05)

"""`CVI.run` against closed forms."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import cvi

KEY = jax.random.key(0)


def fit(model, *args, **options):
    return cvi.CVI(model, progress_bar=False, **options).run(KEY, *args)


def regression(x, y):
    w = numpyro.sample("w", dist.Normal(0, 10).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(x @ w, 1.5), obs=y)


def scaled_regression(x, y):
    w = numpyro.sample("w", dist.Normal(0, 10).expand([x.shape[1]]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    numpyro.sample("y", dist.Normal(x @ w, sigma), obs=y)


def cubic(n, seed=0):
    x = np.vander(np.linspace(-2.5, 2.5, n), 4)
    return x, x @ [0.5, -1, 2, 1] + 1.5 * np.random.default_rng(seed).normal(size=n)


def test_row_1_known_noise_regression_is_exact_in_one_step():
    x, y = cubic(5000)
    precision = np.eye(4) / 100 + x.T @ x / 1.5**2
    covariance = np.linalg.inv(precision)
    mean = covariance @ x.T @ y / 1.5**2
    evidence = (
        stats.norm(x @ mean, 1.5).logpdf(y).sum()
        + stats.norm(0, 10).logpdf(mean).sum()
        - stats.multivariate_normal(mean, covariance).logpdf(mean)
    )
    result = fit(regression, x, y)
    assert (result.num_steps, result.converged) == (1, True)
    assert result.diagnostics.verdict == "exact"
    assert result.elbo == pytest.approx(evidence, abs=1e-8)
    root = np.asarray(result.marginal("w").scale_tril)
    np.testing.assert_allclose(result.marginal("w").loc, mean, atol=1e-10)
    np.testing.assert_allclose(root @ root.T, covariance, atol=1e-12)
    draws = result.sample(KEY, 20_000)["w"]
    np.testing.assert_allclose(draws.std(0), np.sqrt(np.diag(covariance)), rtol=0.03)


def test_row_2_a_lone_standard_normal_stops_at_once():
    result = fit(lambda: numpyro.sample("z", dist.Normal()))
    assert (result.num_steps, result.elbo) == (1, pytest.approx(0, abs=1e-12))


def test_row_5_too_few_steps_give_the_fit_so_far_and_one_warning():
    with pytest.warns(UserWarning, match="ran out of steps") as caught:
        result = fit(scaled_regression, *cubic(50), max_steps=2)
    assert len(caught) == 1
    assert (result.num_steps, result.converged) == (2, False)
    assert np.isfinite(result.sample(KEY, 10)["sigma"]).all()


def test_a_run_goes_on_from_an_earlier_fit():
    first = fit(scaled_regression, *cubic(50), num_starts=1)
    again = fit(scaled_regression, *cubic(50), num_starts=1, init=first)
    assert again.num_steps < first.num_steps
    assert again.elbo_trace[0] == pytest.approx(first.elbo, abs=0.2)


def test_an_interrupted_run_keeps_its_progress(monkeypatch):
    calls = iter(range(3))

    def update(bar, steps):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr("cvi.infer.progress.tqdm.update", update)
    with pytest.warns(UserWarning, match="interrupted"):
        result = fit(scaled_regression, *cubic(50))
    assert (result.num_steps, result.converged) == (4, False)
    assert result.elbo_trace[-1] > result.elbo_trace[0]


def test_new_data_of_the_same_shapes_compile_nothing(caplog):
    fit(scaled_regression, *cubic(50)).sample(KEY, 100)
    with jax.log_compiles():
        draws = fit(scaled_regression, *cubic(50, seed=1)).sample(KEY, 100)
    assert not [r for r in caplog.records if "Compiling" in r.getMessage()]
    assert draws["w"].shape == (100, 4)


def test_a_changed_closure_is_not_served_from_the_cache():
    data = {"y": np.zeros(4)}

    def model():
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=data["y"]
        )

    assert fit(model).marginal("mu").loc == pytest.approx(0)
    data["y"] = np.full(4, 5.0)
    assert fit(model).marginal("mu").loc == pytest.approx(4)


def test_the_elbo_counts_factors_without_latents_and_honours_scale_and_masks():
    y, seen = np.array([1.0, np.nan, 3.0]), np.array([True, False, True])

    def model():
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.factor("constant", -7.0)
        with numpyro.plate("row", 3):
            numpyro.sample("y", dist.Normal(mu), obs=y, obs_mask=seen)

    result = fit(model)
    evidence = stats.multivariate_normal([0, 0], np.eye(2) + 1).logpdf([1, 3])
    assert result.diagnostics.verdict == "exact"
    assert result.elbo == pytest.approx(evidence - 7, abs=1e-10)
    missing = result.sample(KEY, 20_000)["y"][:, 1]
    assert (missing.mean(), missing.var()) == pytest.approx((4 / 3, 4 / 3), abs=0.05)


def test_a_param_reaches_its_marginal_likelihood_optimum():
    y = np.random.default_rng(0).normal(0, 3, 200)

    def model():
        tau = numpyro.param("tau", 1.0, constraint=constraints.positive)
        numpyro.deterministic("twice", 2 * tau)
        with numpyro.plate("row", len(y)):
            numpyro.sample(
                "y", dist.Normal(numpyro.sample("u", dist.Normal(0, tau))), obs=y
            )

    twice = fit(model).sample(KEY, 2)["twice"]
    np.testing.assert_allclose(twice, 2 * np.sqrt(np.mean(y**2) - 1), rtol=2e-3)


@pytest.mark.slow
def test_a_reparam_handler_with_its_own_param_gives_the_same_posterior():
    def funnel():
        v = numpyro.sample("v", dist.Normal(0, 1.5))
        numpyro.sample("x", dist.Normal(jnp.zeros(3), jnp.exp(v / 2)))

    draws = fit(numpyro.handlers.reparam(funnel, {"x": LocScaleReparam()})).sample(
        KEY, 8000
    )
    assert (draws["v"].mean(), draws["v"].std()) == pytest.approx((0, 1.5), abs=0.08)
    assert np.std(draws["x"] / np.exp(draws["v"] / 2)[:, None]) == pytest.approx(
        1, abs=0.03
    )


def test_a_funnel_among_the_outer_latents_is_straightened():
    def model():
        v = numpyro.sample("v", dist.Normal(0, 3))
        numpyro.sample("x", dist.LogNormal(jnp.zeros(6), jnp.exp(v / 2) / 10))

    result = fit(model)
    v = result.sample(KEY, 4000)["v"]
    assert "recentred" in str(result.plan)
    assert (v.mean(), v.std()) == pytest.approx((0, 3), abs=0.2)
    assert result.elbo == pytest.approx(0, abs=0.3)


def test_reweighting_recovers_a_skewed_posterior():
    def model():
        numpyro.sample("x", dist.Gumbel(1.0, 2.0))

    result = fit(model)
    x, truth = result.sample(KEY, 4000)["x"], stats.gumbel_r(1, 2)
    assert result.diagnostics.verdict == "good"
    assert stats.kstest(x, truth.cdf).statistic < 0.01
    assert result.elbo == pytest.approx(np.log(2 * np.pi) / 2 - 1, abs=0.02)
    with pytest.raises(ValueError, match="sample"):
        result.marginal("x")


@pytest.mark.parametrize(
    "options", [{"step_size": 0}, {"step_size": 2}, {"max_steps": 0}, {"num_starts": 0}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cvi.CVI(regression, **options)


@pytest.mark.parametrize(
    "options", [{"families": {"v": cvi.families.Gamma}}, {"blocks": [("w", "v")]}]
)
def test_a_wrong_site_name_is_refused(options):
    with pytest.raises(ValueError, match=r"'v', which is not a latent.*\['w'\]"):
        fit(regression, *cubic(5), **options)


@pytest.mark.slow
def test_import_changes_no_setting_and_loads_no_heavy_library():
    script = (
        "import sys, jax, numpyro; before = dict(jax.config.values); import cvi;"
        "heavy = {'arviz', 'matplotlib'} & {*sys.modules};"
        "print(before == dict(jax.config.values), heavy)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["True", "set()"]


def test_a_narrow_peak_among_many_is_found():
    t = np.random.default_rng(1).uniform(0, 10, 40)
    y = np.sin(7 * t) + 0.3 * np.random.default_rng(0).normal(size=40)

    def model():
        w = numpyro.sample("w", dist.LogNormal(2, 1))
        numpyro.sample("y", dist.Normal(jnp.sin(w * t), 0.3), obs=y)

    assert fit(model).sample(KEY, 1000)["w"].mean() == pytest.approx(7, abs=0.05)


def test_a_mode_far_from_the_origin_is_not_overlooked():
    def model():
        weights = dist.Categorical(jnp.array([0.3, 0.7]))
        modes = dist.Normal(jnp.array([20.0, 60.0]), 3)
        numpyro.sample("a", dist.MixtureSameFamily(weights, modes))

    a = fit(model).sample(KEY, 4000)["a"]
    assert a[a > 40].mean() == pytest.approx(60, abs=0.5)
    assert np.mean(a > 40) == pytest.approx(0.7, abs=0.04)


def test_a_flat_prior_under_a_bounded_likelihood_is_called_improper():
    def model():
        a = numpyro.sample("a", dist.ImproperUniform(constraints.real, (), ()))
        numpyro.sample("y", dist.Binomial(100, 0.2 + 0.6 * jax.nn.sigmoid(a)), obs=50)

    with pytest.warns(UserWarning, match="'a'.*improper"):
        assert fit(model).diagnostics.verdict == "bad"


@pytest.mark.slow
def test_many_effects_with_a_laplace_prior_join_the_field():
    y = np.random.default_rng(0).normal(0, 2, 100)

    def model():
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("a", dist.Laplace(0 * y))), obs=y
        )

    grid = np.linspace(-12, 12, 4801)
    density = np.exp(-np.abs(grid) - (y[:, None] - grid) ** 2 / 2)
    result = fit(model)
    assert result.converged and result.plan.latents[0].block == "field"
    mean = result.sample(KEY, 8000)["a"].mean(axis=0)
    np.testing.assert_allclose(mean, density @ grid / density.sum(axis=1), atol=0.1)


def test_flat_priors_join_the_field():
    def model(x, y):
        w = numpyro.sample("w", dist.ImproperUniform(constraints.real, (), (4,)))
        numpyro.sample("y", dist.Normal(x @ w, 1.5), obs=y)

    x, y = cubic(30)
    np.testing.assert_allclose(
        fit(model, x, y).marginal("w").loc, np.linalg.lstsq(x, y)[0]
    )


def test_a_log_prob_inside_a_factor_keeps_its_support():
    def model():
        x = numpyro.sample("x", dist.Normal(1.0))
        numpyro.factor("wall", dist.Uniform(0, 100).log_prob(x))

    x, truth = fit(model).sample(KEY, 4000)["x"], stats.truncnorm(-1, np.inf, 1)
    assert x.min() >= 0
    assert (x.mean(), x.std()) == pytest.approx((truth.mean(), truth.std()), abs=0.03)


@pytest.mark.filterwarnings("ignore:Verdict")
def test_row_8_a_tiny_mixture_needs_no_markup_and_has_responsibilities():
    def model(y):
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(2) / 2))
        with numpyro.plate("component", 2):
            mu = numpyro.sample("mu", dist.Normal(0, 10))
        with numpyro.plate("point", len(y)):
            z = numpyro.sample("z", dist.Categorical(weights))
            numpyro.sample("y", dist.Normal(mu[z], 1), obs=y)

    probs = fit(model, np.array([0.0, 1, 10, 11, 12])).marginal("z").probs
    first = np.asarray(probs)[:, np.argmax(probs[0])]
    np.testing.assert_allclose(first, [1, 1, 0, 0, 0], atol=1e-6)


def test_the_data_may_bound_a_discrete_latent():
    def model(year, y):
        change = numpyro.sample("change", dist.DiscreteUniform(year.min(), year.max()))
        numpyro.sample("y", dist.Normal(jnp.where(year < change, 0, 9), 1), obs=y)

    year = np.arange(1851, 1862)
    assert set(fit(model, year, 9.0 * (year >= 1856)).sample(KEY)["change"]) == {1856}

"""Family blocks beside a field, against posteriors that are summed on a grid."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO
from scipy import special, stats

import cvi
from tests.tiers import slow

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
GROUPS, GROUP = 8, np.arange(40) % 8
X = RNG.normal(size=(40, 3))
Y = 1 + RNG.normal(0, 0.8, GROUPS)[GROUP] + 0.4 * X[:, 0] + RNG.normal(size=40)
TAUS = np.linspace(0.005, 4, 400)
GAMMA = {"tau": cvi.families.Gamma}


def multilevel(y, x=None):
    tau = sample("tau", dist.Gamma(2, 2))
    mean = sample("a", dist.Normal(0, 5))
    with plate("group", GROUPS):
        mean += sample("u", dist.Normal(0, tau))[GROUP]
    if x is not None:
        with plate("covariate", x.shape[1]):
            mean += x @ (sample("z", dist.Bernoulli(0.3)) * sample("b", dist.Normal()))
    sample("y", dist.Normal(mean), obs=y)


def log_joint(x=X[:, :0]):
    """Of y and each tau, with the effects and the slopes of x integrated out."""
    fixed, same = 25 + x @ x.T + np.eye(len(Y)), GROUP[:, None] == GROUP
    logs = [stats.multivariate_normal.logpdf(Y, cov=fixed + t**2 * same) for t in TAUS]
    return logs + stats.gamma.logpdf(TAUS, 2, scale=0.5) + np.log(TAUS[1] - TAUS[0])


def moments(weights):
    mean = weights @ TAUS
    return mean, np.sqrt(weights @ (TAUS - mean) ** 2)


def run(model, *args, **options):
    return cvi.CVI(model, progress_bar=False, **options).run(KEY, *args)


def blocks(fit):
    return {row.latent: row.block for row in fit.plan.latents}


@pytest.mark.parametrize(
    "options, kind",
    [
        ({"families": GAMMA}, dist.Gamma),
        slow({"blocks": [("tau", "a")]}, dist.LogNormal),
        slow({"families": {"a": cvi.families.Normal}}, dist.Distribution),
    ],
)
def test_a_family_on_one_site_leaves_the_rest_their_field(options, kind):
    fit, logs = run(multilevel, Y, **options), log_joint()
    assert blocks(fit)["u"] == "field" and fit.diagnostics.verdict == "good"
    draws, truth = fit.sample(KEY, 8000), moments(special.softmax(logs))
    marginal = fit.marginal("tau")
    assert isinstance(marginal, kind)
    np.testing.assert_allclose([draws["tau"].mean(), draws["tau"].std()], truth, 0.04)
    np.testing.assert_allclose(marginal.mean, truth[0], 0.04)
    assert fit.log_evidence == pytest.approx(special.logsumexp(logs), abs=0.05)
    # Mean field would make the intercept independent of the effects, and too sure.
    assert np.corrcoef(draws["a"], draws["u"].mean(axis=1))[0, 1] < -0.8
    np.testing.assert_allclose(fit.marginal("u").scale, draws["u"].std(axis=0), 0.05)


def test_without_the_correction_the_site_has_its_familys_best_member():
    """The ELBO of each gamma distribution is a sum over the grid."""
    fit, logs = run(multilevel, Y, families=GAMMA, correct=False), log_joint()
    members = itertools.product(np.linspace(4, 12, 41), np.linspace(0.5, 1.3, 81))
    odds = [
        special.softmax(stats.gamma.logpdf(TAUS, a, scale=m / a)) for a, m in members
    ]
    elbos = [w @ logs + stats.entropy(w) for w in odds]
    tau = fit.sample(KEY, 8000)["tau"]
    best = moments(odds[np.argmax(elbos)])
    np.testing.assert_allclose([tau.mean(), tau.std()], best, 0.05)
    assert fit.elbo == pytest.approx(max(elbos), abs=0.03)


@pytest.mark.slow
def test_stock_svi_takes_the_same_steps():
    guide = cvi.AutoCVI(multilevel, families=GAMMA)
    svi = SVI(multilevel, guide, cvi.NaturalGradient(), Trace_ELBO())
    result, logs = svi.run(KEY, 200, Y, progress_bar=False), log_joint()
    tau = guide.sample_posterior(KEY, result.params, sample_shape=(4000,))["tau"]
    truth = moments(special.softmax(logs))
    np.testing.assert_allclose([tau.mean(), tau.std()], truth, 0.08)
    assert -result.losses[50:].mean() == pytest.approx(special.logsumexp(logs), abs=0.1)


@pytest.mark.slow
def test_a_few_discrete_latents_leave_the_rest_their_field():
    fit = run(multilevel, Y, X)
    assert [blocks(fit)[site] for site in ("z", "b", "u")] == ["q(z)", "field", "field"]
    states = np.array(list(itertools.product([0, 1], repeat=3)))
    logs = [log_joint(X * z) + stats.bernoulli.logpmf(z, 0.3).sum() for z in states]
    weights, draws = special.softmax(logs), fit.sample(KEY, 8000)
    assert fit.diagnostics.verdict == "good"
    for found in draws["z"].mean(axis=0), fit.marginal("z").probs:
        np.testing.assert_allclose(found, weights.sum(axis=1) @ states, atol=0.03)
    assert draws["tau"].mean() == pytest.approx(moments(weights.sum(0))[0], rel=0.04)
    assert fit.log_evidence == pytest.approx(special.logsumexp(logs), abs=0.1)


@pytest.mark.slow
def test_a_change_point_is_fitted_beside_a_poisson_field():
    time, rates = np.arange(30), np.linspace(-4, 4, 2001)
    counts = np.random.default_rng(1).poisson(np.where(time < 12, 4.0, 1.5))

    def model(counts):
        z = sample("z", dist.DiscreteUniform(3, 27))
        b = sample("b", dist.Normal(0, 2).expand([2]))
        sample("y", dist.Poisson(jnp.exp(jnp.where(time < z, b[0], b[1]))), obs=counts)

    def evidence(y):
        logs = stats.poisson.logpmf(y[:, None], np.exp(rates)).sum(axis=0)
        return special.logsumexp(logs + stats.norm.logpdf(rates, 0, 2))

    logs = [evidence(counts[:z]) + evidence(counts[z:]) for z in range(3, 28)]
    truth = np.pad(special.softmax(logs), (3, 0))
    fit = run(model, counts)
    assert blocks(fit)["b"] == "field" and fit.diagnostics.verdict == "good"
    np.testing.assert_allclose(fit.marginal("z").probs, truth, atol=0.02)


def test_labels_that_are_many_or_pick_among_the_field_get_mean_field():
    def picking(y):
        means = sample("means", dist.Normal(0, 5).expand([2]))
        with plate("row", len(y)):
            sample("y", dist.Normal(means[sample("z", dist.Bernoulli(0.5))]), obs=y)

    for model, *args in (picking, Y[:3]), (multilevel, Y, np.ones((40, 200))):
        assert "field" not in {row.block for row in cvi.explain(model, *args).latents}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_coupled_labels_keep_a_mode_several_changes_away(seed):
    y, stay = np.array([0, 0, 3.2, 3.2, 3.2, 0, 0, 0]), jnp.array([0.001, 0.999])

    def chain(y):
        a = sample("a", dist.Normal(0, 0.1))

        def step(z, y):
            z = sample("z", dist.Bernoulli(stay[z]))
            sample("y", dist.Normal(a + 3 * z), obs=y)
            return z, None

        scan(step, jnp.array(0), y)

    states = np.array(list(itertools.product([0, 1], repeat=8)))
    logs = stats.multivariate_normal.logpdf(y - 3 * states, cov=0.01 + np.eye(8))
    before = np.pad(states[:, :-1], [(0, 0), (1, 0)])
    logs += stats.bernoulli.logpmf(states, np.array(stay)[before]).sum(axis=1)
    truth = special.softmax(logs) @ states[:, 3]
    fit = cvi.CVI(chain, progress_bar=False).run(jax.random.key(seed), y)
    assert blocks(fit)["z"] == "labels" and fit.diagnostics.verdict == "good"
    assert 0.3 < truth < 0.9
    assert fit.sample(KEY, 4000)["z"][:, 3].mean() == pytest.approx(truth, abs=0.03)


@pytest.mark.slow
def test_a_state_that_the_data_rule_out_has_no_share_in_the_sum():
    def inflated(y):
        b = sample("b", dist.Normal(0, 1.5))
        with plate("site", len(y)):
            z = sample("z", dist.Bernoulli(0.7))
            sample("y", dist.Poisson(z * jnp.exp(b)), obs=y)

    y, b = np.array([5, 3, 3, 0, 4, 3, 2, 0]), np.linspace(-1, 3, 401)
    rows = 0.7 * stats.poisson.pmf(y[:, None], np.exp(b)) + 0.3 * (y == 0)[:, None]
    truth = special.softmax(np.log(rows).sum(0) + stats.norm.logpdf(b, 0, 1.5)) @ b
    fit = run(inflated, y)
    assert blocks(fit)["z"] == "labels" and fit.diagnostics.verdict == "good"
    assert fit.marginal("b").mean == pytest.approx(truth, abs=0.04)

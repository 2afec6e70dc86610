"""Fields whose terms have several predictors, or whose latents are constrained."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import cvi
from cvi.blocks.gaussian import Gaussian
from cvi.correct.joint.view import View
from cvi.devices.scope import working
from cvi.graph.read.reader import read
from cvi.infer.program import prepare
from cvi.plan.choose import Choices

GROUPS = 64
RNG = np.random.default_rng(0)
GROUP = np.repeat(np.arange(GROUPS), 6)
COUNTS = RNG.poisson(RNG.gamma(3, 1 / 3, GROUPS)[GROUP])
X = RNG.normal(size=(len(GROUP), 3))


def fitted(model, *arguments):
    return cvi.CVI(model, progress_bar=False).run(jax.random.key(0), *arguments)


def normal(name, *shape, scale=1.0):
    return numpyro.sample(
        name, dist.Normal(0, scale).expand(shape).to_event(len(shape))
    )


def in_field(plan):
    return {row.latent for row in plan.latents if row.block == "field"}


def assert_matches(draws, mean, sd):
    """Within five Monte Carlo errors of 1,000 effective draws, allowing for skew."""
    assert np.abs((draws.mean(0) - mean) / sd).max() < 5 / np.sqrt(1000)
    assert np.abs(draws.std(0) / sd - 1).max() < 5 / np.sqrt(1000)


def softmax(y):
    logits = X @ normal("w", 3, 4) + normal("u", GROUPS, 4, scale=scale())[GROUP]
    numpyro.sample("y", dist.Categorical(logits=logits), obs=y % 4)


def dispersion(y):
    mean, size = (normal(name, GROUPS, scale=scale(name)) for name in "uv")
    fn = dist.NegativeBinomial2(jnp.exp(mean)[GROUP], jnp.exp(size)[GROUP])
    numpyro.sample("y", fn, obs=y)


def graded(y):
    base = dist.Normal().expand([GROUPS // 2, 2]).to_event(1)
    ordered = dist.TransformedDistribution(base, dist.transforms.OrderedTransform())
    cuts, ability = numpyro.sample("cuts", ordered), normal("u", 96, scale=scale())
    person = np.arange(len(y)) % 96
    fn = dist.OrderedLogistic(ability[person], cuts[GROUP // 2])
    numpyro.sample("y", fn, obs=y % 3)


def curves(y):
    top, rate = jnp.exp(normal("u", 2, GROUPS, scale=scale()))[..., None]
    mean = top * -jnp.expm1(-rate * np.arange(1, 7))
    numpyro.sample("y", dist.Normal(mean, scale("noise")), obs=y.reshape(GROUPS, 6))


def local_scales(y):
    spread = numpyro.sample("spread", dist.HalfCauchy().expand([GROUPS]))
    u = numpyro.sample("u", dist.Normal(0, scale() * spread))
    numpyro.sample("y", dist.Normal(u[GROUP]), obs=y)


def local_multiples(y):
    spread = numpyro.sample("spread", dist.HalfCauchy().expand([GROUPS]))
    u = scale() * spread * normal("u", GROUPS)
    numpyro.sample("y", dist.Normal(u[GROUP]), obs=y)


def scale(name=""):
    return numpyro.sample(f"scale {name}", dist.HalfNormal())


@pytest.mark.parametrize(
    "model, field, why",
    [
        (softmax, {"w", "u"}, "4 linear predictors"),
        (dispersion, {"u", "v"}, "2 linear predictors"),
        (graded, {"cuts", "u"}, "3 linear predictors"),
        (curves, {"u"}, "2 linear predictors"),
        (local_scales, {"u"}, "Gaussian in u"),
        (local_multiples, {"u"}, "Gaussian in u"),
    ],
)
def test_groups_join_the_field_and_their_scales_stay_outside(model, field, why):
    plan = cvi.explain(model, COUNTS)
    assert in_field(plan) == field
    assert plan.factors[-1].why.startswith(why)


def rates_by_group(spelling):
    def model(y):
        numpyro.sample("y", dist.Poisson(spelling(scale())), obs=y)

    return model


RATES = [
    lambda s: jnp.exp(normal("u", GROUPS, scale=s)[GROUP]),
    lambda s: jnp.exp(normal("u", GROUPS, scale=s))[GROUP],
    lambda s: jnp.exp(s * normal("u", GROUPS))[GROUP],
    lambda s: numpyro.sample("u", dist.LogNormal(0, s).expand([GROUPS]))[GROUP],
]


def test_indexing_and_links_may_come_in_either_order():
    first, second = (cvi.explain(rates_by_group(x), COUNTS) for x in RATES[:2])
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("spelling", RATES[1:], ids=["indexed", "scaled", "log-normal"])
def test_spellings_of_a_rate_have_the_posterior_of_a_grid(spelling):
    s, z = np.linspace(0.05, 1.5, 200)[:, None, None], np.linspace(-7, 7, 281)
    totals = np.bincount(GROUP, COUNTS)[:, None]
    logs = totals * s * z - 6 * np.exp(s * z) + stats.norm.logpdf(z)
    logs = special.logsumexp(logs + np.log(z[1] - z[0]), axis=2).sum(axis=1)
    s = s.ravel()
    logs += stats.halfnorm.logpdf(s) - special.gammaln(COUNTS + 1).sum()
    weights, fit = special.softmax(logs), fitted(rates_by_group(spelling), COUNTS)
    assert fit.diagnostics.verdict == "good" and in_field(fit.plan) == {"u"}
    draws = fit.sample(jax.random.key(1), 4000)["scale "]
    assert_matches(draws, weights @ s, np.sqrt(weights @ (s - weights @ s) ** 2))
    evidence = special.logsumexp(logs) + np.log(s[1] - s[0])
    assert abs(fit.log_evidence - evidence) < 4 * fit.log_evidence_error + 0.01


@pytest.mark.slow
def test_gamma_effects_have_the_posterior_of_their_closed_form():
    def model(y):
        shape = numpyro.sample("shape", dist.Gamma(2, 0.5))
        u = numpyro.sample("u", dist.Gamma(shape, shape).expand([GROUPS]))
        numpyro.sample("y", dist.Poisson(u[GROUP]), obs=y)

    a, totals = np.linspace(0.1, 40, 2000)[:, None], np.bincount(GROUP, COUNTS)
    logs = stats.nbinom.logpmf(totals, a, a / (a + 6)).sum(axis=1)
    weights = special.softmax(logs + stats.gamma.logpdf(a[:, 0], 2, scale=2))
    mean = weights @ ((a + totals) / (a + 6))
    square = weights @ ((a + totals) * (a + totals + 1) / (a + 6) ** 2)
    fit = fitted(model, COUNTS)
    assert fit.diagnostics.verdict == "good" and in_field(fit.plan) == {"u"}
    assert_matches(
        fit.sample(jax.random.key(1), 4000)["u"], mean, np.sqrt(square - mean**2)
    )


@pytest.mark.slow
def test_a_mean_and_an_sd_for_each_group_have_the_posterior_of_a_grid():
    def model(y):
        mean, log_sd = (
            normal("mean", GROUPS, scale=scale()),
            normal("log_sd", GROUPS, scale=0.5),
        )
        numpyro.sample("y", dist.Normal(mean[GROUP], jnp.exp(log_sd)[GROUP]), obs=y)

    rng = np.random.default_rng(1)
    y = rng.normal(
        rng.normal(size=(GROUPS, 1)), rng.lognormal(0, 0.5, (GROUPS, 1)), (GROUPS, 6)
    )
    s, v = np.linspace(0.3, 2, 120)[:, None, None], np.linspace(-2.5, 2.5, 200)
    average, spread = y.mean(axis=1)[:, None], 6 * y.var(axis=1)[:, None]
    logs = stats.norm.logpdf(average, 0, np.sqrt(s**2 + np.exp(2 * v) / 6))
    logs += stats.norm.logpdf(v, 0, 0.5) - 5 * v - spread * np.exp(-2 * v) / 2
    of_scale = special.logsumexp(logs, axis=2).sum(axis=1) - s.ravel() ** 2 / 2
    weights = np.tensordot(special.softmax(of_scale), special.softmax(logs, axis=2), 1)
    fit = fitted(model, y.ravel())
    assert fit.diagnostics.verdict == "good" and in_field(fit.plan) == {
        "mean",
        "log_sd",
    }
    draws = fit.sample(jax.random.key(1), 4000)["log_sd"]
    assert_matches(draws, weights @ v, np.sqrt(weights @ v**2 - (weights @ v) ** 2))


@pytest.mark.slow
def test_loadings_and_scores_that_can_both_change_sign_keep_both():
    def model(y):
        mean = normal("loading", 20) * normal("score", 30)[:, None]
        numpyro.sample("y", dist.Normal(mean, scale()), obs=y)

    rng = np.random.default_rng(2)
    y = rng.normal(np.outer(rng.normal(size=30), rng.normal(size=20)), 0.5)
    fit = fitted(model, y)
    assert in_field(fit.plan) == {"loading", "score"}
    assert fit.diagnostics.verdict == "good"
    assert "signs of 'loading', 'score'" in fit.diagnostics.reason
    draws = fit.sample(jax.random.key(1), 4000)
    signs = np.sign(draws["loading"][:, 2]), np.sign(draws["score"][:, 3])
    assert abs(signs[0].mean()) < 0.1 and abs(np.mean(signs[0] * signs[1])) == 1


def scaled_design(y):
    u = scale("u") * normal("u", GROUPS)[GROUP] / scale("v")
    w = X @ (jnp.exp(scale("w") * np.arange(3)) * normal("w", 3))
    numpyro.sample("y", dist.Normal(1 + u + w, scale("noise")), obs=y)


def test_columns_that_are_only_rescaled_give_the_same_precision():
    with working():
        reading = read(scaled_design, (COUNTS,), {})
        program, inputs = prepare(reading, Choices())
        joint, x = program.plan.joint, np.random.default_rng(3).normal(size=GROUPS + 3)
        values = dict(zip(joint.outer.names, [0.7, 1.3, 0.4, 2.0], strict=True))

        def both(inputs):
            maps = joint.field.affine_maps(inputs.data, values)
            assert maps[-1].base is not None
            weights = [
                joint.field.precision_of(f, inputs.data, values)
                for f in joint.field.gaussian
            ]
            direct = inputs.layout["field"].factor(
                [(a.rows, w) for a, w in zip(maps, weights, strict=True)]
            )
            found = joint.field.condition(inputs, values, []).precision
            return (found.solve(x), maps[-1](x)), (
                direct.solve(x),
                maps[-1].offset + maps[-1].rows.matvec(x),
            )

        for ours, direct in zip(*jax.jit(both)(inputs), strict=True):
            np.testing.assert_allclose(ours, direct, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("sd, close", [(0.02, True), (1.0, False)])
def test_a_frozen_map_knows_how_near_it_is_to_that_of_q(sd, close):
    with working():
        program, inputs = prepare(read(scaled_design, (COUNTS,), {}), Choices())
        view = View(
            program.maps,
            inputs,
            {"field": [], "outer": Gaussian.around(np.zeros(4), sd)},
        )
        frozen, misfit = view.freezing
        noise = np.random.default_rng(4).normal(size=(50, view.whole().size))
        own, other = (x.whole().evaluate(noise).log_density for x in (view, frozen))
    assert (misfit < 1) == close == (np.abs(own - other).max() < 1)


def fenced_walk(y):
    step = scale()
    x = numpyro.sample("x", dist.Uniform(-1.6, 2).expand([len(y)]))
    numpyro.factor("walk", dist.Normal(0, step).log_prob(jnp.diff(x)).sum())
    numpyro.sample("y", dist.Normal(x, 0.5), obs=y)


@pytest.mark.slow
def test_a_walk_between_bounds_has_the_posterior_of_rejection_sampling():
    rng, n = np.random.default_rng(5), 80
    y = 1.4 * np.sin(np.arange(n) / 9) + 0.5 * rng.normal(size=n)
    steps, scales = np.diff(np.eye(n), axis=0), np.linspace(0.05, 0.8, 100)
    logs, draws = [], []
    for s in scales:
        lower = np.linalg.cholesky(steps.T @ steps / s**2 + 4 * np.eye(n))
        white = np.linalg.solve(lower, 4 * y)
        logs += [white @ white / 2 - np.log(np.diag(lower)).sum() - (n - 1) * np.log(s)]
        draws += [np.linalg.solve(lower.T, (white + rng.normal(size=(2000, n))).T).T]
    inside = np.all((np.array(draws) > -1.6) & (np.array(draws) < 2), axis=2)
    weights = special.softmax(logs - scales**2 / 2)[:, None] * inside / 2000
    assert 0.05 < weights.sum() < 0.7
    weights, draws = weights.ravel() / weights.sum(), np.concatenate(draws)
    fit, mean = fitted(fenced_walk, y), weights @ draws
    assert fit.diagnostics.verdict == "good" and in_field(fit.plan) == {"x"}
    found = fit.sample(jax.random.key(1), 4000)["x"]
    assert_matches(found, mean, np.sqrt(weights @ (draws - mean) ** 2))
    assert found.min() > -1.6


@pytest.mark.slow
def test_masked_squares_around_a_curve_keep_their_field():
    seen = np.arange(len(GROUP)) % 5 > 0

    def model(y):
        sd = numpyro.sample("sd", dist.HalfNormal())
        squares = seen * (y - jnp.exp(normal("u", GROUPS))[GROUP]) ** 2
        numpyro.factor("y", -squares.sum() / sd**2 / 2 - seen.sum() * jnp.log(sd))

    fit = fitted(model, 2 + X[:, 0] / 5)
    assert in_field(fit.plan) == {"u"} and fit.diagnostics.verdict == "good"

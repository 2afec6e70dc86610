"""Bad input gets an error or a warning that names its site and its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample
from numpyro.distributions import constraints
from scipy import special, stats

import cvi
from tests.tiers import slow

KEY = jax.random.key(0)
X = np.array([-1.5, -0.5, 0.5, 2.0])
Y = np.array([0.0, 0, 1, 1])


def run(model, *args):
    return cvi.CVI(model, progress_bar=False).run(KEY, *args)


def refuses(message, model, *args):
    """The checks come before any fitting, so planning alone sets them off."""
    with pytest.raises(ValueError, match=message):
        cvi.explain(model, *args)


def regression(x, y):
    sample("y", dist.Normal(sample("b", dist.Normal()) * x), obs=y)


def grouped(lookup, g, mask=True):
    a = sample("a", dist.Normal().expand([3]))
    sample("y", dist.Normal(lookup(a, g)).mask(mask), obs=np.zeros(3))


def item(a, g):
    return a[g]


def recurrence(lookup):
    def scan(a, g):
        return jax.lax.scan(lambda c, i: (jnp.tanh(c + lookup(a, i)),) * 2, 0.0, g)[1]

    return scan


LOOKUPS = {
    "item": item,
    "take": jnp.take,
    "scalar": lambda a, g: a[g[2]],
    "second axis": lambda a, g: jnp.outer(jnp.ones(9), a)[g + 2, g],
    "computed": lambda a, g: a[jnp.sort(g)],
    "data alone": lambda a, g: a * jnp.arange(3.0)[g],
    "scatter": lambda a, g: jnp.zeros(3).at[g].add(a),
    "vmap": lambda a, g: jax.vmap(lambda i: a[i])(g),
    "scan": recurrence(item),
    "cond": lambda a, g: jax.lax.cond(a[0] > 0, lambda: a[g], lambda: -a[g]),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_labels_counted_from_one(name):
    refuses(r"'y'.*index 3.*size 3", grouped, LOOKUPS[name], np.array([1, 2, 3]))


def test_negative_indices_wrap_once():
    cvi.explain(grouped, item, np.array([0, -1, -3]))
    refuses(r"'y'.*index -4.*size 3", grouped, item, np.array([0, -1, -4]))


@pytest.mark.parametrize(
    ("lookup", "mask"),
    [
        (item, np.array([True, True, False])),
        (lambda a, g: a[g] * (g < 3), True),
        (lambda a, g: jnp.where(g < 3, a[g], 0), True),
        (lambda a, g: jnp.take(a, g, mode="clip"), True),
        (lambda a, g: a.at[g].get(mode="clip"), True),
        (lambda a, g: jnp.take_along_axis(a, g, 0, mode="clip"), True),
        (lambda a, g: a[g[2]], False),
        (lambda a, g: jax.lax.cond(g[2] < 3, lambda: a[g], lambda: a), True),
        (recurrence(lambda a, i: jnp.where(i < 3, a[i], 0)), True),
        (lambda a, g: a.at[g].get(mode="fill", fill_value=0), True),
        (lambda a, g: jnp.repeat(a, 3 - g, total_repeat_length=3), True),
    ],
)
def test_indices_out_of_range_on_purpose(lookup, mask):
    cvi.explain(grouped, lookup, np.array([1, 2, 3]), mask)


def test_more_states_than_entries():
    def model():
        z = sample("z", dist.Categorical(np.ones(4) / 4).expand([3]))
        grouped(item, z)

    refuses(r"'y'.*index 3.*size 3.*state of 'z'", model)


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (lambda b: dist.Normal(b), [0, np.nan], r"NaN.*nan at position \[1\]"),
        (lambda b: dist.Normal(b), [np.inf, 0], r"infinity.*inf at position \[0\]"),
        (lambda b: dist.Normal(b), np.ma.masked_equal([0, 1], 1), "NaN"),
        (lambda b: dist.Poisson(jnp.exp(b)), [1, -2], r"support of Poisson \(-2 at"),
        (lambda b: dist.Poisson(jnp.exp(b)), [1, 0.5], r"support of Poisson \(0.5 at"),
        (lambda b: dist.Bernoulli(logits=b), [1, 2], "support of Bernoulli"),
        (lambda b: dist.Binomial(3, logits=b), [1, 4], "support of Binomial"),
        (lambda b: dist.Categorical(logits=b * X), [1, 4], "support of Categorical"),
        (lambda b: dist.LogNormal(b), [1.0, 0.0], "support of LogNormal"),
        (lambda b: dist.Dirichlet(jnp.exp(b * X)), [Y + 1], "support of Dirichlet"),
        (lambda b: dist.MultivariateNormal(b * X, np.eye(4)), [X * np.nan], "NaN"),
        (lambda b: dist.Normal(b, -1.0), Y, r"scale of its Normal.*-1"),
        (lambda b: dist.Normal(b, X), Y, r"scale of its Normal.*-1.5 at position"),
        (lambda b: dist.Bernoulli(jnp.cosh(X)), Y, "probs of its Bernoulli"),
        (lambda b: dist.Categorical(Y), [2, 3], "probs of its Categorical"),
        (lambda b: dist.Normal(b * np.array([1, np.nan])), [0, 0], r"row \[1\].*NaN"),
    ],
)
def test_invalid_values(likelihood, y, message):
    def model(y):
        sample("y", likelihood(sample("b", dist.Normal())), obs=y)

    refuses(f"'y'.*{message}", model, np.asanyarray(y))


def test_an_invalid_prior():
    refuses(r"'b'.*rate of its Gamma", lambda r: sample("b", dist.Gamma(1, r)), -1.0)


def test_invalid_parameters_under_a_mask():
    def model(scale, y):
        b = sample("b", dist.Normal())
        sample("y", dist.Normal(b, scale).mask(scale > 0), obs=y)

    truth = stats.multivariate_normal(cov=1 + np.diag(X[2:] ** 2)).logpdf(Y[2:])
    assert run(model, X, Y).elbo == pytest.approx(truth)
    assert run(model, np.maximum(X, 0), Y).elbo == pytest.approx(truth)


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        ([[1.0], [2.0, 3.0]], "ragged"),
        (["a", "b", "c", "d"], "str"),
        (np.array(["1", "0", "1", "1"]), "str"),
        ([1.0, None, 2.0, 3.0], "NoneType"),
        (pd.Series([1, "?", 2, 3]), "str"),
        (pd.Series(list("abab"), dtype="category"), "str"),
    ],
)
def test_arguments_that_are_not_numbers(y, cause):
    refuses(f"`y`.*{cause}", regression, X, y)
    refuses(f"`x`.*{cause}", regression, y, Y)


def test_a_column_of_labels():
    frame = pd.DataFrame({"x": list("abab"), "y": Y})
    refuses(r"`d\['x'\]` holds str", lambda d: regression(d.x, d.y), frame)


@pytest.mark.parametrize("plate", [False, True])
@pytest.mark.parametrize(("x", "y"), [(X, Y[:, None]), (X[:, None], Y)])
def test_a_column_against_a_row(x, y, plate):
    def plated(x, y):
        b = sample("b", dist.Normal())
        with numpyro.plate("rows", 4):
            sample("y", dist.Normal(b * x), obs=y)

    refuses(r"'y'.*shape", plated if plate else regression, x, y)


@pytest.mark.parametrize("x", [1.0, X[:, None]])
def test_a_column_in_a_plate_of_rows(x):
    def model(y):
        b = sample("b", dist.Normal())
        with numpyro.plate("rows", 4):
            sample("y", dist.Normal(b * x), obs=y)

    refuses(r"'y'.*shape", model, Y[:, None])


def test_no_latents():
    refuses("no latent", lambda y: sample("y", dist.Normal(), obs=y), Y)


def test_python_control_flow():
    def model(y):
        sample("a", dist.Normal())
        b = sample("b", dist.Normal())
        sample("y", dist.Normal(1.0 if b > 0 else 0.0), obs=y)

    refuses(r"'b'.*control flow", model, Y)


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        (lambda b: dist.Normal(0, -jnp.exp(b)), "scale of its Normal"),
        slow(lambda b: dist.Normal(jnp.log(-1 - b**2)), "loc of its Normal"),
        (lambda b: dist.Normal(b * np.array([1, 1, np.inf, 1])), "data.*infinity"),
        slow(lambda b: dist.Uniform(-1, -jnp.tanh(b**2)), "support"),
        slow(lambda b: dist.Normal(jnp.sqrt(b - b)), "gradient"),
    ],
)
def test_no_finite_start(likelihood, message):
    def model(y):
        b = sample("b", dist.Normal())
        sample("before", dist.Normal(b), obs=y)
        sample("y", likelihood(b), obs=y)
        sample("after", dist.Normal(b), obs=y)

    with pytest.raises(ValueError, match=f"'y'.*{message}"):
        run(model, Y)


@pytest.mark.parametrize("centre", [-4.0, 0.0, 1.0, 6.0])
def test_sqrt_in_an_unused_branch(centre):
    def model(centre):
        x = sample("x", dist.Normal(centre))
        sample("y", dist.Normal(jnp.where(x > 0, jnp.sqrt(x), 0.0)), obs=0.5)

    try:
        draws = run(model, centre).sample(KEY, 4000)["x"]
    except ValueError as error:
        assert "'y'" in str(error) and "jnp.where" in str(error)
        return
    x = np.linspace(-12, 12, 4001)
    weights = stats.norm.pdf(x, centre) * stats.norm.pdf(0.5, np.sqrt(x.clip(0)))
    mean = np.average(x, weights=weights)
    sd = np.sqrt(np.average((x - mean) ** 2, weights=weights))
    assert (draws.mean(), draws.std()) == pytest.approx((mean, sd), abs=0.08)


@pytest.mark.slow
def test_probs_written_by_hand():
    def model(likelihood, x, y):
        eta = x @ sample("b", dist.Normal(0, 10).expand([3]))
        sample("y", likelihood(eta), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 3)) * [1, 3, 10]
    y = rng.random(len(x)) < special.expit(x @ [1, -0.5, 1])
    logits = run(model, lambda eta: dist.Bernoulli(logits=eta), x, y)
    probs = run(model, lambda eta: dist.Bernoulli(1 / (1 + jnp.exp(-eta))), x, y)
    a, b = (fit.sample(KEY, 4000)["b"] for fit in (logits, probs))
    np.testing.assert_allclose((b.mean(0) - a.mean(0)) / a.std(0), 0, atol=0.1)
    np.testing.assert_allclose(b.std(0), a.std(0), rtol=0.07)


def test_a_smooth_kernel_with_little_jitter():
    def model(x, y):
        kernel = jnp.exp(-((x[:, None] - x) ** 2) / 2) + 1e-10 * jnp.eye(len(x))
        f = sample("f", dist.MultivariateNormal(jnp.zeros(len(x)), kernel))
        sample("y", dist.Normal(f, 0.1), obs=y)

    x = np.linspace(0, 1, 40)
    kernel = np.exp(-((x[:, None] - x) ** 2) / 2)
    mean = kernel @ np.linalg.solve(kernel + 0.01 * np.eye(40), np.sin(3 * x))
    draws = run(model, x, np.sin(3 * x)).sample(KEY, 4000)["f"]
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.003)
    assert jnp.zeros(1).dtype == np.float32


@pytest.mark.slow
@pytest.mark.parametrize(
    "below",
    [
        lambda h: dist.Uniform(0, h),
        lambda h: dist.ImproperUniform(constraints.interval(0, h), (), ()),
    ],
)
def test_a_bound_set_by_a_latent(below):
    def model():
        d = sample("d", below(sample("h", dist.Gamma(3, 2))))
        sample("y", dist.Normal(d), obs=1.5)

    draws = run(model).sample(KEY, 4000)
    assert np.all((draws["d"] > 0) & (draws["d"] < draws["h"]))


def flat(name, shape=(), support=constraints.real):
    return sample(name, dist.ImproperUniform(support, (), shape))


IMPROPER = {
    "no data": lambda: flat("b"),
    "unused": lambda: (flat("c"), regression(X, Y)),
    "collinear": lambda: sample(
        "y", dist.Normal(np.outer(X, [1, 0.3]) @ flat("b", (2,))), obs=Y
    ),
    "separable": lambda: sample("y", dist.Bernoulli(logits=flat("b") * X), obs=Y),
    "scale": lambda: sample(
        "y", dist.Normal(0, flat("b", (), constraints.positive)), obs=1.0
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IMPROPER)
def test_improper_posteriors(name):
    with pytest.warns(UserWarning, match="Verdict"):
        fit = run(IMPROPER[name])
    assert fit.diagnostics.verdict in ("doubtful", "bad")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_a_plateau_of_a_scale_that_ends_in_overflow_is_improper(seed):
    with pytest.warns(UserWarning, match="'b' is without bound"):
        cvi.CVI(IMPROPER["scale"], progress_bar=False).run(jax.random.key(seed))

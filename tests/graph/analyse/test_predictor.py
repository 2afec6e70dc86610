import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.nn import sigmoid, softplus
from jax.scipy import special

from cvi.graph.analyse.affine import is_affine
from cvi.graph.analyse.predictor import find_predictor
from cvi.graph.read.reader import read
from tests.tiers import tiered

pytestmark = pytest.mark.usefixtures("x64")

X = np.random.default_rng(0).normal(size=(4, 2))
BITS, COUNTS = np.array([0, 1, 1, 0]), np.array([0, 3, 1, 2])
REALS = np.array([0.2, 0.9, 0.5, 0.4])
GRID = np.arange(12).reshape(3, 4) % 3
NAMES = frozenset(["beta"])


def regression(likelihood, y):
    def model(x, y):
        beta = numpyro.sample("beta", dist.Normal().expand([2]).to_event())
        s = numpyro.sample("s", dist.HalfNormal())
        fn = likelihood(x @ beta, s)
        if isinstance(fn, dist.Distribution):
            numpyro.sample("y", fn, obs=y)
        else:
            numpyro.factor("y", fn)

    return read(model, (X, y), {})


def check(reading, site="y", names=NAMES):
    """Check a predictor's promises by autodiff, and return it."""
    model, rng = reading.build(), np.random.default_rng(1)
    factor = model.factors[site]
    predictor = find_predictor(factor, names)
    values = {n: rng.uniform(0.2, 0.9, x.shape) for n, x in model.latents.items()}
    others = {name: value for name, value in values.items() if name not in names}

    @jax.jit
    def measure(data, values, others):
        def rows(f):
            replace = {predictor.node: f.reshape(predictor.node.shape)}
            log_prob = model.evaluate(predictor.rows, data, others, replace)
            return predictor.collect(log_prob)

        f, log_prob = model.evaluate((predictor.node, factor.log_prob), data, values)
        return rows(f), jax.jacfwd(rows)(f.ravel()), log_prob.sum()

    rows, jacobian, total = map(np.asarray, measure(reading.data, values, others))
    jacobian = np.abs(jacobian).reshape(rows.size, rows.size, -1).sum(axis=2)
    assert rows.shape == predictor.shape[:1] and is_affine(predictor.node, names)
    assert np.isfinite(total)
    np.testing.assert_allclose(rows.sum(), total, rtol=1e-12)
    np.testing.assert_array_equal(jacobian, np.diag(np.diag(jacobian)))
    return predictor


def cutpoints(s):
    return s * np.array([-1.0, 0.5, 2.0])


def beta(f, s):
    return dist.Beta(sigmoid(f) * s, sigmoid(-f) * s)


def log_roots(x):
    return jnp.log(jnp.linalg.cholesky(x + np.eye(2)[None])[:, 1, 1])


CONCAVE = {
    "logits": (lambda f, s: dist.Bernoulli(logits=f), BITS),
    "binomial": (lambda f, s: dist.Binomial(5, logits=s * f), COUNTS),
    "poisson": (lambda f, s: dist.Poisson(jnp.exp(f)), COUNTS),
    "exposure": (lambda f, s: dist.Poisson(REALS * jnp.exp(f)), COUNTS),
    "gamma": (lambda f, s: dist.Gamma(s, s / jnp.exp(f)), REALS),
    "volatility": (lambda f, s: dist.Normal(0, jnp.exp(f / 2)), REALS),
    "masked": (lambda f, s: dist.Poisson(jnp.exp(f)).mask(BITS > 0), COUNTS),
    "event": (lambda f, s: dist.Bernoulli(logits=f).to_event(), BITS),
    "shared by rows": (lambda f, s: dist.Poisson(jnp.exp(f)), GRID),
    "shared by columns": (lambda f, s: dist.Poisson(jnp.exp(f)[:, None]), GRID.T),
    "one score": (
        lambda f, s: dist.Categorical(logits=f[:, None] * cutpoints(s)),
        BITS,
    ),
    "one for all": (lambda f, s: dist.Poisson(jnp.exp(f.sum())), COUNTS),
}
OTHERS = {
    "sigmoid": (lambda f, s: dist.Bernoulli(sigmoid(f)), BITS),
    "sigmoid by hand": (lambda f, s: dist.Bernoulli(1 / (1 + jnp.exp(-f))), BITS),
    "probit": (lambda f, s: dist.Bernoulli(special.ndtr(f)), BITS),
    "binomial probs": (lambda f, s: dist.Binomial(5, sigmoid(f)), COUNTS),
    "softplus": (lambda f, s: dist.Poisson(softplus(f)), COUNTS),
    "background": (lambda f, s: dist.Poisson(s + jnp.exp(f)), COUNTS),
    "exp of a square": (lambda f, s: dist.Poisson(jnp.exp(f**2)), COUNTS),
    "negative binomial": (lambda f, s: dist.NegativeBinomial2(jnp.exp(f), s), COUNTS),
    "student": (lambda f, s: dist.StudentT(3 + s, f, s), REALS),
    "gamma shape": (lambda f, s: dist.Gamma(jnp.exp(f), s), REALS),
    "beta": (beta, REALS),
    "beta binomial": (lambda f, s: dist.BetaBinomial(jnp.exp(f), s, 5), COUNTS),
    "ordered": (lambda f, s: dist.OrderedLogistic(f, cutpoints(s)), COUNTS),
    "ordered grid": (lambda f, s: dist.OrderedLogistic(f, cutpoints(s)), GRID),
    "zero-inflated": (lambda f, s: dist.ZeroInflatedPoisson(s, jnp.exp(f)), COUNTS),
    "truncated": (lambda f, s: dist.TruncatedNormal(f, s, low=0.0), REALS),
    "loc and scale": (lambda f, s: dist.Normal(f, jnp.exp(f)), REALS),
    "factor": (lambda f, s: special.log_ndtr(f) - s * f**4, None),
    "table": (lambda f, s: f * jnp.asarray(REALS)[(f > 0).astype(int)], None),
    "matrix for each row": (lambda f, s: log_roots(f[:, None, None] ** 2), None),
    "padded": (lambda f, s: jnp.pad(jnp.sin(f)[:, None], [(0, 0), (1, 0)]), None),
    "transposed": (lambda f, s: jnp.sin(f * GRID).T, None),
}
# With the terms, and the predictors in each.
RESTATED = {
    "indexed link": (
        lambda f, s: dist.Poisson((s * REALS * jnp.exp(f))[GRID]),
        GRID,
        (12,),
    ),
    "indexed rule": (
        lambda f, s: dist.Poisson(softplus(f)[COUNTS[:3]]),
        BITS[:3],
        (3,),
    ),
    "softmax": (
        lambda f, s: dist.Categorical(logits=jnp.stack([f, f[::-1]], 1)),
        BITS,
        (4, 2),
    ),
    "normalised": (lambda f, s: dist.Multinomial(6, logits=f), COUNTS, (1, 5)),
    "mirror": (lambda f, s: dist.Normal(f * f[::-1]), REALS, (4, 2)),
    "differences": (lambda f, s: jnp.diff(sigmoid(jnp.tile(f, 5))) ** 2, None, (19, 2)),
    "crossed": (
        lambda f, s: jnp.sin(jnp.tile(f, 5))[:, None] * jnp.tile(f, 4),
        None,
        (320, 2),
    ),
    "ordered by group": (
        lambda f, s: dist.OrderedLogistic(
            s, jnp.cumsum(jnp.exp(f[:, None] * cutpoints(s)), 1)[BITS]
        ),
        COUNTS,
        (4, 3),
    ),
    "a curve for each column": (
        lambda f, s: jnp.sin(f + 1) * jnp.cos(f[::-1]) * GRID,
        None,
        (4, 2),
    ),
    "outer product": (lambda f, s: jnp.outer(f, jnp.tile(f, 3)), None, (48, 2)),
    "cumsum of rates": (
        lambda f, s: dist.Poisson(jnp.cumsum(jnp.exp(f))),
        COUNTS,
        (1, 4),
    ),
    "shared scale": (lambda f, s: dist.Normal(f, jnp.exp(f[0])), REALS, (4, 2)),
    "correlated": (
        lambda f, s: dist.MultivariateNormal(f, np.eye(4) + 1),
        REALS,
        (1, 4),
    ),
    "table of predictors": (lambda f, s: jnp.sin(f)[(f > 0).astype(int)], None, (1, 4)),
    "filled in": (
        lambda f, s: jnp.take(jnp.exp(f), 2 * COUNTS, fill_value=0.5),
        None,
        (4,),
    ),
    "indexed sign": (lambda f, s: jnp.where((f > 0)[COUNTS], s, REALS), None, (4,)),
    "shifted": (lambda f, s: f * jnp.pad(f, [(1, 0)])[:-1], None, (4, 2)),
}
NONE = {
    "wide softmax": (lambda f, s: special.logsumexp(jnp.tile(f, 4)), None),
    "long cumsum": (lambda f, s: jnp.cumsum(jnp.exp(jnp.tile(f, 4))), None),
    "empty": (
        lambda f, s: jnp.exp(f[:, None] * X[:, :0]).sum(1)[BITS] + jnp.tile(f, 4).max(),
        None,
    ),
    "absent": (lambda f, s: dist.Normal(s), REALS),
}


@pytest.mark.parametrize("case", CONCAVE)
def test_log_concave_likelihoods(case):
    assert check(regression(*CONCAVE[case])).log_concave


@pytest.mark.parametrize(
    "case", tiered(OTHERS, quick=["probit", "student", "ordered", "factor"])
)
def test_other_likelihoods(case):
    assert not check(regression(*OTHERS[case])).log_concave


@pytest.mark.parametrize("case", tiered(RESTATED, quick=[*RESTATED][:8]))
def test_terms_that_must_be_restated(case):
    *likelihood, shape = RESTATED[case]
    assert check(regression(*likelihood)).shape == shape


@pytest.mark.parametrize("case", NONE)
def test_no_predictor(case):
    assert find_predictor(regression(*NONE[case]).build().factors["y"], NAMES) is None


def test_special_functions_keep_rows_apart():
    """JAX writes these in terms of primitives that change from version to version."""
    unary = "digamma entr erf erfc erfinv expit gammaln i0 i0e i1 i1e logit ndtri"
    binary = "betaln gammainc gammaincc rel_entr xlog1py xlogy zeta"
    plain = "arccos arcsinh arctan arctanh cos cosh exp2 expm1 log10 log2 sinc tan tanh"

    def terms(f, s):
        values = [getattr(special, name)(f) for name in unary.split()]
        values += [getattr(special, name)(f, s) for name in binary.split()]
        values += [getattr(jnp, name)(f) for name in plain.split()]
        return sum(values) + special.betainc(s, s, f) + jnp.logaddexp(f, s)

    assert find_predictor(regression(terms, None).build().factors["y"], NAMES).axes == (
        0,
    )


def test_the_latest_affine_node_is_chosen():
    reading = regression(lambda f, s: dist.Poisson(jnp.exp(2 * f + s)), COUNTS)
    model, values = reading.build(), {"beta": np.ones(2), "s": 0.5}
    node = find_predictor(model.factors["y"], NAMES).node
    f = model.evaluate(node, reading.data, values)
    np.testing.assert_allclose(f, 2 * X.sum(1) + 0.5)


def item_response(y):
    with numpyro.plate("items", 3, dim=-2):
        a = numpyro.sample("a", dist.LogNormal())
        b = numpyro.sample("b", dist.StudentT(4.0))
    with numpyro.plate("people", 4, dim=-1):
        theta = numpyro.sample("theta", dist.Laplace())
    with numpyro.handlers.scale(scale=2.5):
        numpyro.sample("y", dist.Bernoulli(logits=a * (theta - b)), obs=y)


def test_crossed_plates():
    reading = read(item_response, (GRID % 2,), {})
    predictor = check(reading, names=frozenset(["theta", "b"]))
    assert predictor.node.shape == (3, 4)
    assert predictor.log_concave
    assert check(reading, names=frozenset(["theta", "a"])).shape == (12, 2)


@pytest.mark.parametrize(("name", "concave"), [("theta", True), ("b", False)])
def test_the_prior_of_a_named_latent(name, concave):
    reading = read(item_response, (GRID % 2,), {})
    assert check(reading, name, frozenset([name])).log_concave == concave

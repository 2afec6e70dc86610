"""Invalid constants and labels are refused before anything is fitted."""

import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import sparse, stats

from cvi.graph.check.screen import screen
from cvi.graph.read.reader import read

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("error")]
UPPER, PAIR = np.array([[1.0, 0.8], [0.0, 0.6]]), np.array([0.3, 0.4])
LABELS, Y = np.arange(8) % 4, np.linspace(-1, 1, 8)


def screened(model, *args):
    return screen(read(model, args, {}))


def two(loc):
    return dist.Normal(loc, jnp.ones(2))


def reflected(scale):
    affine = dist.transforms.AffineTransform(0.0, scale, dist.constraints.positive)
    return dist.TransformedDistribution(dist.Gamma(2.0), affine)


# A distribution of a latent and a constant; that constant; an observation; the fault.
INVALID = [
    (lambda z, c: dist.MultivariateNormal(z, scale_tril=c), UPPER, PAIR, "scale_tril"),
    (lambda z, c: dist.MultivariateNormal(z, c), UPPER, PAIR, "covariance_matrix"),
    (lambda z, c: dist.MultivariateNormal(z, c), 2 - np.eye(2), PAIR, "scale_tril"),
    (lambda z, c: dist.MultivariateNormal(z, None, c), UPPER, PAIR, "precision_matrix"),
    (lambda z, c: dist.MultivariateStudentT(3, z, c), UPPER, PAIR, "scale_tril"),
    (lambda z, c: dist.Wishart(3 + z**2, c), UPPER, np.eye(2), "scale_matrix"),
    (lambda z, c: reflected(c), -PAIR, -PAIR, "scale of its AffineTransform"),
    (lambda z, c: dist.Dirichlet(c), -PAIR, np.full(2, 0.5), "concentration"),
    (lambda z, c: dist.OrderedLogistic(z, c), -PAIR, 1, "cutpoints"),
    (lambda z, c: dist.TruncatedNormal(z, c, low=0), -PAIR, PAIR, "scale"),
    (lambda z, c: dist.Mixture(dist.Categorical(c), two(z)), PAIR, 1.0, "probs"),
    (
        lambda z, c: dist.Mixture(
            dist.Categorical(logits=jnp.zeros(2)),
            [dist.Normal(z), dist.Cauchy(z, c[0])],
        ),
        -PAIR,
        1.0,
        "scale of its Cauchy",
    ),
    (
        lambda z, c: dist.ZeroInflatedDistribution(dist.Poisson(c), gate_logits=z),
        -PAIR,
        0,
        "rate",
    ),
]


@pytest.mark.parametrize("place", ["site", "factor"])
@pytest.mark.parametrize("make, constant, y, fault", INVALID)
def test_an_invalid_constant_is_refused(make, constant, y, fault, place):
    def model(constant):
        fn = make(numpyro.sample("z", dist.Normal()), constant)
        if place == "site":
            numpyro.sample("y", fn, obs=y)
        else:
            numpyro.factor("y", fn.log_prob(jnp.asarray(y)))

    with pytest.raises(ValueError, match=f"Site 'y' cannot be fitted: the {fault}"):
        screened(model, constant)


def test_an_invalid_constant_in_a_scan_is_refused():
    def model(roots):
        def step(before, root):
            fn = dist.MultivariateNormal(before, scale_tril=root)
            return numpyro.sample("x", fn), None

        scan(step, jnp.zeros(2), roots)

    with pytest.raises(ValueError, match=r"'x' .* scale_tril .* position \[1\]"):
        screened(model, np.stack([UPPER.T, UPPER]))


def test_a_masked_row_of_a_mixture_may_hold_an_invalid_constant():
    def model(scale, mask):
        parts = dist.Normal(numpyro.sample("z", dist.Normal()), scale)
        fn = dist.Mixture(dist.Categorical(logits=jnp.zeros(2)), parts)
        numpyro.sample("y", fn.mask(mask), obs=Y[:3])

    scale = np.array([[1.0, 2], [1, 2], [-1, 2]])
    screened(model, scale, np.array([True, True, False]))
    with pytest.raises(ValueError, match="the scale of its Normal"):
        screened(model, scale, np.array([True, False, True]))


def test_rounding_and_guarded_rows_break_no_constraint():
    def model(precision, root, scale):
        z = numpyro.sample("z", dist.MultivariateNormal(0, None, precision))
        numpyro.sample("x", dist.MultivariateNormal(z, scale_tril=root))
        numpyro.factor("y", jnp.where(scale > 0, dist.Normal(0, scale).log_prob(z), 0))

    noise = 1e-6 * np.triu(np.ones((2, 2)), 1)
    screened(model, np.eye(2) + noise, UPPER.T + noise, np.array([1.0, -1.0]))
    with pytest.raises(ValueError, match="precision_matrix"):
        screened(model, 1e-9 * UPPER, UPPER.T, np.ones(2))


def test_a_negative_weight_is_refused():
    def model(weights):
        with numpyro.handlers.scale(scale=weights):
            numpyro.sample("z", dist.Normal().expand([2]))

    screened(model, np.array([1.0, 0.0]))
    with pytest.raises(ValueError, match=r"'z' .* the scale of its handler"):
        screened(model, np.array([1.0, -1.0]))


def test_censored_intervals_count_once_each_and_may_be_open():
    def model(bounds):
        left, right = jnp.isinf(bounds).T
        base = dist.Normal(numpyro.sample("mu", dist.Normal()))
        fn = dist.IntervalCensoredDistribution(base, left, right)
        numpyro.sample("y", fn, obs=bounds)

    bounds = np.array([[0, 1], [-np.inf, 2], [1, np.inf]])
    for rows in (bounds[:2], bounds):
        reading = screened(model, rows)
        graph = reading.build()
        found = graph.evaluate(graph.factors["y"].log_prob, reading.data, {"mu": 0.5})
        np.testing.assert_allclose(
            np.exp(found), np.diff(stats.norm.cdf(rows, 0.5))[:, 0]
        )
    with pytest.raises(ValueError, match=r"'y' .* outside the support"):
        screened(model, np.array([[1.0, 0.0]]))


def effects(label, y, pick=lambda u, label: u[label]):
    u = numpyro.sample("u", dist.Normal().expand([4]))
    numpyro.sample("y", dist.Normal(pick(u, label)), obs=y)


def counted(label, y):
    assert len(np.unique(label))  # So that the labels must be concrete.
    effects(label, y)


def from_frame(frame):
    effects(frame["label"], frame["y"])


MISSING = np.where(LABELS == 2, -1, LABELS)


@pytest.mark.parametrize(
    "model, args, name",
    [
        (effects, (MISSING, Y), "`label`"),
        (effects, (MISSING, Y, jnp.take), "`label`"),
        (effects, (LABELS, Y, lambda u, label: u[label - 1]), "`label`"),
        (counted, (MISSING.astype(np.int8), Y), "`label`"),
        (from_frame, (pd.DataFrame({"label": MISSING, "y": Y}),), "`frame.label`"),
        (lambda: effects(MISSING, Y), (), "an array of labels"),
    ],
)
def test_a_label_of_minus_one_gets_a_warning(model, args, name):
    with pytest.warns(UserWarning, match=f"Site 'y' takes the index -1 from {name}"):
        screened(model, *args)


def test_minus_one_that_is_guarded_or_written_in_the_model_gets_no_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        screened(effects, MISSING, Y, lambda u, i: jnp.where(i >= 0, u[i], 0))
        screened(effects, LABELS, Y, lambda u, i: u[i] - u[-1])
    assert not caught


@pytest.mark.parametrize("shift", [2**32, -(2**32), 2**40])
def test_labels_that_would_wrap_in_32_bits_are_refused(shift):
    with pytest.raises(ValueError, match="Site 'y' uses an index beyond 32 bits"):
        screened(effects, LABELS + shift, Y)


@pytest.mark.parametrize("pick", [lambda u, i: u[i], jnp.take])
@pytest.mark.parametrize("label", [LABELS * 1.0, jnp.array(LABELS * 1.0)])
def test_labels_of_a_floating_type_are_named(label, pick):
    with pytest.raises(ValueError, match="`label` holds whole numbers as floats"):
        screened(effects, label, Y, pick)


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.coo_array])
def test_a_scipy_sparse_matrix_gets_a_way_that_works(form):
    x = form(np.eye(4)[LABELS])
    with pytest.raises(ValueError, match=r"`label` is a scipy\.sparse.*BCOO"):
        screened(effects, x, Y, lambda u, x: jnp.dot(x, u))
    reading = screened(effects, x, Y, lambda u, x: x @ u)
    graph, u = reading.build(), np.arange(4.0)
    found = graph.evaluate(graph.factors["y"].log_prob, reading.data, {"u": u})
    np.testing.assert_allclose(found, stats.norm.logpdf(Y, u[LABELS]))


def test_a_python_loop_of_sites_is_pointed_to_a_plate():
    def model():
        for i in range(40):
            numpyro.sample(f"x{i}", dist.Normal())

    with pytest.warns(UserWarning, match=r"40 Normal sites, from 'x0'.*numpyro\.plate"):
        screened(model)


def test_a_model_that_is_screened_again_compiles_nothing(caplog):
    def model(label, x, y):
        u = numpyro.sample("u", dist.Normal().expand([4]))
        _, level = jax.lax.scan(lambda c, i: (c * u[i], c), 1.0, label)
        fn = dist.Normal(level * x, 2 + jnp.tanh(y)).mask(~jnp.isnan(x))
        numpyro.sample("y", fn, obs=y)

    def compiles(y):
        caplog.clear()
        with jax.log_compiles():
            filled = screen(
                replace(read(model, (LABELS, x, y), {}), build=lambda: graph)
            )
        return filled.build(), any(
            "Compiling" in r.getMessage() for r in caplog.records
        )

    x = np.where(LABELS == 1, np.nan, Y)
    graph = read(model, (LABELS, x, Y), {}).build()
    filled, compiled = compiles(Y)
    assert compiled
    assert filled is not graph
    assert compiles(Y + 1) == (filled, False)

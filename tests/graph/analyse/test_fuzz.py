"""Random programs, on which every claim of the static analyses is checked by numbers.

All arrays are square, so that a confusion of axes cannot hide behind a shape error.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.scipy.linalg import solve_triangular

from cvi.graph.analyse.affine import is_affine
from cvi.graph.analyse.predictor import find_predictor
from cvi.graph.read.reader import read

SHAPE = (3, 3)
INDEX = np.array([2, 0, 0])
MATRIX = np.random.default_rng(0).normal(size=SHAPE) + 3 * np.eye(3)
CUBE = np.random.default_rng(1).normal(size=(3, 3, 3))
COUNTS = np.array([[0, 2, 1], [1, 1, 0], [2, 0, 0]])


def positive(x):
    return 1 + jax.nn.sigmoid(x)


def recurrence(step, x):
    return lax.scan(lambda c, row: (step(c, row), c), x[0], x)[1]


def spread(x):
    return jnp.broadcast_to(x, SHAPE)


# Each takes the latest value and an earlier one.
LINEAR = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: y - x / 2,
    "weigh": lambda x, y: x * MATRIX,
    "where": lambda x, y: jnp.where(MATRIX > 0, x, y),
    "transpose": lambda x, y: x.T,
    "reverse": lambda x, y: x[::-1],
    "gather rows": lambda x, y: x[INDEX],
    "gather columns": lambda x, y: x[:, INDEX],
    "pick": lambda x, y: jnp.take_along_axis(x, COUNTS, 1),
    "scatter": lambda x, y: y.at[INDEX].add(x),
    "row": lambda x, y: spread(x[1]),
    "column": lambda x, y: spread(x[:, :1]),
    "element": lambda x, y: spread(x[0, 1]),
    "sum rows": lambda x, y: spread(x.sum(0)),
    "sum columns": lambda x, y: spread(x.sum(1)),
    "cumsum": lambda x, y: jnp.cumsum(x, 0),
    "shift": lambda x, y: jnp.pad(x, ((1, 0), (0, 0)))[:3],
    "pad": lambda x, y: lax.pad(x, 0.0, ((0, 0, 0), (1, -1, 0))),
    "concatenate": lambda x, y: jnp.concatenate([x[:, 1:], y[:, :1]], 1),
    "stack": lambda x, y: jnp.stack([x, y, x], 1).sum(1),
    "stack across": lambda x, y: jnp.stack([x, y, x], 1).sum(0),
    "unstack": lambda x, y: jnp.unstack(jnp.stack([x, y]))[1],
    "split": lambda x, y: spread(jnp.split(x, 3)[1]),
    "reshape": lambda x, y: x.reshape(3, 1, 3).reshape(SHAPE),
    "scramble": lambda x, y: jnp.stack([x, y]).reshape(3, 2, 3).sum(1),
    "left product": lambda x, y: MATRIX @ x,
    "right product": lambda x, y: x @ MATRIX,
    "batch product": lambda x, y: jnp.einsum("ijk,jik->ji", x[..., None] * INDEX, CUBE),
    "solve": lambda x, y: solve_triangular(MATRIX, x),
    "recurrence": lambda x, y: recurrence(lambda c, row: c / 2 + row, x),
}
NONLINEAR = {
    "sine": lambda x, y: jnp.sin(x),
    "sine of a row": lambda x, y: spread(jnp.sin(x[0])),
    "sine of a column": lambda x, y: spread(jnp.sin(x[:, :1])),
    "softplus": lambda x, y: jax.nn.softplus(x),
    "multiply": lambda x, y: x * y,
    "divide": lambda x, y: x / positive(y),
    "mirror": lambda x, y: x * x[::-1],
    "two elements": lambda x, y: x[0, 0] * x[1, 1] + y,
    "log product": lambda x, y: jnp.exp(jnp.log(positive(x)) + jnp.log(positive(y))),
    "choose": lambda x, y: jnp.where(y > 0, x, -x),
    "round": lambda x, y: (3 * x).astype(int).astype(float),
    "product": lambda x, y: x @ y,
    "softmax": lambda x, y: jax.nn.softmax(x),
    "sort": lambda x, y: jnp.sort(x),
    "look up": lambda x, y: jnp.take_along_axis(y, (x > 0).astype(int), 1),
    "polynomial": lambda x, y: lax.scan(lambda c, a: (c * x + a, None), y, INDEX)[0],
    "powers": lambda x, y: lax.scan(lambda c, _: (c * x, c), y, length=3)[1].sum(0),
    "flips": lambda x, y: lax.scan(lambda c, _: (c.T * x, c), y, length=2)[0],
    "compound": lambda x, y: recurrence(lambda c, row: c * row, x),
}
OPERATIONS = LINEAR | NONLINEAR
LIKELIHOODS = {
    "logits": lambda x, y: (dist.Bernoulli(logits=x), COUNTS % 2),
    "binomial": lambda x, y: (dist.Binomial(4, logits=x), COUNTS),
    "geometric": lambda x, y: (dist.Geometric(logits=x), COUNTS),
    "poisson": lambda x, y: (dist.Poisson(jnp.exp(jnp.clip(y, -1, 1) + x / 9)), COUNTS),
    "rates": lambda x, y: (dist.Poisson(jnp.exp(x / 9) + jnp.exp(-x / 9)), COUNTS),
    "exponential": lambda x, y: (dist.Exponential(2 / jnp.exp(x / 9)), COUNTS + 1.0),
    "gamma": lambda x, y: (dist.Gamma(positive(y), jnp.exp(x / 9)), COUNTS + 1.0),
    "loc and scale": lambda x, y: (dist.Normal(x, jnp.exp(y / 9)), MATRIX),
    "value and loc": lambda x, y: (dist.Laplace(x), y),
    "logistic": lambda x, y: (dist.Logistic(x), MATRIX),
    "cauchy": lambda x, y: (dist.Cauchy(x), MATRIX),
    "categorical": lambda x, y: (dist.Categorical(logits=x), INDEX),
    "ordered": lambda x, y: (dist.OrderedLogistic(x / 9, np.array([-1.0, 1])), COUNTS),
}


def steps(table, max_size):
    step = st.tuples(st.sampled_from(list(table)), st.integers(0, 4))
    return st.lists(step, max_size=max_size)


def build(program, likelihood):
    def model():
        pool = [numpyro.sample(n, dist.Normal().expand(SHAPE)) for n in "swz"]
        for name, back in program:
            pool.append(OPERATIONS[name](pool[-1], pool[-1 - back % len(pool)]))
        numpyro.deterministic("end", pool[-1])
        if likelihood is None:
            numpyro.factor("y", pool[-1])
        else:
            name, back = likelihood
            fn, value = LIKELIHOODS[name](pool[-1], pool[-1 - back % len(pool)])
            numpyro.sample("y", fn, obs=value)

    reading = read(model, (), {})
    return reading.build(), reading.data


def check_claims(program, likelihood, names):
    model, data = build(program, likelihood)
    factor, end, names = (
        model.factors["y"],
        model.deterministic["end"],
        frozenset(names),
    )
    predictor = find_predictor(factor, names)
    affine = [end] * is_affine(end, names) + ([predictor.node] if predictor else [])
    if all(name in LINEAR for name, _ in program):
        assert end in affine

    rng = np.random.default_rng(2)
    others = {name: rng.normal(size=SHAPE) for name in "swz" if name not in names}
    a, b = rng.normal(size=(2, len(names), *SHAPE))

    def at(wanted, point):
        values = others | dict(zip(sorted(names), point, strict=True))
        return jax.tree.map(np.asarray, model.evaluate(wanted, data, values))

    for x, y, beyond in zip(
        *(at(affine, p) for p in (a, b, 3 * a - 2 * b)), strict=True
    ):
        np.testing.assert_allclose(beyond, 3 * x - 2 * y, 1e-9, 1e-9, equal_nan=False)
    if predictor is None:
        return

    def rows(f):
        log_prob = model.evaluate(predictor.rows, data, others, {predictor.node: f})
        return np.asarray(predictor.collect(log_prob))

    f, log_prob = at((predictor.node, factor.log_prob), a)
    step = rng.normal(size=f.shape)
    here, there, back = rows(f), rows(f + step), rows(f - step)
    assert here.shape == predictor.shape[:1]
    np.testing.assert_allclose(here.sum(), log_prob.sum(), 1e-9, 1e-9, equal_nan=False)
    # Any two positions differ in some bit, so one element moves without the other.
    for bit in range(here.size.bit_length()):
        moved = (np.arange(here.size) >> bit) % 2 == 1
        entries = np.repeat(moved, f.size // here.size).reshape(f.shape)
        found = rows(np.where(entries, f + step, f))
        np.testing.assert_allclose(found, np.where(moved, there, here), 1e-9, 1e-9)
    if predictor.log_concave:
        assert np.all(there + back <= 2 * here + 1e-9)


LINKS = ["sine", "sine of a row", "sine of a column"]
PROGRAMS = st.builds(
    lambda head, link, tail: head + link + tail,
    steps(LINEAR, 3),
    steps(LINKS, 1),
    steps(OPERATIONS, 3),
)
ENDINGS = st.none() | st.tuples(st.sampled_from(list(LIKELIHOODS)), st.integers(0, 4))
NAMES = st.sampled_from(["z", "zw"])


@settings(max_examples=50)
@given(PROGRAMS, ENDINGS, NAMES)
@example([("log product", 1)], None, "zw")
@example([], ("loc and scale", 0), "z")
@example([("two elements", 2)], None, "z")
@example([("mirror", 0)], ("logits", 0), "z")
@example([("softplus", 0), ("cumsum", 0)], ("poisson", 3), "z")
@example([("sine", 0), ("transpose", 0), ("multiply", 1)], None, "z")
def test_claims_hold(program, likelihood, names):
    with jax.enable_x64(True):
        check_claims(program, likelihood, names)


@pytest.mark.accuracy
@settings(max_examples=1500)
@given(PROGRAMS, ENDINGS, NAMES)
def test_claims_hold_on_many_programs(program, likelihood, names):
    with jax.enable_x64(True):
        check_claims(program, likelihood, names)


@pytest.mark.slow
@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_operation_after_a_link(operation, x64):
    for link in LINKS:
        for back in range(3):
            check_claims([(link, 0), (operation, back)], None, "z")
            check_claims([(link, 0), (operation, 0), ("add", back)], None, "z")

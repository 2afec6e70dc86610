import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro.contrib.control_flow import scan

from cvi.graph.analyse.affine import is_affine
from cvi.graph.analyse.predictor import find_predictor
from cvi.graph.expression import Node, ancestry, evaluate, splice
from cvi.graph.primitives import MOVEMENT, scan_layout
from cvi.graph.read.loops import split_scan
from cvi.graph.read.reader import read

pytestmark = pytest.mark.usefixtures("x64")


def graph(function, *args):
    closed = jax.make_jaxpr(function)(*args)
    pairs = zip(closed.in_avals, "ax", strict=True)
    inputs = [Node(aval, frozenset(name)) for aval, name in pairs]
    return inputs, splice(closed, inputs, rewrite=split_scan)


def primitives(nodes):
    return [equation.name for equation in ancestry(nodes)]


def nested(a, xs, c, x):
    total, lagged = lax.scan(lambda c, y: (y * x, c), c, xs)
    return jnp.sin(total), lagged


def noisy(a, xs, key, x):
    key, used = jax.random.split(key)
    return key, x * jax.random.uniform(used)


def guarded(a, xs, c, x):
    return x, lax.cond(x > 0, lambda: jnp.sqrt(a * x), lambda: c)


# The body, the first carry, and the number of loops that must remain.
BODIES = {
    "map": (lambda a, xs, c, x: (c, (a * x, a, 1.0)), None, 0),
    "lag": (lambda a, xs, c, x: (x, x - a * c), 0.5, 0),
    "two lags": (lambda a, xs, c, x: ((x, c[0]), x - a * c[0] * c[1]), (0.5, 2.0), 0),
    "reset": (lambda a, xs, c, x: (a, c * x), 0.5, 0),
    "counter": (lambda a, xs, i, x: (i + 1, xs[i] * x), 0, 0),
    "counter from one": (lambda a, xs, i, x: (i + 1, xs[i] * x), 1, 0),
    "counter in twos": (lambda a, xs, i, x: (i + 2, xs[i] * x), 0, 0),
    "lagged lookup": (lambda a, xs, i, x: (i + 1, xs[i - 1] * x), 0, 0),
    "recurrence": (lambda a, xs, c, x: (jnp.tanh(a * c + jnp.exp(x)), c * x), 0.5, 1),
    "pair": (lambda a, xs, c, x: ((c[1] * a, c[0] + x), c[0]), (0.5, 2.0), 1),
    "swap": (lambda a, xs, c, x: (c[::-1], c[0] * x), (0.5, 2.0), 1),
    "cascade": (lambda a, xs, c, x: ((c[0] + c[1], c[1] * x), c[0]), (0.5, 2.0), 2),
    "window": (lambda a, xs, c, x: (jnp.append(c[1:], x), a * c.sum()), np.ones(2), 0),
    "nested": (nested, 0.5, 0),
    "keys": (noisy, np.array([0, 1], np.uint32), 1),
    "guarded": (guarded, 0.5, 0),
}


def compare(case, reverse, length, tolerance=1e-12):
    body, initial, _ = BODIES[case]

    def function(a, xs):
        results = lax.scan(lambda c, x: body(a, xs, c, x), initial, xs, reverse=reverse)
        return jax.tree.leaves(results)

    args = np.float64(0.7), np.random.default_rng(0).normal(size=length)
    inputs, outputs = graph(function, *args)

    def split(*args):
        return evaluate(outputs, dict(zip(inputs, args, strict=True)))

    def measure(function, args):
        def total(args):
            return sum(jnp.sin(y).sum() for y in function(*args))

        return function(*args), jax.grad(total)(args)

    found, true = jax.jit(lambda x: (measure(split, x), measure(function, x)))(args)
    for a, b in zip(*map(jax.tree.leaves, (found, true)), strict=True):
        np.testing.assert_allclose(
            a, b, tolerance, tolerance, equal_nan=False, strict=True
        )
    return outputs


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", BODIES)
def test_values_and_gradients_match_the_loop(case, reverse):
    assert primitives(compare(case, reverse, 5)).count("scan") == BODIES[case][2]


@pytest.mark.parametrize("case", ["two lags", "counter", "recurrence"])
@pytest.mark.parametrize(("reverse", "length"), [(True, 4), (False, 1)])
def test_backward_and_single_steps(case, reverse, length):
    compare(case, reverse, length)


@pytest.mark.parametrize("case", ["two lags", "counter", "recurrence"])
def test_single_precision(case):
    with jax.enable_x64(False):
        compare(case, False, 5, tolerance=1e-5)


def test_layout_of_a_scan():
    def function(a, xs):
        return lax.scan(lambda c, x: ((c[1] * a, c[0] + x), None), (a, a), xs)

    (eqn,) = jax.make_jaxpr(function)(1.0, np.ones(3)).eqns
    assert scan_layout(eqn.params) == (1, 2)


def test_each_result_has_its_own_unknowns():
    def function(a, xs):
        def step(c, x):
            return (c[0] * a, c[1] + x, c[2] * 2), c

        return lax.scan(step, (1.0, 0.0, 1.0), xs)

    _, outputs = graph(function, 1.0, np.ones(3))
    assert [node.unknowns for node in outputs] == [{"a"}, {"x"}, set()] * 2


def large_intermediate(c, x):
    return x, jnp.sin(c * jnp.arange(1000.0)).sum()


def large_and_hidden(c, x):
    return x, lax.cond(x > 0, lambda: large_intermediate(c, x)[1], lambda: x)


def noticed(c, x):
    jax.debug.print("{}", x)
    return x, c


@pytest.mark.parametrize(
    ("step", "initial", "length"),
    [
        (large_intermediate, 0.0, 10_000),
        (large_and_hidden, 0.0, 10_000),
        (lambda c, x: (c * x, c.sum()), np.ones(1000), 10_000),
        (noticed, 0.0, 3),
        (lambda c, x: (x, c), 0.0, 0),
    ],
)
def test_loops_that_stay_whole(step, initial, length):
    _, outputs = graph(lambda a, xs: lax.scan(step, initial, xs), 1.0, np.ones(length))
    assert primitives(outputs) in (["scan"], ["convert_element_type", "scan"])


def test_a_callback_that_cannot_be_vectorised_stays_in_its_loop():
    def function(a, xs):
        def step(c, x):
            return x, jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), float), c)

        return lax.scan(step, a, xs)

    assert "scan" in primitives(graph(function, np.float64(1), np.ones(3))[1])


def state_space(y):
    phi = numpyro.sample("phi", dist.Normal().expand([2]).to_event())
    sigma = numpyro.sample("sigma", dist.HalfNormal())

    def step(past, y):
        x = numpyro.sample("x", dist.Normal(phi[0] * past[0] + phi[1] * past[1], sigma))
        numpyro.sample("y", dist.Poisson(jnp.exp(x)), obs=y)
        return (x, past[0]), None

    scan(step, (0.0, 0.0), y)


@pytest.mark.parametrize("length", [5, 2_000_000])
def test_a_centred_state_space_model_loses_its_loop(length):
    model = read(state_space, (np.ones(length, int),), {}).build()
    prior, likelihood, names = model.factors["x"], model.factors["y"], frozenset("x")
    residual = prior.terms["residual"]
    arithmetic = {"add", "sub", "mul", "convert_element_type"}
    assert set(primitives([residual])) <= MOVEMENT | arithmetic
    assert is_affine(residual, names)
    assert prior.value is model.latents["x"].node
    assert residual.unknowns == {"x", "phi"}
    assert prior.terms["precision"].unknowns == {"sigma"}
    assert likelihood.log_prob.unknowns == names
    assert find_predictor(likelihood, names).log_concave


def test_a_non_centred_state_is_an_affine_recurrence():
    def model(y):
        phi = numpyro.sample("phi", dist.Uniform())

        def step(x, y):
            x = phi * x + numpyro.sample("shock", dist.Normal())
            numpyro.sample("y", dist.Poisson(jnp.exp(x)), obs=y)
            return x, None

        scan(step, 0.0, y)

    factors = read(model, (np.arange(5),), {}).build().factors
    assert factors["shock"].log_prob.unknowns == {"shock"}
    predictor = find_predictor(factors["y"], frozenset(["shock"]))
    assert predictor.node.shape == (5,)
    assert primitives([predictor.node]).count("scan") == 1

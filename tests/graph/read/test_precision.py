"""Models written for float32, and the custom derivatives in them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.experimental.ode import odeint
from scipy import special

from cvi.graph.read.fingerprint import structure
from cvi.graph.read.precision import trace
from cvi.graph.read.reader import read

pytestmark = pytest.mark.usefixtures("x64")
X = np.array([1 / 3, 1 / 7, 1.1])


def narrow(x):
    return jnp.zeros(jnp.shape(x), jnp.float32)


def total(x):
    """A sum that JAX refuses to trace in float64."""
    return lax.scan(lambda total, x: (total + x, None), narrow(x[0]), x)[0]


@jax.custom_vjp
def exp(x):
    return jnp.exp(x)


exp.defvjp(lambda x: (exp(x), exp(x)), lambda out, g: (g * out,))


def erf(dtype):
    @jax.custom_jvp
    def function(x):
        return call(special.erf, x)

    def call(f, x):
        result = jax.ShapeDtypeStruct(x.shape, dtype or x.dtype)
        return jax.pure_callback(lambda x: f(np.asarray(x, float)), result, x)

    def slope(x):
        return 2 / np.sqrt(np.pi) * np.exp(-(x**2))

    function.defjvp(lambda x, dx: (function(*x), call(slope, *x) * dx[0]))
    return function


ERF = special.erf(X).sum(), 2 / np.sqrt(np.pi) * np.exp(-(X**2))
# Each has its value and gradient at X, and the digits that it must keep.
CASES = {
    "scan": (total, X.sum(), np.ones(3), 14),
    "fori_loop": (
        lambda x: lax.fori_loop(0, 3, lambda i, t: t + x[i] ** 2, narrow(x[0])),
        X @ X,
        2 * X,
        14,
    ),
    "cond": (
        lambda x: lax.cond(x[0] > 0, jnp.square, narrow, x).sum(),
        X @ X,
        2 * X,
        14,
    ),
    "an int32 carry": (
        lambda x: x[lax.scan(lambda i, _: (jnp.argmax(x), i), jnp.int32(0), x)[0]],
        X[2],
        np.eye(3)[2],
        14,
    ),
    "scatter": (
        lambda x: total(jnp.zeros(2).at[np.array([0, 1, 1])].add(x)),
        X.sum(),
        np.ones(3),
        14,
    ),
    "solve": (
        lambda x: total(jnp.linalg.solve(jnp.diag(x), jnp.ones(3))),
        np.sum(1 / X),
        -(X**-2),
        13,
    ),
    "custom_jvp": (
        lambda x: total(jax.checkpoint(jax.nn.softplus)(x)),
        np.logaddexp(0, X).sum(),
        special.expit(X),
        14,
    ),
    "custom_vjp": (lambda x: total(exp(x)), np.exp(X).sum(), np.exp(X), 14),
    "odeint": (
        lambda x: total(
            odeint(lambda u, _, k: k * u, jnp.ones(3), jnp.arange(2.0), x)[1]
        ),
        np.exp(X).sum(),
        np.exp(X),
        5,
    ),
    "a float32 callback": (lambda x: erf(jnp.float32)(x.astype("f4")).sum(), *ERF, 6),
    "a float32 callback of float64": (lambda x: erf("f4")(x).sum(), *ERF, 6),
    "a float32 callback in a cond": (
        lambda x: lax.cond(x[0] > 0, erf("f4"), narrow, x.astype("f4")).sum(),
        *ERF,
        6,
    ),
    "a callback of either": (lambda x: erf(None)(x).sum(), *ERF, 14),
}


@pytest.mark.parametrize("name", CASES)
def test_a_float32_function_runs_in_float64(name):
    function, value, gradient, digits = CASES[name]
    closed, shape = trace(function, X)
    run = jax.value_and_grad(lambda x: jax.extend.core.jaxpr_as_fun(closed)(x)[0])
    found = jax.jit(jax.vmap(run))(np.stack([X, X]))
    assert shape.dtype == np.float64
    np.testing.assert_allclose(found[0][1], value, 10.0**-digits)
    np.testing.assert_allclose(found[1][1], gradient, 10.0**-digits)


def test_a_widened_function_draws_its_authors_numbers():
    def function(x):
        return total(x) + jax.random.normal(jax.random.key(3), (4,))

    with jax.enable_x64(False):
        truth = jax.jit(function)(X.copy())
    found = jax.jit(jax.extend.core.jaxpr_as_fun(trace(function, X)[0]))(X)[0]
    np.testing.assert_allclose(found, truth, 1e-5)


def test_an_offset_that_float32_would_round_is_refused():
    with pytest.raises(ValueError, match=r"rounds its constant 1\.7e\+09.*carry"):
        trace(lambda t: total(t - 1_700_000_060.0), X)


def test_an_error_in_both_precisions_is_raised_as_it_is():
    with pytest.raises(TypeError, match="incompatible shapes"):
        trace(lambda x: x + jnp.ones(2), X)


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_functions_that_differ_in_a_custom_rule_alone_are_told_apart(mode):
    def key(slope):
        if mode == "jvp":
            function = jax.custom_jvp(jnp.floor)
            function.defjvp(lambda x, dx: (function(*x), slope * dx[0]))
        else:
            function = jax.custom_vjp(lambda x: jnp.round(x))
            function.defvjp(lambda x: (function(x), None), lambda _, g: (slope * g,))
        return structure(jax.make_jaxpr(jax.jit(function))(X).jaxpr)

    assert key(1.0) == key(1.0) != key(2.0)
    assert key(np.ones(3)) == key(np.ones(3)) != key(X)


def test_a_rule_may_close_over_an_argument_of_the_model():
    def model(x):
        times = jax.custom_vjp(lambda w: w * x)
        times.defvjp(lambda w: (w * x, None), lambda _, g: (g @ x,))
        numpyro.factor("f", times(numpyro.sample("w", dist.Normal())))

    reading = read(model, (X,), {})
    graph = reading.build()
    density = partial(graph.log_density, [graph.factors["f"]], reading.data)
    assert jax.grad(density)({"w": 1.0})["w"] == pytest.approx(X.sum())

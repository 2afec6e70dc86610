"""A split's parts add up to the whole, and a model whose parts mix has no split."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import potential_energy

from cvi.devices.compile import jit
from cvi.graph.analyse.split import find_split, find_tables
from cvi.graph.host import compute
from cvi.graph.read.reader import read
from cvi.plan.choose import constant_factors
from tests.tiers import tiered

# Square, so that no axis can be told from another by its length.
Y = np.random.default_rng(0).gamma(3, size=(3, 3))
NORMAL = dist.Normal(0, 1)


def masked_counts(y):
    with plate("part", 3, dim=-2):
        level = sample("level", dist.Normal(y[:, :1], 1))
        with plate("row", 3, dim=-1):
            counts = dist.Binomial(20, logits=level * y[0]).mask(y > 2)
            sample("y", counts, obs=y.astype(int))


def last_axis(y):
    with plate("part", 3):
        top = sample("top", dist.Uniform(y[0], 2 * y[0]))
        rate = sample("rate", dist.Uniform(0, top))
        with plate("row", 3):
            sample("y", dist.Gamma(2, rate), obs=y)


def opposite_axes(y):
    a = sample("a", NORMAL.expand([3, 2]).to_event())
    b = sample("b", NORMAL.expand([2, 3]).to_event())
    sample("y", dist.Cauchy((a @ y[:2]) * jnp.cumsum(b, 0)[1, :, None]), obs=y)


def simplex(y):
    with plate("part", 3):
        shares = sample("shares", dist.Dirichlet(y))
        picked = jnp.take_along_axis(shares, y.argmax(1)[:, None], 1)[:, 0]
        sample("y", dist.Normal(picked + shares[:, np.array([0, 2])].sum(1)), obs=y[0])


def correlated(y):
    with plate("part", 3):
        root = sample("root", dist.LKJCholesky(3, 2.0))
        sample("y", dist.MultivariateNormal(scale_tril=root), obs=y)


def recurrence(y):
    with plate("part", 3):
        rho = sample("rho", dist.Uniform(-1, 1))
        shocks = sample("shocks", NORMAL.expand([3]).to_event())

    def step(x, given):
        x = jax.nn.softplus(rho * x + given[0])
        sample("y", dist.Normal(x).to_event(), obs=given[1])
        return x, None

    scan(step, jnp.arange(3.0), (shocks.T, y))


def own_rule(y):
    @jax.custom_jvp
    def bent(x):
        return x * jnp.arange(3.0)

    bent.defjvp(lambda x, dx: (bent(*x), dx[0] * jnp.arange(1.0, 4)))
    sample("y", dist.Normal(bent(sample("x", NORMAL.expand([3])))), obs=y[0])


def summed(y):
    x = sample("x", NORMAL.expand([3, 1]))
    factor("y", 2 - jnp.sum(jnp.abs(y - x)) / 3 - jnp.sum((x - 1) ** 2))


def long_tables(y):
    """The middle part has no row in the first table, whose groups are in no order."""
    group, other = np.array([2, 0, 2, 2, 0, 2, 2, 2, 0]), np.array([1, 1, 2])
    with plate("part", 3):
        w = sample("w", NORMAL.expand([2]).to_event())
        scale = sample("scale", dist.HalfNormal(y[0]))
    mean = w[group] @ y[0, :2] + jnp.exp(w[:, 0])[group] * y.ravel()
    sample("y", dist.Logistic(mean, scale[group]), obs=y.T.ravel())
    sample("z", dist.Exponential(scale[other]), obs=y)


SPLIT = {
    masked_counts: {"level": 0},
    last_axis: {"top": 0, "rate": 0},
    opposite_axes: {"a": 0, "b": 1},
    simplex: {"shares": 0},
    correlated: {"root": 0},
    recurrence: {"rho": 0, "shocks": 0},
    own_rule: {"x": 0},
    summed: {"x": 0},
    long_tables: {"w": 0, "scale": 0},
}


@pytest.mark.parametrize("model", tiered(SPLIT, quick=[long_tables, own_rule]))
def test_the_parts_densities_and_gradients_are_numpyros(model, x64):
    reading = read(model, (Y,), {})
    whole = reading.build()
    split = find_split(whole) or find_split(whole, find_tables(whole, reading.data))
    assert split.axes == SPLIT[model]
    part, datas = split.part, list(split.data(reading.data))
    rows = [f.log_prob for f in constant_factors(whole)]
    constant = sum(map(np.sum, compute(rows, whole.known(reading.data, {}))))

    def density(free, data):
        values, log_jacobian = part.constrain(free, data, {})
        factors = part.factors_of(list(free))
        return part.log_density(factors, data, values) + log_jacobian

    ours = jit(jax.value_and_grad(density), 0)
    theirs = jit(jax.value_and_grad(partial(potential_energy, model, (Y,), {})), 0)

    @settings(max_examples=5)
    @given(st.integers(0, 2**32 - 1))
    def check(seed):
        rng = np.random.default_rng(seed)
        free = {n: rng.normal(size=x.free_shape) for n, x in whole.latents.items()}
        found = [
            ours({n: x.take([i], split.axes[n]) for n, x in free.items()}, data)
            for i, data in enumerate(datas)
        ]
        energy, slopes = jax.device_get(theirs(free))
        assert constant + sum(float(x) for x, _ in found) == pytest.approx(-energy)
        for name, axis in split.axes.items():
            joined = np.concatenate([x[name] for _, x in found], axis)
            np.testing.assert_allclose(joined, -slopes[name], atol=1e-9)

    check()


@jax.custom_jvp
def mixing_rule(x):
    return x


mixing_rule.defjvp(lambda x, dx: (x[0], jnp.cumsum(dx[0])))

MIXING = {
    "a shared scale": lambda x: x * sample("scale", dist.HalfNormal()),
    "centring": lambda x: x - x.mean(),
    "a running sum": jnp.cumsum,
    "reversal": lambda x: x + x[::-1],
    "an outer product": lambda x: x * x[:, None],
    "a design": lambda x: Y @ x,
    "two axes": lambda x: x + sample("other", NORMAL.expand([3]))[:, None],
    "two lookups": lambda x: x[np.array([0, 1, 2])] - x[np.array([1, 2, 0])],
    "a lookup beside all": lambda x: x + x[np.array([1, 2, 0])],
    "a lookup of a lookup": lambda x: (
        x[np.array([1, 2, 0])] + x[np.array([1, 2, 0])][np.array([1, 2, 0])]
    ),
    "a sum over rows": lambda x: jnp.cumsum(x[np.array([0, 0, 1])]),
    "a scatter": lambda x: x.at[0].set(x[1]),
    "a loop along it": lambda x: jax.lax.scan(lambda a, b: (a + b, a), 0.0, x)[1],
    "a derivative": mixing_rule,
    "a simplex": lambda x: x + sample("other", dist.Dirichlet(np.ones(3))),
    "a bound": lambda x: sample(
        "other", dist.ImproperUniform(dist.constraints.greater_than(x[::-1]), (3,), ())
    ),
    "a factor": lambda x: factor("tie", jnp.prod(x)) or x,
}


@pytest.mark.parametrize("case", MIXING)
def test_parts_that_mix_are_not_split(case):
    def model(y):
        sample("y", dist.Cauchy(MIXING[case](sample("x", NORMAL.expand([3])))), obs=y)

    reading = read(model, (Y,), {})
    whole = reading.build()
    assert find_split(whole) is None
    assert find_split(whole, find_tables(whole, reading.data)) is None

"""A summed density is split into pieces with the same total and the right squares."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from cvi.graph.analyse.summands import split_factor
from cvi.graph.read.reader import read
from cvi.plan.field import as_field

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
Y, W, Q = RNG.normal(size=5), RNG.random(5), RNG.normal(size=(5, 5))
GAPS = np.where(Y > 0, Y, np.nan)
X = frozenset("x")

# Each with its numbers of Gaussian and of other pieces.
DENSITIES = {
    "sum": (lambda x, s: -0.5 * jnp.sum(jnp.diff(x) ** 2), 1, 0),
    "rows": (lambda x, s: -W * jnp.square(x - Y) / s, 1, 0),
    "mean": (lambda x, s: 3 * jnp.log(s) - jnp.mean(x * s * x), 1, 0),
    "inner": (lambda x, s: -0.5 * s * (x - Y) @ (x - Y), 1, 0),
    "norm": (lambda x, s: -(jnp.linalg.norm(x) ** 2), 1, 0),
    "weighted": (lambda x, s: -W @ jnp.abs(x) ** 2.0, 1, 0),
    "form": (lambda x, s: -0.5 * s * x @ Q @ x, 1, 0),
    "form from the right": (lambda x, s: -x @ (s * Q @ x), 1, 0),
    "value": (lambda x, s: dist.Normal(Y, s).log_prob(x).sum(), 1, 0),
    "location": (lambda x, s: s * dist.Normal(x, s * W).log_prob(Y).sum(), 1, 0),
    "centring": (lambda x, s: dist.Normal(0, 0.1).log_prob(x.mean()), 1, 0),
    "broadcast": (lambda x, s: (Q * s - x**2).sum(0) - x[0] ** 2, 2, 0),
    "selected": (lambda x, s: jnp.where(Y > 0, -(x**2), s)[1:].sum(), 1, 0),
    "joined": (lambda x, s: -jnp.concatenate([x[:2] ** 2, s * Y, x**2]).sum(), 2, 0),
    "counts": (
        lambda x, s: dist.Poisson(s * jnp.exp(x)).log_prob(W // 0.2).sum(),
        0,
        1,
    ),
    "regrouped": (lambda x, s: W @ (f := s + x) - jnp.exp(f).sum() + s, 0, 1),
    "mixed": (lambda x, s: -jnp.sum(x**2) - jnp.abs(jnp.diff(x)).sum() / s, 1, 1),
    "curve": (lambda x, s: -jnp.sum((Y - jnp.tanh(x)) ** 2), 0, 1),
    "cube": (lambda x, s: jnp.sum(x**3), 0, 1),
    "wall": (lambda x, s: jnp.where(x > -9, -(x**2), -jnp.inf).sum(), 0, 1),
    "unlike": (lambda x, s: (x - Y) @ (x - W), 0, 1),
}


def reading_of(density):
    def model():
        s = numpyro.sample("s", dist.HalfNormal())
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (5,)))
        numpyro.factor("f", density(x, s))

    return read(model, (), {})


@pytest.mark.parametrize("name", DENSITIES)
def test_pieces_have_the_total_and_the_curvature_of_the_whole(name):
    density, gaussian, other = DENSITIES[name]
    reading = reading_of(density)
    model = reading.build()
    field, pieces = as_field(model, ["x"]), split_factor(model.factors["f"], X)
    assert (len(field.gaussian), len(field.likelihoods)) == (gaussian, other)

    def totals(x, s=0.7):
        """The whole, the pieces, and the pieces with squares by their terms."""
        nodes = [(piece.log_prob, piece.terms) for piece in pieces]
        found = model.evaluate(nodes, reading.data, {"x": x, "s": s})
        by_terms = (
            jnp.broadcast_to(-t["precision"] * t["residual"] ** 2 / 2, rows.shape)
            if t
            else rows
            for rows, t in found
        )
        total = sum(rows.sum() for rows, _ in found)
        return jnp.array([density(x, s).sum(), total, sum(map(jnp.sum, by_terms))])

    whole, total, by_terms = jax.jit(jax.vmap(totals))(RNG.normal(size=(3, 5))).T
    np.testing.assert_allclose(total, whole, rtol=1e-10)
    np.testing.assert_allclose(np.diff(by_terms), np.diff(whole), rtol=1e-10)


def test_a_row_that_is_masked_out_may_be_missing():
    reading = reading_of(lambda x, s: jnp.where(Y > 0, -((GAPS - x) ** 2), 0).sum())
    model = reading.build()
    [piece] = split_factor(model.factors["f"], X)
    found = model.evaluate((piece.log_prob, piece.terms), reading.data, {"x": W})
    assert np.isfinite(jax.tree.leaves(found)).all()


def test_a_long_python_loop_stays_whole():
    model = reading_of(lambda x, s: sum(-(x[i % 5] ** 2) for i in range(120))).build()
    assert split_factor(model.factors["f"], X) == (model.factors["f"],)

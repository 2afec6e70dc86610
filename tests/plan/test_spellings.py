"""Sparse designs, maps and sums to zero: a sparse structure, and the dense answer."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.sparse import BCOO
from scipy import sparse

from cvi.blocks.conditional import FIELD
from cvi.graph.read.reader import read, settled
from cvi.infer.program import prepare
from cvi.linalg.rows import bundle
from cvi.plan.choose import Choices
from tests.spellings import SPELLINGS, flat, normal, observed
from tests.tiers import tiered

pytestmark = pytest.mark.usefixtures("x64")

G, N = 160, 400
RNG = np.random.default_rng(0)
GROUP, Y = RNG.integers(G, size=N), RNG.normal(size=N)
Z = np.eye(G)[GROUP] * RNG.normal(size=(N, 1))
RING = np.roll(np.eye(G), 1, 0) + np.roll(np.eye(G), -1, 0)
LAPLACIAN = 2 * np.eye(G) - RING


def zero_sum(*shape):
    return numpyro.sample("u", dist.ZeroSumNormal(0.7, shape[-1:]).expand(shape[:-1]))


def centred(u):
    return u - u.mean()


def areal(graph, **options):
    return numpyro.sample("u", dist.CAR(0.3, -0.6, 2.0, graph, **options))[GROUP]


def form(matrix):
    u = flat("u", G)
    numpyro.factor("smooth", -0.5 * 3 * u @ (matrix @ u))
    return u[GROUP]


def constrained_map():
    u = numpyro.sample("u", dist.ImproperUniform(dist.constraints.zero_sum(), (), (G,)))
    numpyro.factor("smooth", -jnp.sum(jnp.diff(u) ** 2))
    return u[GROUP]


def segments(group):
    return jax.ops.segment_sum(normal("u", G), group, N).at[3].add(1.0)


# An effect as a function of an argument, that argument, and a word of its structure.
EFFECTS = {
    "zero sum": (lambda _: zero_sum(G)[GROUP], None, "block-diagonal"),
    "zero sums": (
        lambda _: zero_sum(2, G)[np.arange(N) % 2, GROUP],
        None,
        "block-diagonal",
    ),
    "centred": (lambda _: centred(normal("u", G))[GROUP], None, "block-diagonal"),
    "centred walk": (lambda _: centred(jnp.cumsum(normal("u", N))), None, "banded"),
    "constrained map": (lambda _: constrained_map(), None, "banded"),
    "CAR": (areal, RING, "banded"),
    "sparse CAR": (
        lambda a: areal(a, is_sparse=True),
        sparse.csr_matrix(RING),
        "banded",
    ),
    "form": (form, LAPLACIAN, "banded"),
    "sparse form": (form, sparse.csr_array(LAPLACIAN), "banded"),
    "indicators": (lambda z: z @ normal("u", G), Z, "block-diagonal"),
    "transposed": (lambda z: (normal("u", 2, G) @ z).sum(0), Z.T, "block-diagonal"),
    "scipy": (lambda z: z @ normal("u", G), sparse.csr_matrix(Z), "block-diagonal"),
    "BCOO": (
        lambda z: normal("u", G) @ BCOO(z, shape=(G, N)),
        (Z.sum(1), np.c_[GROUP, :N]),
        "block-diagonal",
    ),
    "narrow": (lambda z: z @ normal("u", 9), sparse.csr_matrix(Z[:, :9]), "dense"),
    "segments": (segments, RNG.integers(N + 9, size=G), "block-diagonal"),
}


def planned(effect, argument):
    def model(argument, y):
        numpyro.sample("y", dist.Normal(normal("level") + effect(argument), 0.5), obs=y)

    reading = settled(read(model, (argument, Y), {}))
    program, inputs = prepare(reading, Choices())
    return program.plan.joint.field, inputs


@pytest.mark.parametrize(
    "name",
    tiered(
        EFFECTS,
        quick=["zero sum", "CAR", "scipy"],
        slow=["centred walk", "form", "segments"],
    ),
)
def test_the_field_is_the_gaussian_of_the_models_own_density(name):
    effect, argument, kind = EFFECTS[name]
    field, inputs = planned(effect, argument)
    model, size = field.model, field.packing.size
    assert kind in inputs.layout[FIELD].description
    assert set(field.packing.names) == {"level", "u"} and not field.likelihoods

    def density(x):
        values, _ = model.constrain(field.packing.unpack(x), inputs.data, {})
        return model.log_density(list(model.factors.values()), inputs.data, values)

    @jax.jit
    def both(inputs):
        q, zero = field.condition(inputs, {}, []), jnp.zeros(size)
        mean, precision = field.of_latents(inputs.data, {}, q)
        root = jax.vmap(precision.correlate)(jnp.eye(size))
        truth = jax.grad(density)(zero), -jax.hessian(density)(zero)
        return mean, root.T @ root, precision.log_det(), *truth

    mean, covariance, log_det, shift, precision = both(inputs)
    np.testing.assert_allclose(mean, np.linalg.solve(precision, shift), atol=1e-7)
    np.testing.assert_allclose(covariance, np.linalg.inv(precision), atol=1e-7)
    np.testing.assert_allclose(log_det, np.linalg.slogdet(precision)[1], atol=1e-7)


@pytest.mark.slow
def test_rows_that_share_a_sum_have_their_variances_alone_and_in_bundles():
    field, inputs = planned(*EFFECTS["zero sum"][:2])

    @jax.jit
    def both(inputs):
        precision = field.condition(inputs, {}, []).precision
        rows = field.affine_maps(inputs.data, {})[-1].rows
        image = jax.vmap(precision.solve)(rows.to_dense())
        short = jax.vmap(precision.solve)(rows.short.to_dense())
        pair = precision.variances(bundle([rows, rows.short]))
        truth = [
            (a * b.to_dense()).sum(1)
            for a in (image, short)
            for b in (rows, rows.short)
        ]
        return precision.variances(rows), pair.reshape(N, 4), jnp.stack(truth, 1)

    alone, pair, truth = both(inputs)
    np.testing.assert_allclose(alone, truth[:, 0], rtol=1e-9)
    np.testing.assert_allclose(pair, truth, atol=1e-10)


@pytest.mark.slow
def test_data_with_longer_rows_than_were_planned_give_no_answer():
    field, inputs = planned(*EFFECTS["indicators"][:2])
    inputs = inputs._replace(data=[x + (x.shape == Z.shape) for x in inputs.data])
    assert np.isnan(jax.jit(lambda x: field.condition(x, {}, []).mean)(inputs)).all()


def structure_of(series, n):
    program, inputs = prepare(read(observed(series), (np.zeros(n),), {}), Choices())
    return program.plan.joint.field, inputs.layout[FIELD]


@pytest.mark.parametrize("spelling", tiered(SPELLINGS["season"], quick=["centred"]))
def test_the_cost_of_a_level_and_a_season_is_linear_in_the_length(spelling):
    series = SPELLINGS["season"][spelling]
    short, long = (structure_of(series, n)[1] for n in (500, 2000))
    assert long.cost < 4.2 * short.cost


def test_tied_times_keep_the_innovations_as_the_field():
    gaps = np.arange(60) % 3.0
    field, structure = structure_of(lambda n, s: jnp.cumsum(gaps * normal("x", n)), 60)
    assert not field.states and "dense" in structure.description

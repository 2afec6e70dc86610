import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.experimental.ode import odeint
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import constraints
from numpyro.infer import reparam
from numpyro.infer.util import log_density, potential_energy

from cvi.graph.read.reader import read
from cvi.graph.read.sites import unwrap

pytestmark = pytest.mark.usefixtures("x64")

Y = np.array([[0.3, 1.2, 0.7], [2.0, 0.1, 0.9]])
MASK = np.array([[True, False, True], [False, True, True]])


def assert_same(found, true):
    assert jax.tree.structure(found) == jax.tree.structure(true)
    for a, b in zip(*map(jax.tree.leaves, (found, true)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9, equal_nan=False)


def random_point(model):
    rng = np.random.default_rng(0)
    return {n: 0.3 * rng.normal(size=x.free_shape) for n, x in model.latents.items()}


def compare(function, *args, **kwargs):
    """Check the log density and its gradient against NumPyro's."""
    reading = read(function, args, kwargs)
    model = reading.build()
    factors = [f for name, f in model.factors.items() if "unused entries" not in name]

    @jax.jit
    def both(data, free):
        initial = {name: param.initial for name, param in model.params.items()}
        values, _ = model.constrain(free, data, model.evaluate(initial, data, {}))
        return [
            jax.value_and_grad(density)(values)
            for density in (
                lambda values: model.log_density(factors, data, values),
                lambda values: log_density(function, args, kwargs, values)[0],
            )
        ]

    assert_same(*both(reading.data, random_point(model)))
    return model


def plates(y):
    with plate("columns", 3):
        mu = sample("mu", dist.Normal())
        with plate("rows", 2):
            sample("y", dist.Normal(mu, sample("s", dist.HalfNormal())), obs=y)


def events(y):
    mu = sample("mu", dist.Normal().expand([3]).to_event(1).expand([2]).to_event(1))
    w = sample("w", dist.Dirichlet(np.ones(3)).expand([2]).to_event(1))
    sample("y", dist.MultivariateNormal(mu * w, np.eye(3) + 1).to_event(1), obs=y)


def broadcasts(y):
    mu = sample("mu", dist.Normal(), sample_shape=(3,))
    sample("y", dist.Normal(mu), obs=y)
    sample("one", dist.Normal(mu).expand([4, 3]), obs=y[0, 0])


def masks(y):
    mu = sample("mu", dist.Normal().mask(False))
    sample("inner", dist.LogNormal(mu).expand([2, 3]).mask(MASK).to_event(1), obs=y)
    sample("outer", dist.Normal(mu).expand([2, 3]).to_event(1).mask(MASK[:, 0]), obs=y)
    with handlers.mask(mask=MASK):
        sample("both", dist.Normal(mu).mask(MASK[0]), obs=y)
        sample("missing", dist.Gamma(jnp.exp(mu)), obs=jnp.where(MASK, y, jnp.nan))


def partly_observed(y):
    mu = sample("mu", dist.Normal())
    with plate("columns", 3), plate("rows", 2):
        whole = sample("y", dist.LogNormal(mu), obs=y, obs_mask=MASK)
    sample("total", dist.Normal(whole.sum()), obs=4.0)


def scales(y):
    with handlers.scale(scale=0.5):
        mu = sample("mu", dist.Normal())
        with handlers.scale(scale=np.array([2.0, 3.0])), handlers.mask(mask=MASK[:, 0]):
            sample("y", dist.Normal(mu).expand([2, 3]).to_event(1), obs=y)


def factors(y):
    mu = sample("mu", dist.Normal())
    numpyro.factor("rows", -((y - numpyro.deterministic("twice", 2 * mu)) ** 4))
    with plate("copies", 4):
        numpyro.factor("repeated", jnp.sin(mu))


def walk(y, reverse=False):
    phi = sample("phi", dist.Uniform())

    def step(past, y):
        with plate("series", 2):
            x = sample("x", dist.Normal(phi * past[0] + past[1]))
            sample("y", dist.Normal(x, jnp.exp(phi)), obs=y)
        return (x, y), None

    scan(step, (jnp.zeros(2), jnp.ones(2)), y.T, reverse=reverse)


def backward_walk(y):
    walk(y, reverse=True)


def branches(y):
    s = sample("s", dist.HalfNormal())
    mu = cond(
        s > 1,
        lambda _: sample("mu", dist.Normal(0.0, s)),
        lambda _: sample("mu", dist.Normal(s, 2.0)),
        None,
    )
    sample("y", dist.Normal(mu), obs=y)


@handlers.reparam(
    config={"mu": reparam.LocScaleReparam(0), "s": reparam.TransformReparam()}
)
def reparameterised(y):
    s = sample(
        "s", dist.TransformedDistribution(dist.Normal(), dist.transforms.ExpTransform())
    )
    sample("y", dist.Normal(sample("mu", dist.Normal(1.0, s))), obs=y)


def params(y):
    s = numpyro.param("s", y.std(), constraint=constraints.positive)
    layer = numpyro.param("layer", {"w": np.ones(3), "b": 0.5})
    mu = sample("mu", dist.Normal(0, s))
    sample("y", dist.Normal(mu * layer["w"] + layer["b"]), obs=y)


def improper(y):
    mu = sample("mu", dist.ImproperUniform(constraints.ordered_vector, (), (3,)))
    s = sample("s", dist.ImproperUniform(constraints.positive, (), ()))
    sample("y", dist.Normal(mu, s), obs=y)


def needs_values(y):
    mu = sample("mu", dist.Normal().expand([len(np.unique(y > 1))]))
    sample("y", dist.Normal(mu[0]), obs=y[y > 0.5])


MODELS = [
    plates,
    events,
    broadcasts,
    masks,
    partly_observed,
    scales,
    factors,
    walk,
    backward_walk,
    branches,
    reparameterised,
    params,
    improper,
    needs_values,
]


@pytest.mark.parametrize("function", MODELS)
def test_log_density_matches_numpyro(function):
    compare(function, Y)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["garch", "hmm", "lotka_volterra", "irt", "arK"])
def test_log_density_of_reference_models(name, shared):
    case = pytest.importorskip("cases").CASES[name]
    compare(case.model, **case.load())


def scalar_supports():
    low = sample("real", dist.Normal())
    width = sample("positive", dist.Gamma(2.0))
    sample("unit", dist.Beta(2.0, 3.0))
    inside = sample("between", dist.Uniform(low, low + width))
    sample("above", dist.Pareto(width, 2.0))
    sample("below", dist.TruncatedNormal(high=inside))
    sample("angle", dist.VonMises(low, 1.0))


def array_supports():
    for name, shape in {
        "real_vector": (3,),
        "simplex": (3,),
        "ordered_vector": (3,),
        "positive_ordered_vector": (3,),
        "softplus_positive": (),
        "nonnegative": (),
        "l1_ball": (3,),
        "corr_cholesky": (3, 3),
        "corr_matrix": (3, 3),
        "lower_cholesky": (3, 3),
        "scaled_unit_lower_cholesky": (3, 3),
        "softplus_lower_cholesky": (3, 3),
        "positive_definite": (3, 3),
        "positive_semidefinite": (3, 3),
    }.items():
        x = sample(name, dist.ImproperUniform(getattr(constraints, name), (2,), shape))
        numpyro.factor(f"{name} term", jnp.sin(x))
    sample("zero_sum", dist.ZeroSumNormal(1.0, (3, 2)))


@pytest.mark.parametrize(
    "function", [scalar_supports, pytest.param(array_supports, marks=pytest.mark.slow)]
)
def test_unconstrained_density_matches_numpyro(function):
    reading = read(function, (), {})
    model = reading.build()

    def energy(free):
        values, log_jacobian = model.constrain(free, reading.data, {})
        factors = list(model.factors.values())
        return -model.log_density(factors, reading.data, values) - log_jacobian

    energies = energy, lambda free: potential_energy(function, (), {}, free)
    both = jax.jit(lambda free: [jax.value_and_grad(f)(free) for f in energies])
    assert_same(*both(random_point(model)))


def test_deterministic_sites():
    reading = read(factors, (Y,), {})
    model = reading.build()
    assert model.evaluate(model.deterministic, reading.data, {"mu": 1.5}) == {
        "twice": 3
    }


def test_unused_entries_get_a_proper_density():
    reading = read(partly_observed, (Y,), {})
    model = reading.build()
    rows = model.factors["y_unobserved (unused entries)"].log_prob
    found = jax.jit(lambda x: model.evaluate(rows, reading.data, {"y_unobserved": x}))(
        Y
    )
    log_normal = -0.5 * np.log(Y) ** 2 - np.log(Y * np.sqrt(2 * np.pi))
    assert_same(found, np.where(MASK, log_normal, 0))


def test_numpyro_keeps_a_mask_in_its_private_field():
    normal = dist.Normal(np.zeros(3))
    base, mask = unwrap(dist.MaskedDistribution(normal, MASK[0]))
    assert base is normal
    np.testing.assert_array_equal(mask, MASK[0])
    assert unwrap(dist.MaskedDistribution(normal, False))[1] is False
    assert unwrap(dist.MaskedDistribution(normal, True))[1] is None


@pytest.mark.parametrize(
    "use", [lambda x: 1.0 if x > 0 else 2.0, np.exp, lambda x: len(range(int(x)))]
)
def test_python_control_flow_on_a_latent_is_explained(use):
    def model(y):
        mu = sample("innocent", dist.Normal())
        sample("y", dist.Normal(mu + use(sample("culprit", dist.Normal()))), obs=y)

    with pytest.raises(ValueError, match=r"'culprit' in Python control flow"):
        read(model, (Y,), {})


def test_a_column_against_a_row_is_refused():
    def model(y):
        sample("y", dist.Normal(sample("mu", dist.Normal().expand([3, 1]))), obs=y)

    with pytest.raises(ValueError, match=r"Site 'y'.*broadcast to \(3, 3\)"):
        read(model, (Y[0],), {})


def fingerprint(function, y=Y):
    return read(function, (y,), {}).fingerprint


@pytest.mark.parametrize("function", [plates, masks, walk, branches, params])
def test_new_data_keep_the_fingerprint(function):
    assert len({fingerprint(function), fingerprint(function, 2 * Y)}) == 1


def with_mean(mean, family=dist.Normal, name="y"):
    def model(y):
        sample(name, family(mean(sample("mu", dist.Normal()))), obs=y)

    return model


def test_different_models_have_different_fingerprints():
    found = {
        fingerprint(with_mean(jnp.sin)),
        fingerprint(with_mean(jnp.cos)),
        fingerprint(with_mean(jnp.sin), Y.T),
        fingerprint(with_mean(jnp.sin, dist.Laplace)),
        fingerprint(with_mean(jnp.sin, name="z")),
    }
    assert len(found) == 5


def decay(rate):
    return odeint(lambda y, t: -rate(y), 1.0, jnp.arange(2.0))[-1]


# Each reads a constant of its own inside another jaxpr.
NESTS = {
    "none": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(f)(x),
    "scan": lambda f, x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "cond": lambda f, x: lax.cond(x > 0, f, jnp.sin, x),
    "odeint": lambda f, x: decay(lambda y: f(x * y)),
    "solve": lambda f, x: jnp.linalg.solve(np.eye(1), f(x)[None])[0],
    "gather": lambda f, x: jnp.take_along_axis(f(x)[None], np.zeros(1, int), 0)[0],
}


@pytest.mark.parametrize("nest", NESTS)
@pytest.mark.parametrize("shape", [(), (2000,)])
def test_captured_constants_are_data_or_part_of_the_fingerprint(nest, shape):
    def reading(middle):
        constant = np.ones(shape)
        constant.flat[constant.size // 2] = middle
        model = with_mean(lambda x: NESTS[nest](lambda x: jnp.mean(x * constant), x))
        return read(model, (Y,), {})

    first, again, other = reading(1.0), reading(1.0), reading(1 + 1e-12)
    assert len({first.fingerprint, again.fingerprint}) == 1
    same_data = all(map(np.array_equal, first.data, other.data))
    assert (first.fingerprint == other.fingerprint) != same_data

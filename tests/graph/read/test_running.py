"""Control flow, state and randomness are read as NumPyro runs them, or refused."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flax import linen
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.contrib.module import flax_module, nnx_module
from numpyro.infer.util import potential_energy
from numpyro.primitives import mutable
from scipy import stats

from cvi.graph.check.screen import screen
from cvi.graph.read.batches import read_subsampling
from cvi.graph.read.reader import read

pytestmark = pytest.mark.usefixtures("x64")
Y = np.random.default_rng(0).normal(size=(3, 5))


def potential(function, free, *args):
    """Minus the log density of unconstrained values, as we read it."""
    reading = screen(read(function, args, {}))
    model = reading.build()

    @jax.jit
    def at(data, free):
        values, log_jacobian = model.constrain(free, data, {})
        factors = list(model.factors.values())
        return -model.log_density(factors, data, values) - log_jacobian

    return at(reading.data, free)


def observe(mu, y, batch):
    with numpyro.plate("row", len(y), subsample_size=batch) as rows:
        numpyro.sample("y", dist.Normal(mu, 1), obs=y[rows])


def in_scan(y):
    mu = numpyro.sample("mu", dist.Normal())
    scan(lambda _, y: (None, observe(mu, y, 2)), None, y)


def in_cond_in_scan(y):
    mu = numpyro.sample("mu", dist.Normal())

    def step(_, y):
        branch = lambda mu: observe(mu, y, 2)  # noqa: E731
        return None, cond(y[0] > 0, branch, branch, mu)

    scan(step, None, y, reverse=True)


@pytest.mark.parametrize("model", [in_scan, in_cond_in_scan])
def test_a_subsampled_plate_in_control_flow_has_every_row(model):
    truth = stats.norm.logpdf(Y, 0.3).sum() + stats.norm.logpdf(0.3)
    assert -potential(model, {"mu": 0.3}, Y) == pytest.approx(truth)
    assert read(model, (Y,), {}).build().subsamples == {"row": 2}


def test_a_batch_rescaled_by_hand_in_a_scan_is_refused():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())

        def step(_, y):
            with numpyro.plate("row", 5, subsample_size=2) as rows:
                pass
            with handlers.scale(scale=2.5):
                numpyro.sample("y", dist.Normal(mu + 0 * y[rows]), obs=y[rows])
            return None, None

        scan(step, None, y)

    with pytest.raises(ValueError, match="'y' reads a batch of plate 'row'"):
        read_subsampling(model, (Y,), {})


def own_bounds(before, y):
    return numpyro.sample("x", dist.Uniform(-3.0, 3 + y**2).to_event(1))


def from_before(before, y):
    return numpyro.sample("x", dist.Uniform(before - 1, before + y**2).to_event(1))


def through_a_later_site(before, y):
    x = numpyro.sample("x", dist.Uniform(before - 1, before + 1).to_event(1))
    return numpyro.sample("z", dist.Normal(x, 1).to_event(1))


def by_each_other(before, y):
    x = numpyro.sample("x", dist.Uniform(before - 1, before + 1).to_event(1))
    return numpyro.sample("z", dist.Uniform(x, x + 2).to_event(1))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "draw", [own_bounds, from_before, through_a_later_site, by_each_other]
)
def test_bounds_in_a_scan_are_those_of_each_step(draw, reverse):
    def step(before, y):
        x = draw(before, y)
        numpyro.sample("y", dist.Normal(x, 1).to_event(1), obs=y)
        return x, None

    def model(y):
        scan(step, jnp.zeros(5), y, reverse=reverse)

    def unrolled(y):
        x = jnp.zeros(5)
        for t, row in enumerate(y[::-1] if reverse else y):
            x, _ = handlers.scope(step, str(t))(x, row)

    names = list(read(model, (Y,), {}).build().latents)
    free = {name: np.sin(Y + i) for i, name in enumerate(names)}
    by_step = {f"{t}/{name}": x[t] for name, x in free.items() for t in range(3)}
    truth = jax.jit(lambda free: potential_energy(unrolled, (Y,), {}, free))(by_step)
    assert potential(model, free, Y) == pytest.approx(truth)


def from_a_key():
    return jax.random.normal(numpyro.prng_key())


def from_a_hidden_site():
    with handlers.block():
        return numpyro.sample("hidden", dist.Normal())


def from_a_key_in_a_scan():
    return scan(lambda total, _: (total + from_a_key(), None), 0.0, None, length=2)[0]


def from_a_renamed_scan():
    def step(_, __):
        return numpyro.sample("x", dist.Normal()), None

    with handlers.scope(prefix="a"):
        return scan(step, 0.0, None, length=2)[0]


@pytest.mark.parametrize(
    "noise", [from_a_key, from_a_hidden_site, from_a_key_in_a_scan, from_a_renamed_scan]
)
def test_noise_that_is_no_latent_is_refused(noise):
    def model():
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.sample("y", dist.Normal(mu + noise(), 1), obs=1.0)

    with pytest.raises(ValueError, match=r"Site '(y|a/x)' depends on random numbers"):
        screen(read(model, (), {}))


def test_numbers_from_a_fixed_key_must_not_depend_on_the_precision(recwarn):
    def model(dtype):
        x = jax.random.normal(jax.random.key(1), (5,), dtype)
        numpyro.sample("y", dist.Normal(numpyro.sample("w", dist.Normal()) * x), obs=Y)

    screen(read(model, ("float32",), {}))
    assert not recwarn
    with pytest.warns(UserWarning, match="fixed key"):
        screen(read(model, (None,), {}))


def counter(x):
    mutable("state", {"calls": 0})["calls"] += 1


def linen_statistics(x):
    layer = linen.BatchNorm(use_running_average=False)
    flax_module("net", layer, input_shape=(1, 5), mutable=["batch_stats"])(x)


def nnx_statistics(x, frozen=False):
    # Flax's NNX lags behind the newest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.BatchNorm(5, use_running_average=frozen, rngs=nnx.Rngs(0))
    nnx_module("net", layer)(x)


@pytest.mark.parametrize("model", [counter, linen_statistics, nnx_statistics])
def test_state_that_the_model_changes_is_refused(model):
    with pytest.raises(ValueError, match=r"changes the mutable site '(net\$)?state'"):
        read(model, (Y,), {})


def test_state_that_the_model_only_reads_is_a_constant():
    def model(x):
        nnx_statistics(x, frozen=True)
        numpyro.sample("mu", dist.Normal(mutable("centre", {"at": 2.0})["at"]))

    assert -potential(model, {"mu": 0.0}, Y) == pytest.approx(stats.norm.logpdf(2))


def test_a_param_inside_a_scan_gets_a_warning():
    def model(y):
        def step(_, y):
            numpyro.sample("y", dist.Normal(numpyro.param("p", 0.0)), obs=y)
            return None, None

        scan(step, None, y)

    with pytest.warns(UserWarning, match="'p' is declared inside a scan"):
        screen(read(model, (Y[0],), {}))


def test_another_thread_keeps_its_checks_while_a_model_is_read():
    def invalid():
        with pytest.raises(ValueError, match="invalid scale"):
            dist.Normal(0.0, -1.0)

    def model():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(invalid).result()
        numpyro.sample("mu", dist.Normal())

    original = dist.Distribution.validate_args
    read(model, (), {})
    assert dist.Distribution.validate_args is original


def test_two_threads_do_not_see_each_others_sites():
    def model(name):
        numpyro.sample(name, dist.Normal())
        threading.Event().wait(0.02)
        numpyro.sample(name * 2, dist.Normal())

    original = dist.Distribution.validate_args
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda name: read(model, (name,), {}).build().latents, "abc")
    assert list(map(list, found)) == [["a", "aa"], ["b", "bb"], ["c", "cc"]]
    assert dist.Distribution.validate_args is original


@pytest.mark.parametrize("rows", [3, 4])
def test_bounds_in_a_scan_are_not_those_of_a_plate(rows):
    def model(low):
        def step(_, low):
            flat = dist.ImproperUniform(dist.constraints.greater_than(low), (), ())
            with numpyro.plate("row", rows):
                return None, numpyro.sample("x", flat)

        scan(step, None, low)

    reading = read(model, (Y[:, 0],), {})
    values, _ = reading.build().constrain({"x": np.zeros((3, rows))}, reading.data, {})
    np.testing.assert_allclose(values["x"], np.tile(Y[:, :1] + 1, rows))


def test_a_latent_in_a_cond_has_the_bounds_of_its_branch():
    def model(y):
        def branch(high):
            return lambda _: numpyro.sample("x", dist.Uniform(0, high))

        x = cond(y[0] > 0, branch(2.0), branch(3.0), None)
        numpyro.sample("y", dist.Normal(x), obs=y)

    for y, middle in ((1.0, 1.0), (-1.0, 1.5)):
        truth = stats.norm.logpdf(y, middle) + np.log(1 / 4)
        assert -potential(model, {"x": 0.0}, np.array([y])) == pytest.approx(truth)

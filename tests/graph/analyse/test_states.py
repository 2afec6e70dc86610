"""States in the place of innovations are a change of variables, and nothing more."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cvi.graph.analyse.states import find_states
from cvi.graph.packing import Packing
from cvi.graph.read.reader import read
from tests.spellings import SPELLINGS, normal, observed

pytestmark = pytest.mark.usefixtures("x64")

N = 8
GAPS = np.linspace(0.5, 2, N)


def backwards(n, s):
    def step(x, at):
        return (0.5 * x + jnp.sqrt(at[1]) * at[0] / s + 1,) * 2

    return lax.scan(step, normal("last"), (normal("x", n), GAPS), reverse=True)[1]


def moving_average(n, s):
    z = normal("x", n + 1)
    return jnp.cumsum(z[1:] + s * z[:-1])


def twice(n, s):
    z = normal("x", n)
    return jnp.cumsum(z) + lax.cumsum(s * z, reverse=True)


def drifting(n, s):
    drift = normal("drift") + jnp.cumsum(jnp.append(0.0, s * normal("x", n - 1)))
    return jnp.cumsum(jnp.append(normal("first"), drift[:-1]))


# Each with the number of recurrences that are restated.
SERIES = {
    "cumsum": (SPELLINGS["walk"]["cumsum"], 1),
    "smooth": (SPELLINGS["smooth"]["cumsum"], 2),
    "trend": (SPELLINGS["trend"]["cumsum"], 2),
    "lags": (SPELLINGS["lags"]["scan"], 1),
    "season": (SPELLINGS["season"]["scan"], 1),
    "panel": (
        lambda n, s: lax.cumsum(s * normal("x", 3, n), 1, reverse=True).sum(0),
        1,
    ),
    "backwards": (backwards, 1),
    "drifting": (drifting, 2),
    "twice": (twice, 1),
    "moving average": (moving_average, 0),
    "kinked": (
        lambda n, s: jnp.cumsum(jnp.sqrt(jax.nn.relu(s - 1)) * normal("x", n)),
        0,
    ),
    "signed": (lambda n, s: jnp.cumsum(jnp.log(s) * normal("x", n)), 0),
    "shared": (lambda n, s: jnp.cumsum(normal("x") * GAPS), 0),
    "centred": (SPELLINGS["season"]["centred"], 0),
}


def states_of(series):
    reading = read(observed(series), (np.zeros(N),), {})
    model = reading.build()
    names = [name for name in model.latents if name != "scale"]
    return reading, Packing.of(model, names), find_states(model, names, least=4)


@pytest.mark.parametrize("name", SERIES)
def test_the_restated_model_is_the_model_at_the_latents(name):
    series, count = SERIES[name]
    reading, packing, states = states_of(series)
    assert len(states.chains if states else ()) == count
    if not states:
        return

    def restate(x):
        found = states.restate(reading.data, {"scale": 0.7, **packing.unpack(x)})
        latents = jnp.concatenate([found.values[x].ravel() for x in packing.names])
        wanted = states.model.deterministic["series"], reading.data, found.values
        both = [states.model.evaluate(*wanted, given) for given in (found.results, {})]
        return latents, (*both, found.log_jacobian)

    x = np.random.default_rng(0).normal(size=packing.size)
    matrix, (short, run, log_jacobian) = jax.jit(jax.jacfwd(restate, has_aux=True))(x)
    np.testing.assert_allclose(short, run, atol=1e-12)
    np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(matrix)[1], atol=1e-12)
    assert states.suits(reading.data)


def test_tied_times_leave_a_step_without_an_innovation():
    gaps = np.arange(N) % 3.0
    reading, _, states = states_of(lambda n, s: jnp.cumsum(s * gaps * normal("x", n)))
    assert not states.suits(reading.data)

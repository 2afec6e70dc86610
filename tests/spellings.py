"""Time series, each written in several ways. A spelling samples a series of length n.

Every spelling in a family gives that series the same distribution, given the scale.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import lax
from numpyro.contrib.control_flow import scan

MONTHS, LAGS = 12, np.array([0.5, 0.3, -0.2])
TRANSITION = np.array([[0.9, 0.2], [-0.1, 0.7]])


def normal(name, *shape):
    return numpyro.sample(name, dist.Normal().expand(shape).to_event())


def flat(name, *shape):
    return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), shape))


def draw(name, mean, scale, centred):
    if centred:
        return numpyro.sample(name, dist.Normal(mean, scale).to_event())
    return mean + scale * normal(name, *jnp.shape(mean))


def walk_by_factor(n, scale):
    x = flat("x", n)
    steps = jnp.diff(x, prepend=0.0)
    numpyro.factor("steps", dist.Normal(0, scale).log_prob(steps).sum())
    return x


def walk_by_scan(n, scale):
    return lax.scan(lambda x, z: (x + scale * z,) * 2, 0.0, normal("x", n))[1]


def smooth_by_scan(n, scale):
    def step(last, _):
        x = draw("x", 2 * last[0] - last[1], scale, True)
        return (x, last[0]), x

    return scan(step, (0.0, 0.0), None, length=n)[1]


def trend(centred):
    def series(n, scale):
        def step(state, _):
            mean = jnp.stack([state[0] + state[1], state[1]])
            state = draw("x", mean, scale * jnp.array([1.0, 0.1]), centred)
            return state, state[0]

        return scan(step, jnp.zeros(2), None, length=n)[1]

    return series


def trend_by_cumsum(n, scale):
    z = scale * normal("x", n, 2)
    slope = jnp.cumsum(jnp.append(0.0, 0.1 * z[:-1, 1]))
    return jnp.cumsum(slope + z[:, 0])


def autoregression(centred):
    def series(n, scale):
        def step(last, _):
            x = draw("x", LAGS @ last, scale, centred)
            return jnp.roll(last, 1).at[0].set(x), x

        return scan(step, jnp.zeros(len(LAGS)), None, length=n)[1]

    return series


def rotation(centred):
    def series(n, scale):
        def step(state, _):
            state = draw("x", TRANSITION @ state, scale, centred)
            return state, state[0]

        return scan(step, jnp.zeros(2), None, length=n)[1]

    return series


def state_space(n, scale):
    prior = dist.GaussianStateSpace(n, TRANSITION, scale_tril=scale * jnp.eye(2))
    return numpyro.sample("x", prior)[:, 0]


def seasonal(centred):
    """A level and a season, whose first values are standard normal."""

    def series(n, scale):
        def step(state, _):
            level = draw("level", state[0], scale, centred)
            season = draw("season", -state[1:].sum(), scale / 2, centred)
            state = jnp.concatenate([jnp.stack([level, season]), state[1:-1]])
            return state, level + season

        return scan(step, normal("first", MONTHS), None, length=n)[1]

    return series


SPELLINGS = {
    "walk": {
        "distribution": lambda n, s: numpyro.sample("x", dist.GaussianRandomWalk(s, n)),
        "factor": walk_by_factor,
        "cumsum": lambda n, s: jnp.cumsum(s * normal("x", n)),
        "scaled cumsum": lambda n, s: s * jnp.cumsum(normal("x", n)),
        "scan": walk_by_scan,
    },
    "smooth": {
        "centred": smooth_by_scan,
        "cumsum": lambda n, s: jnp.cumsum(jnp.cumsum(s * normal("x", n))),
    },
    "trend": {"centred": trend(True), "scan": trend(False), "cumsum": trend_by_cumsum},
    "lags": {"centred": autoregression(True), "scan": autoregression(False)},
    "rotation": {
        "centred": rotation(True),
        "scan": rotation(False),
        "distribution": state_space,
    },
    "season": {"centred": seasonal(True), "scan": seasonal(False)},
}


def observed(series, scale=None, counts=False):
    """The model of noisy observations of a series; a missing scale is learned."""

    def model(y):
        s = scale or numpyro.sample("scale", dist.HalfNormal(0.5))
        x = numpyro.deterministic("series", series(len(y), s))
        noise = dist.Poisson(jnp.exp(x)) if counts else dist.Normal(x, 0.5)
        numpyro.sample("y", noise, obs=y)

    return model

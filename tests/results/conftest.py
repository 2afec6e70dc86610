from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import cvi


def grouped_model(x, group, num_groups, y=None):
    slope = numpyro.sample("slope", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfNormal(2))
    numpyro.deterministic("variance", tau**2)
    with numpyro.plate("groups", num_groups):
        effect = numpyro.sample("effect", dist.Normal(0, tau))
    with numpyro.plate("rows", len(x)):
        mu = numpyro.deterministic("mu", slope * x + jnp.asarray(effect)[group])
        numpyro.sample("y", dist.Normal(mu, 0.5), obs=y)


@pytest.fixture(scope="session")
def fitted():
    def fitted(model, *args, options=None, **kwargs):
        method = cvi.CVI(model, progress_bar=False, **(options or {}))
        return method.run(jax.random.key(0), *args, **kwargs)

    return fitted


@pytest.fixture(scope="session")
def grouped(fitted):
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=60), np.arange(60) % 6
    y = 2 * x + np.array([-1, 0, 1, -2, 0.5, 3])[group] + rng.normal(0, 0.5, 60)
    fit = fitted(grouped_model, x, group, 6, y)
    return SimpleNamespace(model=grouped_model, fit=fit, x=x, group=group, y=y)


@pytest.fixture
def compilations():
    """A list that grows with each XLA compilation."""
    events = []

    def listen(event, duration, **kwargs):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)

"""The step on the host is the compiled one, and compiles only what reads the model."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cvi
from cvi.blocks.block import Inputs
from cvi.blocks.gaussian import Gaussian
from cvi.correct.joint.view import View
from cvi.devices.compile import jit
from cvi.devices.either import eigh, on_host, solve_lower
from cvi.engine.host import Hosted
from cvi.engine.update import Limits, move
from cvi.graph.primitives import nested
from cvi.infer.fitting import make_search
from cvi.infer.router import router
from cvi.plan.choose import Choices
from tests.engine.test_step import Target

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=(60, 2)), np.arange(60) % 6
COUNTS = RNG.poisson(np.exp(1 + RNG.normal(size=6)[GROUP]))

SKEWED = Target("z", 3, 2, 100, lambda z: jnp.sum(z - jnp.exp(z)) - z[0] * z[1] / 4)
MEASURE = jit(SKEWED.measure)


def moved(block, q, noise, limits):
    found = move(block, Inputs([], {}), {"z": q}, noise, limits)
    return *found[:-1], found.share()


COMPILED = jax.jit(lambda *args: moved(SKEWED, *args))


def poisson(x, y):
    w = numpyro.sample("w", dist.Normal(0, 3).expand([2]))
    numpyro.sample("y", dist.Poisson(jnp.exp(x @ w)), obs=y)


def grouped(group, y):
    sd = numpyro.sample("sd", dist.HalfNormal(1))
    u = numpyro.sample("u", dist.Normal(1, sd).expand([6]))
    numpyro.sample("y", dist.Poisson(jnp.exp(u[group])), obs=y)


def searched(model, *args):
    route = router(model, (args, {}))(Choices())
    search = make_search(route, np.random.default_rng(0), 100, 1.0)
    search.run(1, 1)
    return route.program, search


@settings(max_examples=25)
@given(st.integers(0, 1000), st.floats(0.01, 3), st.floats(1, 100), st.booleans())
def test_a_move_is_the_same_on_the_host_and_compiled(seed, scale, radius, averaging):
    q = Gaussian.around(2 * np.random.default_rng(seed).normal(size=3), scale)
    arguments = (
        q,
        SKEWED.noise(seed, averaging),
        Limits(1.0, radius, np.array(averaging)),
    )
    ours, theirs = moved(Hosted(SKEWED, MEASURE), *arguments), COMPILED(*arguments)
    for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert not isinstance(a, jax.Array)
        np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-8)


def test_the_host_gives_nan_where_jax_does():
    assert on_host() and not jax.jit(on_host)()
    assert np.isnan(eigh(np.full((3, 3), np.inf))[0]).all()
    assert not np.isfinite(solve_lower(np.zeros((2, 2)), np.eye(2))).all()


def test_no_program_of_the_step_holds_a_search():
    _, search = searched(grouped, GROUP, COUNTS)
    calls = search.first_calls(search.best.state.q)
    bodies = [program.trace(*args).jaxpr.eqns for program, args in calls]
    names = {eqn.primitive.name for body in bodies for eqn in nested(body)}
    assert len(calls) == 2 and not names & {"while", "eigh", "qr", "random_bits"}


def test_a_lone_field_reads_its_rows_once_in_a_step(monkeypatch):
    reads, measure = [], Hosted.measure
    monkeypatch.setattr(Hosted, "measure", lambda *x: reads.append(1) or measure(*x))
    y = np.random.default_rng(1).poisson(np.exp(X @ [0.3, -0.2]))
    fit = cvi.CVI(poisson, progress_bar=False).run(jax.random.key(0), X, y)
    assert 2 < fit.num_steps <= len(reads) <= fit.num_steps + 1


def test_a_probe_is_the_same_by_the_steps_program():
    program, search = searched(grouped, GROUP, COUNTS)
    noise = np.array([[-3.0], [0.0], [2.5]])
    ours, theirs = (
        View(maps, search.inputs, search.best.state.q).collapsed().evaluate(noise)
        for maps in (program.maps, replace(program.maps, measure=None))
    )
    for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-10)


def test_a_message_is_the_same_one_node_at_a_time(monkeypatch):
    program, search = searched(poisson, X, COUNTS)
    (block,), arguments = program.engine.blocks, (search.inputs, search.best.state.q)
    together = jax.jit(lambda *x: block.estimate(*x, None))(*arguments)
    monkeypatch.setattr("cvi.messages.quadrature.Likelihood.batch", 1)
    apart = jax.jit(lambda *x: block.estimate(*x, None))(*arguments)
    for a, b in zip(*map(jax.tree.leaves, (together, apart)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-10)

"""The step and its control, on densities whose best Gaussian is known."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cvi.blocks.block import Inputs, Messages
from cvi.blocks.gaussian import Gaussian, GaussianBlock, Whitened
from cvi.engine.host import compile_pass
from cvi.engine.search import Search
from cvi.engine.step import Engine
from cvi.engine.update import update

pytestmark = pytest.mark.usefixtures("x64")


@dataclass(frozen=True, eq=False)
class Target(GaussianBlock):
    density: Callable

    def log_density(self, inputs, q, z, others):
        return self.density(z)


def search(density, size, starts=1, frames=4, most=None, max_steps=500, if_rough=0):
    blocks = [Target("z", size, frames, 10_000, density)]
    rng, inputs = np.random.default_rng(0), Inputs([], {})
    engine = Engine.on_all_rows(blocks)
    found = Search(
        blocks, engine, compile_pass(engine), inputs, rng, max_steps, 1.0, False
    )
    found.run(starts, most or starts, if_rough)
    return found


def test_a_badly_scaled_gaussian_is_hit_exactly():
    rng = np.random.default_rng(1)
    root = np.logspace(-3, 3, 6)[:, None] * rng.normal(size=(6, 6))
    mean, whiten = 3 * root @ rng.normal(size=6), np.linalg.inv(root)
    best = search(lambda z: -jnp.sum((whiten @ (z - mean)) ** 2) / 2, 6, frames=1).best
    q = best.state.q["z"]
    white = whiten @ q.root
    assert best.converged and len(best.elbos) < 80
    np.testing.assert_allclose(whiten @ (q.mean - mean), 0, atol=1e-3)
    np.testing.assert_allclose(white @ white.T, np.eye(6), atol=1e-2)
    assert q.log_det == pytest.approx(np.linalg.slogdet(q.root)[1])


def wells(z):
    return jnp.sum(200 * jnp.cos(2 * np.pi * z) - 20 * (z - 0.3) ** 2)


def test_starts_go_on_until_two_agree_for_as_long_as_steps_are_left():
    ample, tight = (search(wells, 3, 2, most=60, max_steps=n) for n in (5000, 40))
    assert ample.confirmed() and 6 < len(ample.climbs) < 60
    assert tight.best.converged and not tight.confirmed() and len(tight.climbs) == 6


def test_only_a_rough_landscape_gets_further_starts():
    rough = search(wells, 1, 4, most=60, max_steps=5000, if_rough=16)
    smooth = search(lambda z: -z @ z, 1, 4, most=60, if_rough=16)
    assert len(rough.climbs) >= 16 and len(smooth.climbs) == 4


def test_averaging_removes_the_bias_of_fixed_radii():
    """For the density exp(z − eᶻ), the best Gaussian is N(−½, 1)."""
    q = search(lambda z: jnp.sum(z - jnp.exp(z)), 1, frames=2000).best.state.q["z"]
    assert q.mean.item() == pytest.approx(-0.5, abs=0.03)
    assert abs(q.root.item()) == pytest.approx(1, abs=0.03)


def test_starts_keep_the_higher_mode_and_report_its_rival():
    def density(z):
        return jnp.logaddexp(-8 * (z + 1.5) ** 2, 2 - 8 * (z - 3) ** 2).sum()

    found = search(density, 1, starts=8)
    assert found.best.state.q["z"].mean.item() == pytest.approx(3, abs=0.01)
    assert any(c.converged and found.apart(c, found.best) for c in found.climbs)


@settings(max_examples=10)
@given(st.integers(0, 1000), st.floats(0.01, 1))
def test_a_move_blends_natural_parameters_and_knows_its_kl(seed, rate):
    rng, block = np.random.default_rng(seed), Target("z", 3, 1, 1, jnp.sum)
    root = np.eye(3) + 0.2 * rng.normal(size=(3, 3))
    q = Gaussian(rng.normal(size=3), root, np.linalg.slogdet(root)[1])
    basis = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    gradient, curvature = rng.normal(size=3), rng.uniform(-5, 0.7, 3)
    eta = update(block.natural(q), Messages(Whitened(gradient, -curvature)), rate)
    moved = block.hold(q, basis, eta)

    axes = np.linalg.inv(root).T @ basis
    precision = np.linalg.inv(root @ root.T)
    target = precision - axes * curvature @ axes.T
    target_shift = target @ q.mean + axes @ gradient
    after = np.linalg.inv(moved.root @ moved.root.T)
    np.testing.assert_allclose(after, (1 - rate) * precision + rate * target, atol=1e-9)
    shift = (1 - rate) * precision @ q.mean + rate * target_shift
    np.testing.assert_allclose(after @ moved.mean, shift, atol=1e-9)
    assert block.step_kl(q, basis, eta) == pytest.approx(block.kl(moved, q))


def test_averaging_draws_are_standard_normal():
    draws = Target("z", 3, 20_000, 1, jnp.sum).noise(0, True).points
    np.testing.assert_allclose(np.cov(draws.T), np.eye(3), atol=0.02)
    np.testing.assert_allclose(np.mean(draws**4, axis=0), 3, atol=0.15)

"""The update, and the trust region and backtracking that keep it safe."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvi.blocks.block import Block, Estimate, Eta, Held, Inputs, Messages, Noise, Q
from cvi.devices.batching import select

MAX_TRIALS = 12  # By then the rate has been cut ten million times.
# An untested step leaves a stale share of the ELBO, off by the root of its distance.
UNTESTED = 1e-6


def update(eta: Eta, messages: Messages, rate: Array | float) -> Eta:
    """η ← (1 − ρ) η + ρ Σ messages, which is natural-gradient ascent on the ELBO."""

    def blend(eta: Array, total: Array) -> Array:
        rho = jnp.minimum(rate, messages.reach).astype(eta.dtype)
        return (1 - rho) * eta + rho * total

    return jax.tree.map(blend, eta, messages.total)


class Limits(NamedTuple):
    """What the controller allows one block's step."""

    rate: Array | float = 1.0
    radius: Array | float = 1e30  # The largest KL; finite, so the domain still binds.
    averaging: Array | bool = False  # If so, the step is not tested against the ELBO.
    untested: float = 1.0  # Nor is one within this share of a negligible step.


class Move(NamedTuple):
    """One block's step, and what the controller learns from it."""

    held: Held
    rate: Array
    radius: Array  # For the next step.
    limited: Array  # Whether the trust region, and not the ELBO, cut the step short.
    distance: Array  # Of a full step, from where this one began.
    remaining: Array  # The same from where it ended, if that is known.
    share: Callable[[], Array]  # Of the ELBO, which not every sweep needs.


def move(block: Block, inputs: Inputs, q: Q, noise: Noise, limits: Limits) -> Move:
    """Update one block, given all the others."""
    start = q[block.name]

    def estimate(held: Held) -> Estimate:
        return block.estimate(inputs, {**q, block.name: held}, noise)

    if block.guarded and (most := block.repeats(inputs)) > 1:
        return persist(block, jax.jit(estimate), start, limits, most)
    if block.guarded:
        return backtrack(block, jax.jit(estimate), start, limits)
    _, _, messages, distance = estimate(start)
    eta = update(block.natural(start), messages, limits.rate)
    held = block.hold(start, messages.frame, eta)

    def share() -> Array:
        return block.share(inputs, {**q, block.name: held}, noise)

    rate, radius = jnp.asarray(limits.rate), jnp.ones(())
    return Move(held, rate, radius, jnp.array(False), distance, distance, share)


def persist(
    block: Block,
    estimate: Callable[[Held], Estimate],
    start: Held,
    limits: Limits,
    most: int,
) -> Move:
    """Take up to `most` steps, for as long as the block is far from its optimum."""

    def step(held: Held) -> tuple:
        found = backtrack(block, estimate, held, limits._replace(untested=UNTESTED))
        return *found[:-1], found.share()

    def is_far(carry: tuple) -> Array:
        count, last = carry[0], Move(*carry[1])
        far = (last.remaining > block.roughness) & (last.rate > 0) & (limits.rate >= 1)
        return (count == 0) | (far & (count < most))

    _, *blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, start))
    first = jnp.array(0), (start, *blank)
    _, last = lax.while_loop(is_far, lambda x: (x[0] + 1, step(x[1][0])), first)
    return Move(*last)._replace(share=lambda: last[-1])


class Trial(NamedTuple):
    """The state of backtracking; the first trial is the starting point itself."""

    count: Array
    held: Held  # The next point to try or, when done, the result.
    rate: Array
    kl: Array
    here: Estimate
    there: Estimate
    done: Array


def backtrack(
    block: Block, estimate: Callable[[Held], Estimate], start: Held, limits: Limits
) -> Move:
    """Step inside the trust region, and back off until the ELBO does not fall.

    One loop makes every trial, so that a program holds the model only once.
    """

    none = jnp.zeros(())

    def attempt(t: Trial) -> Trial:
        first, there = t.count == 0, estimate(t.held)
        here = select(first, there, t.here)
        rounding = 50 * jnp.finfo(here.objective.dtype).eps * jnp.abs(here.objective)
        accepted = ~first & jnp.isfinite(there.distance)
        accepted &= there.objective >= here.objective - rounding
        failed = ~jnp.isfinite(here.distance) | (~accepted & (t.count >= MAX_TRIALS))
        shorter = t.rate * jnp.where(first, 1.0, jnp.where(t.count == 1, 0.5, 0.2))
        radius = jnp.where(first, limits.radius, t.kl / 2)
        rate, kl = fit_inside(block, start, here.messages, shorter, radius)
        # An averaging step is short, and a test on its own draws would bias it.
        # Nor is there any need to test a negligible step.
        negligible = here.distance < limits.untested * block.negligible
        done = first & (limits.averaging | negligible)
        eta = update(block.natural(start), here.messages, rate)
        held = block.hold(start, here.messages.frame, eta)
        result = Trial(t.count + 1, held, rate, kl, here, there, done)
        stay = t._replace(count=t.count + 1, here=here, done=jnp.array(True))
        result = select(accepted, stay._replace(there=there), result)
        return select(
            failed, stay._replace(held=start, rate=none, kl=none, there=here), result
        )

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(estimate, start))
    rate = jnp.asarray(limits.rate, float)
    first = Trial(jnp.array(0), start, rate, none, blank, blank, jnp.array(False))
    return conclusion(block, lax.while_loop(lambda t: ~t.done, attempt, first), limits)


def conclusion(block: Block, t: Trial, limits: Limits) -> Move:
    """The trust region grows eightfold past a step that needed no backtracking."""
    radius = jnp.maximum(jnp.where(t.count > 2, 2, 8) * t.kl, 1.0)
    limited = (t.count <= 2) & (t.rate < limits.rate) & (t.kl > limits.radius / 8)
    remaining = t.here.distance
    if not block.stochastic:
        # At a kink the gradient never vanishes, but the steps that the ELBO accepts do.
        cornered = (t.count > 3) & (t.there.distance < block.roughness)
        remaining = t.there.distance * jnp.where(cornered, t.rate**2, 1.0)
    share = jnp.where(jnp.isfinite(remaining), t.there.share, jnp.nan)
    return Move(
        t.held, t.rate, radius, limited, t.here.distance, remaining, lambda: share
    )


def fit_inside(
    block: Block, held: Held, messages: Messages, rate: Array, radius: Array
) -> tuple[Array, Array]:
    """Halve a rate until its step stays in the domain and the trust region."""

    def halve(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        eta = update(block.natural(held), messages, carry[0] / 2)
        return carry[0] / 2, block.step_kl(held, messages.frame, eta)

    def outside(carry: tuple[Array, Array]) -> Array:
        return ~(carry[1] <= radius) & (carry[0] > 1e-30)

    return lax.while_loop(outside, halve, (2 * rate, jnp.full_like(rate, jnp.nan)))

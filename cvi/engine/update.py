"""The update, and the trust region and backtracking that keep it safe."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from cvi.blocks.block import Block, Estimate, Eta, Held, Inputs, Messages, Noise, Q
from cvi.devices.either import blank, either, select, traced_once, while_loop, xp

MAX_TRIALS = 12  # By then the rate has been cut ten million times.
# An untested step leaves a stale share of the ELBO, off by the root of its distance.
UNTESTED = 1e-6
NOISE = 10.0  # The KL up to which a step may be all noise.


def update(eta: Eta, messages: Messages, rate: Array | float) -> Eta:
    """η ← (1 − ρ) η + ρ Σ messages, which is natural-gradient ascent on the ELBO."""

    def blend(eta: Array, total: Array) -> Array:
        rho = xp.minimum(rate, messages.reach).astype(eta.dtype)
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
    limited: Array  # Whether a bound, and not the ELBO, cut the step short.
    distance: Array  # Of a full step, from where this one began.
    remaining: Array  # The same from where it ended, if that is known.
    share: Callable[[], Array]  # Of the ELBO, which not every sweep needs.


def move(block: Block, inputs: Inputs, q: Q, noise: Noise, limits: Limits) -> Move:
    """Update one block, given all the others."""
    start = q[block.name]

    def estimate(held: Held) -> Estimate:
        return block.estimate(inputs, {**q, block.name: held}, noise)

    if block.guarded and (most := block.repeats(inputs)) > 1:
        return persist(block, traced_once(estimate), start, limits, most)
    if block.guarded:
        return backtrack(block, traced_once(estimate), start, limits)
    _, _, messages, distance = estimate(start)
    eta = update(block.natural(start), messages, limits.rate)
    held = block.hold(start, messages.frame, eta)

    def share() -> Array:
        return block.share(inputs, {**q, block.name: held}, noise)

    rate, radius = xp.asarray(limits.rate), xp.ones(())
    return Move(held, rate, radius, xp.array(False), distance, distance, share)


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

    def again(carry: tuple) -> tuple:
        last = Move(*step(carry[2]))
        far = (last.remaining > block.roughness) & (last.rate > 0) & (limits.rate >= 1)
        return carry[0] + 1, far & (carry[0] + 1 < most), last.held, (*last,)

    first = xp.array(0), xp.array(True), start, blank(step, start)
    last = while_loop(lambda carry: carry[1], again, first)[3]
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
    none, yes = xp.zeros(()), xp.array(True)

    def following(t: Trial, here: Estimate, there: Estimate) -> Trial:
        first = t.count == 0
        shorter = t.rate * select(first, 1.0, select(t.count == 1, 0.5, 0.2))
        radius = select(first, limits.radius, t.kl / 2)
        rate, kl = fit_inside(block, start, here.messages, shorter, radius)
        # An averaging step is short, and a test on its own draws would bias it.
        # Nor is there any need to test a negligible step.
        negligible = here.distance < limits.untested * block.negligible
        done = first & (limits.averaging | negligible)
        eta = update(block.natural(start), here.messages, rate)
        held = block.hold(start, here.messages.frame, eta)
        return Trial(t.count + 1, held, rate, kl, here, there, done)

    def attempt(t: Trial) -> Trial:
        there = estimate(t.held)
        here = select(t.count == 0, there, t.here)
        rounding = 50 * xp.finfo(here.objective.dtype).eps * xp.abs(here.objective)
        accepted = (t.count > 0) & xp.isfinite(there.distance)
        accepted &= there.objective >= here.objective - rounding
        failed = ~xp.isfinite(here.distance) | (~accepted & (t.count >= MAX_TRIALS))
        ended = t._replace(count=t.count + 1, here=here, there=there, done=yes)
        back = ended._replace(held=start, rate=none, kl=none, there=here)
        return either(
            accepted | failed,
            lambda: select(failed, back, ended),
            lambda: following(t, here, there),
        )

    unknown, rate = blank(estimate, start), xp.asarray(limits.rate, float)
    first = Trial(xp.array(0), start, rate, none, unknown, unknown, ~yes)
    return conclusion(block, while_loop(lambda t: ~t.done, attempt, first), limits)


def conclusion(block: Block, t: Trial, limits: Limits) -> Move:
    """The trust region grows eightfold past a step that needed no backtracking."""
    radius = xp.maximum(xp.where(t.count > 2, 2, 8) * t.kl, 1.0)
    # At the optimum, noise alone makes a small region cut every other step in half.
    short = t.rate < limits.rate / select(t.kl > NOISE, 1, 2)
    limited = (t.count <= 2) & short & (t.kl > limits.radius / 8)
    limited |= block.is_held_back(t.here.messages)
    remaining = t.here.distance
    if not block.stochastic:
        # At a kink the gradient never vanishes, but the steps that the ELBO accepts do.
        cornered = (t.count > 3) & (t.there.distance < block.roughness)
        remaining = t.there.distance * xp.where(cornered, t.rate**2, 1.0)
    share = xp.where(xp.isfinite(remaining), t.there.share, xp.nan)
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

    return while_loop(outside, halve, (2 * rate, xp.full_like(rate, xp.nan)))

"""The one update: η ← (1 − ρ) η + ρ Σ messages, for each block in turn."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvi.blocks.block import Block, Estimate, Inputs, Q
from cvi.devices.batching import select
from cvi.engine.control import Control, advance, begin, ceiling

MAX_TRIALS = 12


class State(NamedTuple):
    q: Q
    controls: Mapping[str, Control]


class Info(NamedTuple):
    shares: Array  # Of the ELBO, by block.
    rate: Array  # The smallest step size of any block.
    arrived: Array  # Whether every block is near its optimum, if not yet precise.
    converged: Array


class Search(NamedTuple):
    """A backtracking search; the first trial is the starting point itself."""

    trials: Array
    eta: Any  # The next point to try or, when done, the result.
    rate: Any
    kl: Any
    here: Estimate
    there: Estimate
    done: Array

    def limited(self, rate: Array, radius: Array) -> Array:
        """Whether the trust region, and not the ELBO, cut the step short of `rate`."""
        return (self.trials <= 2) & (self.rate < rate) & (self.kl > radius / 8)

    @property
    def radius(self) -> Array:
        """Of the next step's trust region."""
        return jnp.maximum(jnp.where(self.trials > 2, 2, 8) * self.kl, 1.0)


def init(blocks: Sequence[Block], q: Q) -> State:
    return State(q, {block.name: begin(block, q[block.name]) for block in blocks})


def step(
    blocks: Sequence[Block], inputs: Inputs, state: State, keys: Array, step_size: Any
) -> tuple[State, Info]:
    """Update every block once, with its own key and a rate of at most `step_size`."""
    q, controls, shares, rates = dict(state.q), {}, [], []
    for index, block in enumerate(blocks):
        control = state.controls[block.name]
        noise = block.draw(keys[index], control.count > 0)
        update = guarded_update if block.guarded else full_update
        rate = jnp.minimum(step_size, ceiling(control))
        result = update(block, inputs, q, noise, control, rate)
        q[block.name], controls[block.name], share, rate = result
        shares.append(share)
        rates.append(rate)
    settled = jnp.stack([control.settled > 0 for control in controls.values()])
    averaging = jnp.stack([control.count > 4 for control in controls.values()])
    arrived = jnp.all(settled | averaging)
    info = Info(jnp.stack(shares), jnp.min(jnp.stack(rates)), arrived, settled.all())
    return State(q, controls), info


def full_update(
    block: Block, inputs: Inputs, q: Q, noise: Any, control: Control, rate: Array
) -> tuple[Any, Control, Array, Array]:
    """Take the step as it comes."""
    estimate = block.estimate(inputs, q, noise)
    eta = block.move(q[block.name], estimate.direction, rate)
    control = advance(block, control, eta, estimate.distance, jnp.array(False))
    return eta, control, block.share(inputs, {**q, block.name: eta}, noise), rate


def guarded_update(
    block: Block, inputs: Inputs, q: Q, noise: Any, control: Control, rate: Array
) -> tuple[Any, Control, Array, Array]:
    """Step inside the trust region, and back off until the ELBO does not fall."""

    @jax.jit
    def estimate(eta: Any) -> Estimate:
        return block.estimate(inputs, {**q, block.name: eta}, noise)

    found = search(block, estimate, q[block.name], control, rate)
    limited = found.limited(rate, control.radius)
    distance = (found.here if block.stochastic else found.there).distance
    remaining = distance
    if not block.stochastic:
        # At a kink the gradient never vanishes, but the steps that the ELBO accepts do.
        cornered = (found.trials > 3) & (distance < block.roughness)
        remaining *= jnp.where(cornered, found.rate**2, 1.0)
    control = advance(
        block, control._replace(radius=found.radius), found.eta, remaining, limited
    )
    share = jnp.where(jnp.isfinite(distance), found.there.share, jnp.nan)
    return found.eta, control, share, found.rate


def search(
    block: Block,
    estimate: Callable[[Any], Estimate],
    start: Any,
    control: Control,
    rate: Array,
) -> Search:
    """Backtrack in a loop that holds `estimate`, and so the model, only once."""

    def attempt(s: Search) -> Search:
        first, there = s.trials == 0, estimate(s.eta)
        here = select(first, there, s.here)
        rounding = 50 * jnp.finfo(here.objective.dtype).eps * jnp.abs(here.objective)
        accepted = ~first & jnp.isfinite(there.distance)
        accepted &= there.objective >= here.objective - rounding
        failed = ~jnp.isfinite(here.distance) | (~accepted & (s.trials >= MAX_TRIALS))
        shorter = s.rate * jnp.where(first, 1.0, jnp.where(s.trials == 1, 0.5, 0.2))
        radius = jnp.where(first, control.radius, s.kl / 2)
        rate, kl = fit_inside(block, start, here.direction, shorter, radius)
        # An averaging step is short, and a test on its own draws would bias it.
        # Nor is there any need to test a step that is within tolerance.
        done = first & ((control.count > 0) | (here.distance < block.tolerance))
        eta = block.move(start, here.direction, rate)
        result = Search(s.trials + 1, eta, rate, kl, here, there, done)
        stay = s._replace(trials=s.trials + 1, here=here, done=jnp.array(True))
        result = select(accepted, stay._replace(there=there), result)
        return select(
            failed, stay._replace(eta=start, rate=0.0, kl=0.0, there=here), result
        )

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(estimate, start))
    first = Search(jnp.array(0), start, rate, 0 * rate, blank, blank, jnp.array(False))
    return lax.while_loop(lambda s: ~s.done, attempt, first)


def fit_inside(
    block: Block, eta: Any, direction: Any, rate: Array, radius: Array
) -> tuple[Array, Array]:
    """Halve a rate until its step stays in the domain and the trust region."""

    def halve(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return carry[0] / 2, block.step_kl(eta, direction, carry[0] / 2)

    def outside(carry: tuple[Array, Array]) -> Array:
        return ~(carry[1] <= radius) & (carry[0] > 1e-30)

    return lax.while_loop(outside, halve, (2 * rate, jnp.full_like(rate, jnp.nan)))

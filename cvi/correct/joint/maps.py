"""The compiled programs that the correction needs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from cachetools import LRUCache
from jax import Array
from jax.stages import Wrapped

from cvi.blocks.block import Inputs, Q
from cvi.blocks.conditional import is_on_host
from cvi.blocks.joint import Joint
from cvi.blocks.summary import concentrate, log_fitted, summarise
from cvi.correct.exchange import sums
from cvi.correct.joint.frozen import stake
from cvi.correct.joint.hops import pin_modes
from cvi.correct.joint.probe import HostProbe, complete, probe
from cvi.correct.joint.profile import profile
from cvi.correct.joint.transport import (
    lone_gaussian,
    position,
    rounding,
    transport,
    tried,
    unplace,
)
from cvi.correct.walk import Passage, Walk, transitions
from cvi.devices.arrays import Tree
from cvi.devices.batching import batch_size, batched
from cvi.devices.compile import FEW, MANY, jit
from cvi.devices.sharded import is_sharded
from cvi.graph.analyse.cost import cost, is_bounded
from cvi.graph.analyse.hoist import hoist

SOLVER_REACH = 15.0  # Sds of q. Further out, an adaptive solver may hardly end.
BATCHES = 12  # Of points that a fit weighs or scans, as a rule.


def to_device(tree: Tree) -> Tree:
    return jax.device_put(tree, may_alias=True)


@dataclass(frozen=True, eq=False)
class Maps:
    """Each takes the inputs and q first, and is compiled when it is first needed."""

    joint: Joint
    compile: Callable[..., Any] = jit
    put: Callable[[Tree], Tree] = to_device
    measure: Wrapped | None = None  # The step's program for the field, if it has one.
    threaded: bool = False  # Whether two threads may share its calls.
    # For q's own map and a frozen one; and again, with cells of a few sizes.
    gradients: LRUCache = field(default_factory=lambda: LRUCache(8))

    @cached_property
    def work(self) -> float:
        """Of the model's density."""
        joint = self.joint
        return cost([f.log_prob for f in joint.model.factors_of(joint.sites)]).work

    @cached_property
    def reach(self) -> float:
        """The sds of q up to which it is weighed."""
        rows = [factor.log_prob for factor in self.joint.model.factors.values()]
        return np.inf if is_bounded(rows) else SOLVER_REACH

    def over_points(self, function: Callable[..., Any], calls: float) -> Wrapped:
        def program(inputs: Inputs, q: Q, fixed: Tree, points: Array) -> Tree:
            one = partial(function, inputs, q, fixed)
            return batched(one, points, batch_size(self.joint.cost.width / 4))

        return self.compile(program, calls if self.reach == np.inf else 100 * calls)

    @cached_property
    def evaluate(self) -> Wrapped:
        return self.over_points(partial(transport, self.joint, False), BATCHES)

    @cached_property
    def tried(self) -> Wrapped:
        return self.over_points(partial(tried, self.joint), MANY)

    @cached_property
    def unplace(self) -> Wrapped:
        return self.over_points(partial(unplace, self.joint), 0)

    @cached_property
    def rounding(self) -> Wrapped:
        return self.compile(partial(rounding, self.joint), 1)

    def for_chains(self, *arguments: Tree) -> tuple[Wrapped, Wrapped]:
        """A program for what all gradients share, and a walk that takes it."""
        leaves, tree = jax.tree.flatten(arguments)
        if (key := (tree, tuple(map(np.shape, leaves)))) in self.gradients:
            return self.gradients[key]
        joint = self.joint
        one = jax.value_and_grad(partial(transport, joint, True), 3, has_aux=True)
        before, after = lambda *_: [], lambda i, q, fixed, _, x: one(i, q, fixed, x)
        if joint.field and not any(map(is_sharded, arguments[0].data)):
            before, after = hoist(one, *arguments)

        def follow(inputs: Inputs, q: Q, shared: tuple, walk: Walk) -> Passage:
            *fixed, (mean, root, log_det) = shared

            def at(noise: Array) -> Tree:
                point = noise.at[: len(mean)].set(mean + root @ noise[: len(mean)])
                (density, values), slopes = after(inputs, q, *fixed, point)
                slopes = slopes.at[: len(mean)].set(slopes[: len(mean)] @ root)
                return (density + log_det, values), slopes

            # Long rows go one chain at a time, and so stay in the processor's cache.
            batch = batch_size(joint.cost.width * (1 / 4 if is_on_host(inputs) else 4))
            return transitions(partial(batched, at, batch=batch), len(mean), walk)

        both = self.compile(before, 1), self.compile(follow, np.inf)
        return self.gradients.setdefault(
            key, both
        )  # Another thread may have been first.

    @cached_property
    def probe(self) -> Any:
        if self.measure:
            rest = self.compile(partial(complete, self.joint), BATCHES)
            return HostProbe(self.joint, self.measure, rest)

        def one(inputs: Inputs, q: Q, _: None, theta: Array) -> Tree:
            return probe(self.joint, inputs, q, theta)

        return self.over_points(one, BATCHES)

    @cached_property
    def place(self) -> Wrapped:
        def one(inputs: Inputs, q: Q, _: None, theta: Array) -> Tree:
            values = self.joint.place(inputs, q, theta).values
            return {name: values[name] for name in self.joint.outer.names}

        return self.over_points(one, 0)

    @cached_property
    def centre(self) -> Wrapped:
        return self.compile(partial(lone_gaussian, self.joint), 1)

    @cached_property
    def stake(self) -> Wrapped:
        return self.compile(partial(stake, self.joint), BATCHES)

    @cached_property
    def summarise(self) -> Wrapped:
        return self.compile(partial(summarise, self.joint), 0)

    @cached_property
    def concentrate(self) -> Wrapped:
        return self.compile(partial(concentrate, self.joint), 0)

    @cached_property
    def log_fitted(self) -> Wrapped:
        def one(inputs: Inputs, q: Q, _: None, theta: Array) -> Array:
            return log_fitted(self.joint, inputs, q, theta)

        return self.over_points(one, 0)

    @cached_property
    def sums(self) -> Wrapped:
        return self.compile(partial(sums, self.joint), FEW)

    @cached_property
    def slope(self) -> Wrapped:
        """The log density of one dense θ, with its gradient."""

        def density(inputs: Inputs, q: Q, theta: Array) -> Array:
            return self.joint.search_density(inputs, q, self.joint.point(theta, {}))

        return jit(jax.value_and_grad(density, 2), 10 * MANY)

    @cached_property
    def position(self) -> Wrapped:
        return self.compile(partial(position, self.joint), 0)

    @cached_property
    def pin_modes(self) -> Wrapped:
        return self.compile(partial(pin_modes, self.joint), 1)

    @cached_property
    def profile(self) -> Wrapped:
        return self.compile(partial(profile, self.joint), BATCHES)

"""The compiled programs that the correction needs, and the spaces that they make."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from cachetools import LRUCache
from jax import Array
from jax.stages import Wrapped

from cvi.blocks.block import Inputs, Q
from cvi.blocks.conditional import FIELD
from cvi.blocks.gaussian import Gaussian
from cvi.blocks.joint import OUTER, Joint
from cvi.blocks.summary import concentrate, log_fitted, places, summarise
from cvi.correct.chains import with_walk
from cvi.correct.joint.frozen import PROBES, Frozen, Stake, freeze, stake
from cvi.correct.joint.probe import probe
from cvi.correct.joint.profile import profile
from cvi.correct.joint.transport import (
    firm,
    lone_gaussian,
    rounding,
    transport,
    tried,
    unplace,
)
from cvi.correct.space import Draws, Points, Space, join_draws, log_normal
from cvi.correct.walk import Passage, Walk, transitions
from cvi.devices.arrays import Tree
from cvi.devices.batching import batch_size, batched
from cvi.devices.compile import jit
from cvi.devices.sharded import fetch, is_sharded
from cvi.graph.analyse.cost import cost, is_bounded
from cvi.graph.analyse.hoist import hoist

MAX_BATCH = 512  # Points in one call, beyond which its overhead no longer counts.
SOLVER_REACH = 15.0  # Sds of q. Further out, an adaptive solver may hardly end.
GRADIENT = 3  # The work of a gradient, in evaluations.
FEW = 0.01  # Calls of a program, relative to those of the step.
# A frozen map's squared distance from q's own, in sds, that chains hardly feel.
MAX_MISFIT = 1.0


def to_device(tree: Tree) -> Tree:
    return jax.device_put(tree, may_alias=True)


@dataclass(frozen=True, eq=False)
class Maps:
    """Each takes the inputs and q first, and is compiled when it is first needed."""

    joint: Joint
    compile: Callable[..., Any] = jit
    put: Callable[[Tree], Tree] = to_device
    probing: float | None = None  # The work to optimise `probe` for.
    # One for q's own map, and one for a frozen map.
    gradients: LRUCache = field(default_factory=lambda: LRUCache(2))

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

    def over_points(self, function: Callable[..., Any], work: float) -> Wrapped:
        def program(inputs: Inputs, q: Q, fixed: Tree, points: Array) -> Tree:
            one = partial(function, inputs, q, fixed)
            return batched(one, points, batch_size(self.joint.cost.width / 4))

        return self.compile(program, work)

    @cached_property
    def evaluate(self) -> Wrapped:
        return self.over_points(
            partial(transport, self.joint, False), self.joint.cost.work
        )

    @cached_property
    def tried(self) -> Wrapped:
        return self.over_points(partial(tried, self.joint), self.joint.cost.work)

    @cached_property
    def unplace(self) -> Wrapped:
        return self.over_points(partial(unplace, self.joint), 0)

    @cached_property
    def rounding(self) -> Wrapped:
        return self.over_points(
            partial(rounding, self.joint), FEW * self.joint.cost.work
        )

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
            batch = batch_size(
                joint.cost.width
                * (
                    1 / 4
                    if inputs.layout.get(FIELD) and inputs.layout[FIELD].on_host
                    else 4
                )
            )
            return transitions(partial(batched, at, batch=batch), len(mean), walk)

        both = self.compile(before, FEW * joint.cost.work), self.compile(follow, np.inf)
        return self.gradients.setdefault(
            key, both
        )  # Another thread may have been first.

    @cached_property
    def probe(self) -> Wrapped:
        def one(inputs: Inputs, q: Q, _: None, theta: Array) -> Tree:
            return probe(self.joint, inputs, q, theta)

        return self.over_points(one, self.probing or self.joint.work)

    @cached_property
    def place(self) -> Wrapped:
        def one(inputs: Inputs, q: Q, _: None, theta: Array) -> Tree:
            values = self.joint.place(inputs, q, theta).values
            return {name: values[name] for name in self.joint.outer.names}

        return self.over_points(one, 0)

    @cached_property
    def centre(self) -> Wrapped:
        return self.compile(
            partial(lone_gaussian, self.joint), FEW * self.joint.cost.work
        )

    @cached_property
    def stake(self) -> Wrapped:
        return self.compile(partial(stake, self.joint), FEW * self.joint.cost.work)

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
    def profile(self) -> Wrapped:
        return self.compile(partial(profile, self.joint), self.work)


@dataclass(frozen=True)
class View:
    """One fitted q, through its maps."""

    maps: Maps
    inputs: Inputs
    q: Q
    frozen: Frozen | None = None  # In place of q's own map, which is then not used.

    @cached_property
    def outer(self) -> Gaussian:
        """q(θ) or, if family blocks hold some of θ, the Gaussian with its moments."""
        if self.maps.joint.members:
            return jax.device_get(self.maps.summarise(self.inputs, self.q))
        blank = Gaussian(np.zeros(0), np.zeros((0, 0)), 0.0)
        return jax.device_get(self.q.get(OUTER, blank))

    @property
    def lossless(self) -> bool:
        """If not, q lacks couplings, and only draws can show what that costs."""
        return FIELD not in self.inputs.layout or self.inputs.layout[FIELD].lossless

    def moved_to(self, theta: np.ndarray, scale: float) -> Q:
        """A start at θ, with so small an sd."""
        joint, q = self.maps.joint, dict(self.q)
        if joint.members:
            q |= jax.device_get(self.maps.concentrate(self.inputs, self.q, theta))
        if joint.dense.size:
            mean = theta[places(joint, joint.dense.names)]
            q[OUTER] = Gaussian.around(mean, scale)
        return q

    def log_fitted(self, noise: np.ndarray) -> np.ndarray:
        """The density of q itself in noise space."""
        if not self.maps.joint.members:
            return log_normal(noise)
        size = self.maps.joint.outer.size
        theta = self.point(noise[:, :size])
        density = self.call(self.maps.log_fitted, theta, MAX_BATCH) + self.outer.log_det
        return density + log_normal(noise[:, size:])

    @cached_property
    def resident(self) -> tuple[Inputs, Q]:
        """On the device, since chains make thousands of calls."""
        if any(map(is_sharded, self.inputs.data)):
            return self.inputs, self.q
        return self.maps.put((self.inputs, self.q))

    @cached_property
    def centre(self) -> Frozen:
        """The field of a model without θ."""
        return self.maps.centre(self.inputs, self.q)

    @property
    def fixed(self) -> Frozen | None:
        return self.frozen if self.maps.joint.outer.size else self.centre

    @cached_property
    def work(self) -> float:
        """Of one point. q's own map builds and factorises the field at each θ."""
        joint, work = self.maps.joint, self.maps.work
        if self.frozen:
            stored = sum(map(np.size, jax.tree.leaves(self.frozen)))
            return work + stored / 2 + 100 * self.frozen.mean.size
        if not joint.field:
            return work
        solve = self.inputs.layout[FIELD].cost
        if joint.outer.size:
            return 3 * work + solve / 2 + 100 * joint.field.packing.size
        return work + solve / joint.field.packing.size + 100 * joint.field.packing.size

    @cached_property
    def probes(self) -> np.ndarray:
        assert self.maps.joint.field
        size = self.maps.joint.field.packing.size
        return np.random.default_rng(0).standard_normal((PROBES, size))

    def stake(self, theta: np.ndarray, other: np.ndarray) -> Stake:
        return self.maps.stake(*self.resident, theta, self.probes, other)

    @cached_property
    def middle(self) -> Stake:
        return self.stake(self.outer.mean, self.probes[0])

    @cached_property
    def freezing(self) -> tuple["View", float]:
        """The same q through a frozen map, and that map's misfit."""
        if self.frozen or not (self.maps.joint.field and self.maps.joint.outer.size):
            return self, 0.0
        frozen, misfit = freeze(self.stake, self.middle, self.outer)
        return replace(self, frozen=jax.device_put(frozen)), misfit

    def for_chains(self, affordable: bool) -> "View":
        """The frozen map, unless q's own is far better, and can be differentiated."""
        cheap, misfit = self.freezing
        if cheap is self or not (
            affordable and self.inputs.layout[FIELD].differentiable
        ):
            return cheap
        if misfit < MAX_MISFIT and cheap.frozen and not cheap.frozen.has_funnel:
            return cheap
        # Chains need a q that is proper at every θ.
        pseudo = map(firm, fetch(self.q[FIELD]), fetch(self.middle.predictors))
        return replace(self, q={**self.q, FIELD: list(pseudo)})

    def point(self, noise: np.ndarray) -> np.ndarray:
        """Turn the leading noise into θ."""
        mean, root, _ = self.outer
        theta = mean + noise[:, : len(mean)] @ root.T
        return np.hstack([theta, noise[:, len(mean) :]])

    def call(
        self, program: Wrapped, points: np.ndarray, batch: int, fixed: Tree = None
    ) -> Tree:
        """Evaluate any number of points in batches of one shape."""
        if len(points) == batch:
            return jax.tree.map(np.asarray, program(*self.resident, fixed, points))
        padded = np.resize(points, (-(-len(points) // batch), batch, points.shape[1]))
        found = join_draws([self.call(program, x, batch, fixed) for x in padded])
        return jax.tree.map(lambda x: x[: len(points)], found)

    def is_lost(self, points: np.ndarray) -> np.ndarray:
        """Whether rounding may move the density by a nat. A missing u is zero."""
        points = np.pad(points, [(0, 0), (0, self.whole().size - points.shape[1])])
        return self.call(self.maps.rounding, points, 1, self.fixed) > 1

    def noise_is_lost(self, noise: np.ndarray) -> np.ndarray:
        return self.is_lost(self.point(noise))

    def whole(self) -> Space:
        """Of θ and the field together."""
        joint, inner = self.maps.joint, self.maps.joint.field
        size = joint.outer.size + (inner.packing.size if inner else 0)
        rough = size if inner and inner.likelihoods else joint.outer.size
        batch = batch_of(max(joint.cost.width / 4, self.work / 200), MAX_BATCH)

        def evaluate(noise: np.ndarray) -> Points:
            far = np.abs(noise).max(axis=1, initial=0) > self.maps.reach
            points = self.point(np.where(far[:, None], 0, noise))
            density, values = self.call(self.maps.evaluate, points, batch, self.fixed)
            density = np.where(far, -np.inf, density + self.outer.log_det)
            return Points(noise, density, values)

        heavy, lost = joint.outer.size, self.noise_is_lost
        return Space(
            size,
            rough,
            self.work,
            batch,
            evaluate,
            heavy,
            is_lost=lost,
            log_fitted=self.log_fitted,
        )

    def with_gradients(self) -> Space:
        space, arguments = self.whole(), (*self.resident, self.fixed)
        before, program = self.maps.for_chains(*arguments, np.zeros(space.size))
        shared = self.fixed, before(*arguments), jax.device_put(self.outer)

        def follow(walk: Walk) -> Passage:
            return jax.tree.map(np.asarray, program(*self.resident, shared, walk))

        return with_walk(replace(space, work=GRADIENT * self.work), follow)

    def collapsed(self) -> Space:
        """Of θ alone, with the field integrated out; `extra` is each `Probe`."""
        joint, size = self.maps.joint, self.maps.joint.outer.size
        # The host takes one matrix at a time, and a batch waits for its slowest point.
        most = 16 if size and not self.inputs.layout[FIELD].on_host else 1
        batch = batch_of(max(joint.cost.width, 2 * joint.evaluations), most)

        def evaluate(noise: np.ndarray) -> Points:
            found = self.call(self.maps.probe, self.point(noise), batch)
            gap = found.tilt.gap if found.tilt else 0
            density = found.bound + gap + self.outer.log_det
            return Points(noise, density, found.values, found)

        work = joint.work + self.inputs.layout[FIELD].cost / 4
        return Space(
            size,
            size,
            work,
            batch,
            evaluate,
            is_lost=self.noise_is_lost,
            log_fitted=self.log_fitted,
        )

    def outer_values(self, noise: np.ndarray) -> Draws:
        return self.call(self.maps.place, self.point(noise), MAX_BATCH)


def batch_of(width: float, most: int) -> int:
    """A power of two."""
    return min(2 ** int(np.log2(batch_size(width))), most)

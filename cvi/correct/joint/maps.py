"""The compiled programs that the correction needs, and the spaces that they make."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.stages import Wrapped

from cvi.blocks.block import Inputs, Q
from cvi.blocks.conditional import FIELD
from cvi.blocks.gaussian import Gaussian
from cvi.blocks.joint import OUTER, Joint
from cvi.blocks.summary import concentrate, log_fitted, places, summarise
from cvi.correct.correction import CHAINS
from cvi.correct.joint.probe import probe
from cvi.correct.joint.profile import profile
from cvi.correct.joint.transport import Centre, centre, firm, rounding, transport
from cvi.correct.space import Draws, Points, Space, join_draws, log_normal
from cvi.devices.arrays import Tree
from cvi.devices.batching import batch_size, batched
from cvi.devices.compile import jit
from cvi.devices.sharded import fetch, is_sharded
from cvi.graph.analyse.cost import cost, is_bounded
from cvi.graph.analyse.hoist import hoist

MAX_BATCH = 512  # Points in one call, beyond which its overhead no longer counts.
SOLVER_REACH = 15.0  # Sds of q. Further out, an adaptive solver may hardly end.
GRADIENT = 3  # The work of a gradient, in evaluations.
FEW, MANY = 0.01, 10  # Calls of a program, relative to those of the step.


def to_device(tree: Tree) -> Tree:
    return jax.device_put(tree, may_alias=True)


@dataclass(frozen=True, eq=False)
class Maps:
    """Each takes the inputs and q first, and is compiled when it is first needed."""

    joint: Joint
    compile: Callable[..., Any] = jit
    put: Callable[[Tree], Tree] = to_device
    probing: float | None = None  # The work to optimise `probe` for.
    gradients: dict = field(default_factory=dict)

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
    def rounding(self) -> Wrapped:
        return self.over_points(
            partial(rounding, self.joint), FEW * self.joint.cost.work
        )

    def differentiate(self, *arguments: Tree) -> tuple[Wrapped, Wrapped]:
        """A program for what all gradients share, and one that takes it as `fixed`."""
        leaves, tree = jax.tree.flatten(arguments)
        if (key := (tree, tuple(map(np.shape, leaves)))) not in self.gradients:
            one = jax.value_and_grad(
                partial(transport, self.joint, True), 3, has_aux=True
            )
            before, after = lambda *_: [], lambda i, q, fixed, _, x: one(i, q, fixed, x)
            if self.joint.field and not any(map(is_sharded, arguments[0].data)):
                before, after = hoist(one, *arguments)
            self.gradients.clear()
            self.gradients[key] = (
                self.compile(before, FEW * self.joint.cost.work),
                self.over_points(
                    lambda inputs, q, fixed, x: after(inputs, q, *fixed, x),
                    MANY * self.joint.cost.work,
                ),
            )
        return self.gradients[key]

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
        return self.compile(partial(centre, self.joint), FEW * self.joint.cost.work)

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

    @cached_property
    def outer(self) -> Gaussian:
        """q(θ) or, if family blocks hold some of θ, the Gaussian with its moments."""
        if self.maps.joint.members:
            return jax.device_get(self.maps.summarise(self.inputs, self.q))
        blank = Gaussian(np.zeros(0), np.zeros((0, 0)), 0.0)
        return jax.device_get(self.q.get(OUTER, blank))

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
    def centre(self) -> Centre:
        return self.maps.centre(self.inputs, self.q, self.outer.mean)

    @property
    def fixed(self) -> Centre | None:
        return (
            None if self.maps.joint.outer.size else self.centre._replace(predictors=())
        )

    @cached_property
    def work(self) -> float:
        """Of one point. With θ, the field is built and factorised at each."""
        joint, work = self.maps.joint, self.maps.work
        if not joint.field:
            return work
        solve = self.inputs.layout[FIELD].cost
        if joint.outer.size:
            return 3 * work + solve / 2 + 100 * joint.field.packing.size
        return work + solve / joint.field.packing.size + 100 * joint.field.packing.size

    def firm(self) -> "View":
        """A q that is proper at every θ, as chains need."""
        if not self.maps.joint.outer.size or FIELD not in self.q:
            return self
        pseudo = fetch(self.q[FIELD])
        if all(np.all(t.precision >= 0) for t in pseudo):
            return self
        pseudo = list(map(firm, pseudo, fetch(self.centre.predictors)))
        return replace(self, q={**self.q, FIELD: pseudo})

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
        (_, root, log_det), space = self.outer, self.whole()
        arguments = *self.resident, self.fixed
        before, program = self.maps.differentiate(*arguments, np.zeros(space.size))
        fixed = self.fixed, before(*arguments)

        def evaluate(noise: np.ndarray) -> Points:
            found = self.call(program, self.point(noise), CHAINS, fixed)
            (density, values), slopes = found[0], found[1].copy()
            slopes[:, : len(root)] = slopes[:, : len(root)] @ root
            return Points(noise, density + log_det, values, slopes)

        work = GRADIENT * self.work
        return replace(space, work=work, batch=CHAINS, evaluate=evaluate)

    def collapsed(self) -> Space:
        """Of θ alone, with the field integrated out; `extra` is each `Probe`."""
        joint, size = self.maps.joint, self.maps.joint.outer.size
        batch = batch_of(
            max(joint.cost.width, 2 * joint.evaluations), 16 if size else 1
        )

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

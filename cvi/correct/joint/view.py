"""One fitted q, and the spaces that the compiled maps make of it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import numpy as np
from jax.stages import Wrapped

from cvi.blocks.block import Inputs, Q
from cvi.blocks.conditional import FIELD
from cvi.blocks.gaussian import Gaussian
from cvi.blocks.joint import OUTER
from cvi.blocks.summary import places
from cvi.correct.cells import CELL, Cell
from cvi.correct.chains import with_walk
from cvi.correct.exchange import Sums
from cvi.correct.joint.frozen import PROBES, Frozen, Stake, freeze
from cvi.correct.joint.hops import HOPS, Hops
from cvi.correct.joint.maps import Maps
from cvi.correct.joint.transport import (
    firm,
    is_infirm,
)
from cvi.correct.labelling import Pivot, Relabelling, fold
from cvi.correct.space import Draws, Points, Space, join_draws, log_normal
from cvi.correct.walk import Passage, Walk
from cvi.devices.arrays import Tree
from cvi.devices.batching import batch_size
from cvi.devices.sharded import fetch, is_sharded

MAX_BATCH = 512  # Points in one call, beyond which its overhead no longer counts.
MODE_DRAWS = 256  # Their range, near ±2.8 sds, marks out a mode.
GRADIENT = 3  # The work of a gradient, in evaluations.
# A frozen map's squared distance from q's own, in sds, that chains hardly feel.
MAX_MISFIT = 1.0
LIGHT = 5e4  # With less work in q's own map, a frozen one would not repay its fit.


@dataclass(frozen=True)
class View:
    """One fitted q, through its maps."""

    maps: Maps
    inputs: Inputs
    q: Q
    frozen: Frozen | None = None  # In place of q's own map, which is then not used.
    relabellings: tuple[Relabelling, ...] = ()
    pivots: tuple[Pivot, ...] = ()  # Of those that have exchangeable components.
    cell: Cell | None = None  # Of several modes, the share of this one.
    hops: Hops | None = None  # To the other modes of single groups.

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
        extras = {CELL: self.cell, HOPS: self.hops}
        q = {**self.q, **{name: x for name, x in extras.items() if x}}
        if any(map(is_sharded, self.inputs.data)):
            return self.inputs, q
        return self.maps.put((self.inputs, q))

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
        if self.work < LIGHT and not any(map(is_infirm, self.q.get(FIELD, ()))):
            return self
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
        space = self.whole()
        points = np.pad(points, [(0, 0), (0, space.size - points.shape[1])])
        _, values = self.call(self.maps.evaluate, points, space.batch, self.fixed)
        rows = ({n: x[i] for n, x in values.items()} for i in range(len(points)))
        return np.array(
            [float(self.maps.rounding(*self.resident, x)) > 1 for x in rows]
        )

    def noise_is_lost(self, noise: np.ndarray) -> np.ndarray:
        return self.is_lost(self.point(noise))

    def whole(self) -> Space:
        """Of θ and the field together."""
        joint, inner = self.maps.joint, self.maps.joint.field
        size = joint.outer.size + (inner.packing.size if inner else 0)
        rough = size if inner and inner.likelihoods else joint.outer.size
        # However wide, cheap points share a call, which pays to allocate its arrays.
        width = min(joint.cost.width / 4, self.work / 20)
        batch = batch_of(max(width, self.work / 200), MAX_BATCH)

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
            labels=tuple(joint.labels),
            fold=partial(fold, self.pivots) if self.pivots else None,
            threaded=self.maps.threaded,
        ).in_one_labelling()

    def with_gradients(self) -> Space:
        space, arguments = self.whole(), (*self.resident, self.fixed)
        before, program = self.maps.for_chains(*arguments, np.zeros(space.size))
        shared = self.fixed, before(*arguments), jax.device_put(self.outer)

        def follow(walk: Walk) -> Passage:
            return jax.tree.map(np.asarray, program(*self.resident, shared, walk))

        space = with_walk(replace(space, work=GRADIENT * self.work), follow)
        return space.in_one_labelling()

    def collapsed(self) -> Space:
        """Of θ alone, with the field integrated out; `extra` is each `Probe`."""
        joint, size = self.maps.joint, self.maps.joint.outer.size
        # The host takes one matrix at a time, and a batch waits for its slowest point.
        alone = self.maps.measure or self.inputs.layout[FIELD].on_host
        most = 16 if size and not alone else 1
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

    def sums(self, draws: Draws) -> Sums:
        """The model's own density at the first of some draws."""
        first = {name: x[0] for name, x in draws.items()}
        return Sums(*fetch(self.maps.sums(*self.resident, first)))

    def draws(self, rng: np.random.Generator, n: int) -> Draws:
        """Of q."""
        space = self.whole()
        return space.evaluate(rng.standard_normal((n, space.size))).values

    def labelled(
        self, relabellings: tuple[Relabelling, ...], rng: np.random.Generator
    ) -> "View":
        """Keep to the labelling that q lies in."""
        exchangeable = [x for x in relabellings if x.count > 1]
        draws = self.draws(rng, MODE_DRAWS) if exchangeable else {}
        pivots = tuple(Pivot.of(x, draws) for x in exchangeable)
        return replace(self, relabellings=relabellings, pivots=pivots)

    def outer_values(self, noise: np.ndarray) -> Draws:
        return self.call(self.maps.place, self.point(noise), MAX_BATCH)


def batch_of(width: float, most: int) -> int:
    """A power of two."""
    return min(2 ** int(np.log2(batch_size(width))), most)

"""A costly density of up to three numbers, known on a grid and interpolated between.

The field of a large model is integrated out at each node. Draws of θ then cost nothing.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.interpolate import NdBSpline, make_interp_spline
from scipy.ndimage import binary_dilation
from scipy.special import softmax

from cvi.correct.space import Points, Space, Watch, join_draws, log_normal
from cvi.correct.weights import Sample
from cvi.posterior.particles import resample

MAX_SIZE = 3  # A first grid has 9 nodes on each axis, so a fourth would make 6,561.
STRETCH = 0.3  # Node v lies at sinh(a v) / a, so tails take few nodes.
REACH, FARTHEST = 4, 16  # In v: at first 5 sds of q, and at most 200.
FALL = 9.0  # The nats by which the density must have fallen at the grid's faces.
CELLS, TEMPER = 50_000, 0.8  # Of the histogram, and the power that fattens its tails.
MAX_SLANT = 3.0  # The sds of q that one sd along the latents' own axes may cross.
SOFT = 30.0  # Deeper falls are compressed, so that a cliff makes no ripples.


@dataclass
class Grid:
    """Nodes are evaluated once, however the grid grows."""

    space: Space
    watch: Watch
    spacing: float
    basis: np.ndarray  # Its columns are the axes, in noise space.
    nodes: dict[tuple[float, ...], Points] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.ends = np.tile([-REACH, REACH], (self.space.size, 1))

    @property
    def axes(self) -> list[np.ndarray]:
        return [np.arange(a, b + 1e-9, self.spacing) for a, b in self.ends]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    def noise(self, v: np.ndarray) -> np.ndarray:
        return along(v) @ self.basis.T

    def coordinates(self, noise: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.basis, noise.T).T

    def points(self) -> list[Points]:
        """Each node's, in row-major order; the missing ones are evaluated."""
        places = list(itertools.product(*self.axes))
        new = [place for place in places if place not in self.nodes]
        for start in range(0, len(new), self.space.batch):
            part = new[start : start + self.space.batch]
            found = self.space.evaluate(self.noise(np.array(part)))
            self.nodes |= {v: found.take([row]) for row, v in enumerate(part)}
            self.watch("grid", len(part) * self.space.work)
        return [self.nodes[place] for place in places]

    def table(self, part: Callable[[Points], np.ndarray]) -> np.ndarray:
        return join_draws([part(x) for x in self.points()]).reshape(self.shape)

    def cover(self, most: float) -> bool:
        """Widen the grid until it holds the posterior; false if it cannot.

        A grid also fails if a node without a density lies next to one with mass.
        """
        while True:
            logs = self.table(lambda x: x.log_density)
            if not np.isfinite(logs).any():
                return False
            v = np.stack(np.meshgrid(*self.axes, indexing="ij"), axis=-1)
            mass = np.nan_to_num(logs, nan=-np.inf) + log_slope(v)
            high = mass > mass.max() - FALL
            faces = np.array(
                [
                    [high.take(e, axis).any() for e in (0, -1)]
                    for axis in range(high.ndim)
                ]
            )
            if not faces.any():
                return not (binary_dilation(np.isnan(logs)) & high).any()
            if logs.size > most or np.abs(self.ends[faces]).max() >= FARTHEST:
                return False
            self.ends = self.ends + faces * [-1, 1]

    def interpolate(
        self, logs: np.ndarray, noise: np.ndarray, thin: int = 1
    ) -> np.ndarray:
        """A cubic spline through every `thin`-th node; −∞ outside the grid."""
        top = np.nanmax(logs)
        table = np.nan_to_num(logs - top, nan=-np.inf).clip(-100 * SOFT)
        table, knots = np.arcsinh(table / SOFT), []
        for axis, v in enumerate(self.axes):
            kept = np.unique(np.r_[0 : len(v) : thin, len(v) - 1])
            spline = make_interp_spline(
                along(v[kept]), table.take(kept, axis), axis=axis
            )
            table = np.moveaxis(spline.c, 0, axis)
            knots.append(spline.t)
        found = NdBSpline(tuple(knots), table, 3, extrapolate=False)(
            self.coordinates(noise)
        )
        return np.where(np.isnan(found), -np.inf, top + SOFT * np.sinh(found))

    def sample(self, logs: np.ndarray, rng: np.random.Generator, n: int) -> Sample:
        """Draw from a histogram of the interpolant, with some of q for the ELBO."""
        size, low = self.space.size, self.ends[:, 0]
        side = int(CELLS ** (1 / size))
        width, cells = (self.ends[:, 1] - low) / side, np.indices([side] * size)
        corners = low + width * cells.reshape(size, -1).T
        middle = corners + width / 2
        noise, stretch = self.noise(middle), log_slope(middle)
        densities = self.interpolate(logs, noise), log_normal(noise)
        odds = softmax(np.add(densities, stretch) * TEMPER, axis=1).T @ [0.8, 0.2]
        chosen = resample(odds, rng, n)
        v = corners[chosen] + width * rng.uniform(size=(n, size))
        points = Points(self.noise(v), self.interpolate(logs, self.noise(v)), {})
        return Sample(
            points,
            np.log(odds[chosen] / width.prod() / abs(np.linalg.det(self.basis)))
            - log_slope(v),
            self.space.log_fitted,
        )

    def stencil(self, noise: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The nearest `width` nodes on each axis, and Lagrange's weights on them."""
        index, weights = np.zeros((len(noise), 1), int), np.ones((len(noise), 1))
        for u, nodes in zip(
            self.coordinates(noise).T, map(along, self.axes), strict=True
        ):
            first = (np.searchsorted(nodes, u) - width // 2).clip(0, len(nodes) - width)
            near = first[:, None] + np.arange(width)
            at, other = nodes[near], ~np.eye(width, dtype=bool)
            ratios = (u[:, None, None] - at[:, None]) / np.where(
                other, at[..., None] - at[:, None], 1
            )
            basis = np.where(other, ratios, 1).prod(axis=2)
            index = (index[..., None] * len(nodes) + near[:, None]).reshape(len(u), -1)
            weights = (weights[..., None] * basis[:, None]).reshape(len(u), -1)
        return index, weights


def axes_for(root: np.ndarray) -> np.ndarray:
    """Follow the latents' own axes, as their tails do, unless they are correlated."""
    basis = np.linalg.pinv(root) * np.linalg.norm(root, axis=1)
    return basis if np.linalg.norm(basis, 2) < MAX_SLANT else np.eye(len(root))


def along(v: np.ndarray) -> np.ndarray:
    return np.sinh(STRETCH * v) / STRETCH


def log_slope(v: np.ndarray) -> np.ndarray:
    return np.log(np.cosh(STRETCH * v)).sum(axis=-1)

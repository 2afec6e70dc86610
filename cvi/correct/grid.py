"""A costly density of up to three numbers, known on a grid and interpolated between.

The field of a large model is integrated out at each node. Draws of θ then cost nothing.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.interpolate import NdBSpline, make_interp_spline
from scipy.ndimage import binary_dilation

from cvi.correct.space import Points, Space, join

MAX_SIZE = 3
STRETCH = 0.3  # Node v lies at the noise sinh(a v) / a, so tails take few nodes.
REACH, FARTHEST = 4, 16  # In v: at first 5 sds of q, and at most 200.
FALL = 9.0  # The nats by which the density must have fallen at the grid's faces.
SOFT = 30.0  # Deeper falls are compressed, so that a cliff makes no ripples.


@dataclass
class Grid:
    """Nodes are evaluated once, however the grid grows."""

    space: Space
    watch: Callable[[str, float], None]
    spacing: float
    nodes: dict[tuple[float, ...], Points] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.ends = np.tile([-REACH, REACH], (self.space.size, 1))

    @property
    def axes(self) -> list[np.ndarray]:
        return [np.arange(a, b + 1e-9, self.spacing) for a, b in self.ends]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    def points(self) -> list[Points]:
        """Each node's, in row-major order; the missing ones are evaluated."""
        places = list(itertools.product(*self.axes))
        new = [place for place in places if place not in self.nodes]
        for start in range(0, len(new), self.space.batch):
            part = new[start : start + self.space.batch]
            found = self.space.evaluate(noise_at(np.array(part)))
            self.nodes |= {v: found.take([row]) for row, v in enumerate(part)}
            self.watch("grid", len(part) * self.space.work)
        return [self.nodes[place] for place in places]

    def table(self, part: Callable[[Points], Any]) -> np.ndarray:
        return join([part(x) for x in self.points()]).reshape(self.shape)

    def cover(self, most: float) -> bool:
        """Widen the grid until it holds the posterior; false if it cannot."""
        while True:
            logs = self.table(lambda x: x.log_density)
            if not np.isfinite(logs).any():
                return False
            slopes = np.meshgrid(
                *(np.cosh(STRETCH * v) for v in self.axes), indexing="ij"
            )
            mass = np.nan_to_num(logs, nan=-np.inf) + np.log(slopes).sum(axis=0)
            high = mass > mass.max() - FALL
            faces = np.array(
                [
                    [high.take(e, axis).any() for e in (0, -1)]
                    for axis in range(high.ndim)
                ]
            )
            if not faces.any():
                return not borders(high, np.isnan(logs))
            if logs.size > most or np.abs(self.ends[faces]).max() >= FARTHEST:
                return False
            self.ends = self.ends + faces * [-1, 1]

    def interpolate(self, logs: np.ndarray, noise: np.ndarray, thin: int = 1) -> Any:
        """A cubic spline through every `thin`-th node; −∞ outside the grid."""
        top = np.nanmax(logs)
        table = np.nan_to_num(logs - top, nan=-np.inf).clip(-100 * SOFT)
        table, knots = np.arcsinh(table / SOFT), []
        for axis, v in enumerate(self.axes):
            kept = np.unique(np.r_[0 : len(v) : thin, len(v) - 1])
            spline = make_interp_spline(
                noise_at(v[kept]), table.take(kept, axis), axis=axis
            )
            table = np.moveaxis(spline.c, 0, axis)
            knots.append(spline.t)
        found = NdBSpline(tuple(knots), table, 3, extrapolate=False)(noise)
        return np.where(np.isnan(found), -np.inf, top + SOFT * np.sinh(found))

    def stencil(self, noise: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The nearest `width` nodes on each axis, and Lagrange's weights on them."""
        index, weights = np.zeros((len(noise), 1), int), np.ones((len(noise), 1))
        for u, nodes in zip(noise.T, map(noise_at, self.axes), strict=True):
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


def noise_at(v: np.ndarray) -> np.ndarray:
    return np.sinh(STRETCH * v) / STRETCH


def borders(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether a node of one set is next to a node of the other."""
    return bool((binary_dilation(b) & a).any())

"""The posterior as seen through q: a density over the noise that q maps to latents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from cvi.correct.walk import Passage, Walk
from cvi.posterior.part import Draws

T = TypeVar("T")
Watch = Callable[[str, float], None]  # Hears of each piece of work, and may raise.


def log_normal(noise: np.ndarray) -> np.ndarray:
    """The standard normal's log density, by row."""
    squares = np.einsum("ij,ij->i", noise, noise)
    return -(squares + noise.shape[1] * np.log(2 * np.pi)) / 2


class Points(NamedTuple):
    """Some values of the noise u, each mapped to latents T(u)."""

    noise: np.ndarray
    log_density: np.ndarray  # log p(y, T(u)) + log |det ∂T/∂u|.
    values: Draws
    extra: Any = None  # Whatever else the map computes, such as the gradient.

    def take(self, rows: ArrayLike | slice) -> "Points":
        return jax.tree.map(lambda x: x[rows], self)


@dataclass(frozen=True)
class Space:
    """If q is the posterior, the density is the evidence times a standard normal."""

    size: int
    rough: int  # The leading coordinates; in the others q is known to be right.
    work: float  # Of one point, in additions.
    batch: int  # The points that are best evaluated at once.
    evaluate: Callable[[np.ndarray], Points]
    heavy: int = 0  # The leading coordinates that may have heavy tails.
    width: int = 0  # The latents of a point, beyond one for each coordinate.
    # By row of noise, whether rounding has left nothing of the density.
    is_lost: Callable[[np.ndarray], np.ndarray] | None = None
    log_fitted: Callable[[np.ndarray], np.ndarray] = log_normal  # q's own density.
    follow: Callable[[Walk], Passage] | None = None  # The compiled `transitions`.
    labels: tuple[str, ...] = ()  # The discrete latents, which have few joint states.
    # `evaluate` gives a density to one labelling alone. Chains may leave it: this
    # brings their draws back, and says which had stayed.
    fold: Callable[[Draws], tuple[Draws, np.ndarray]] | None = None
    threaded: bool = False  # Whether several threads had best evaluate at once.

    @property
    def stored(self) -> int:
        return max(self.size + self.width, 1)

    def in_one_labelling(self) -> "Space":
        if not (fold := self.fold):
            return self

        def evaluate(noise: np.ndarray) -> Points:
            points = self.evaluate(noise)
            density = np.where(fold(points.values)[1], points.log_density, -np.inf)
            return points._replace(log_density=density)

        return replace(self, evaluate=evaluate)


def join_draws(parts: Sequence[T]) -> T:
    """Concatenate pytrees of arrays."""
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)

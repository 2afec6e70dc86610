"""How the field's noise still depends on θ, learnt from draws and their gradients.

u = φ(θ) B + exp(φ(θ) C) v, entry by entry, for a few features φ. Without it, slight
errors of q's map add up over many latents, and hold θ in place while they move.
"""

from typing import Any, NamedTuple

import numpy as np

from cvi.devices.either import xp

MAX_CURVED = 4  # With no more entries of θ, their products are features too.
MAX_LINEAR = 40  # With more, a warm-up has too few draws.
REACH = 4.0  # The sds of q(θ) at which the features level off.
# The squared standard errors that a feature must pass, over all entries or in one. Both
# allow for draws that are correlated.
ON_AVERAGE, ALONE = 2.0, 16.0


class Shear(NamedTuple):
    """It acts on rows whose leading entries are θ and stay; on the host or traced."""

    shifts: Any  # B, by feature and entry of the field.
    stretches: Any  # C.

    @classmethod
    def none(cls, size: int, outer: int) -> "Shear | None":
        """The identity; None where there is nothing to learn."""
        if not 0 < outer <= min(MAX_LINEAR, size - 1):
            return None
        count = features(np.zeros((1, outer))).shape[1]
        return cls(*np.zeros((2, count, size - outer)))

    @classmethod
    def fit(cls, noise: np.ndarray, slopes: np.ndarray, outer: int) -> "Shear":
        """If u is N(m, s²), then u + s² ∇ is m, and (u − m)² / s² − s² ∇² is zero."""
        phi, u, g = features(noise[:, :outer]), noise[:, outer:], slopes[:, outer:]
        g = g.clip(*np.quantile(g, [0.01, 0.99], axis=0))
        residual, shifts = u, np.zeros(0)
        for _ in range(2):
            variance = (residual.std(axis=0) + 1e-3) / (g.std(axis=0) + 1e-3)
            shifts = regress(phi, u + variance * g)
            residual = u - phi @ shifts
        squares = (residual - residual.mean(axis=0)) ** 2 / variance, variance * g**2
        ratio = (squares[0] - squares[1]) / (squares[0] + squares[1]).mean(axis=0)
        return cls(shifts, regress(phi, ratio / 2))

    def parts(self, x: Any) -> tuple[Any, Any, Any, Any]:
        """θ, the rest, and that rest's shift and log stretch."""
        outer = x.shape[1] - self.shifts.shape[1]
        phi = features(x[:, :outer])
        return x[:, :outer], x[:, outer:], phi @ self.shifts, phi @ self.stretches

    def apply(self, x: Any) -> Any:
        theta, v, shift, log = self.parts(x)
        return xp.concat([theta, shift + xp.exp(log) * v], axis=1)

    def undo(self, noise: Any) -> Any:
        theta, u, shift, log = self.parts(noise)
        return xp.concat([theta, (u - shift) * xp.exp(-log)], axis=1)

    def log_jacobian(self, noise: Any) -> Any:
        return self.parts(noise)[3].sum(axis=1)

    def pull(self, noise: Any, slopes: Any) -> Any:
        """A gradient in u, as that in v of the same density and the log Jacobian."""
        theta, u, shift, log = self.parts(noise)
        own, g = slopes[:, : theta.shape[1]], slopes[:, theta.shape[1] :]
        by_feature = g @ self.shifts.T + (g * (u - shift) + 1) @ self.stretches.T
        return xp.concat([own + through(theta, by_feature), g * xp.exp(log)], axis=1)


def features(theta: Any) -> Any:
    t = REACH * xp.tanh(theta / REACH)
    if theta.shape[1] > MAX_CURVED:
        return t
    return xp.concat([t, (t[:, :, None] * t[:, None]).reshape(len(t), -1)], axis=1)


def through(theta: Any, slopes: Any) -> Any:
    """A gradient in the features, as one in θ."""
    size, t = theta.shape[1], xp.tanh(theta / REACH)
    total = slopes[:, :size]
    if size <= MAX_CURVED:
        square = slopes[:, size:].reshape(-1, size, size)
        total = total + REACH * ((square + square.mT) * t[:, None]).sum(axis=2)
    return total * (1 - t**2)


def regress(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The slopes of least squares, shrunk by their own noise (James and Stein)."""
    left, lengths, right = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
    # A direction in which θ has hardly moved says nothing of where it will go.
    used, y = lengths > 0.1 * len(x) ** 0.5, y - y.mean(axis=0)
    fitted = left[:, used].T @ y
    scores = fitted**2 / (np.mean((y - left[:, used] @ fitted) ** 2, axis=0) + 1e-12)
    noise = np.minimum(
        ON_AVERAGE / (scores.mean(axis=1, keepdims=True) + 1e-12),
        ALONE / (scores + 1e-12),
    )
    return right[used].T / lengths[used] @ (fitted * (1 - noise).clip(0))

"""A supernodal Cholesky factor and its selected inverse, by LAPACK's dense kernels.

For each panel [A, B], `roots` holds the R with Rᵀ R = A⁻¹, and `gains` holds G = A⁻¹ B.
Eliminating it takes Bᵀ G from the entries among the latents below it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import get_lapack_funcs

from cvi.linalg.sparse.schedule import Schedule, Stack

WIDE = 12  # From this width, a triangular routine by panel beats one general call.
potrf, trtri, lauum = get_lapack_funcs(("potrf", "trtri", "lauum"), dtype=float)


class Cholesky(NamedTuple):
    """P = L Lᵀ. Vectors are columns, with a row for each slot."""

    schedule: Schedule
    roots: list[np.ndarray]
    gains: list[np.ndarray]

    def steps(self) -> Iterator[tuple[Stack, np.ndarray, np.ndarray]]:
        return zip(self.schedule.stacks, self.roots, self.gains, strict=True)

    def pivots(self) -> np.ndarray:
        """The squares of L's diagonal, by slot."""
        diagonals = [root.diagonal(0, 1, 2).ravel() for root in self.roots]
        return np.concatenate(diagonals) ** -2.0

    def forward(self, x: np.ndarray) -> np.ndarray:
        """L⁻¹ x, in place."""
        for stack, root, gain in self.steps():
            own = x[stack.own].reshape(*root.shape[:2], -1)
            x[stack.targets] -= stack.summing @ (gain.mT @ own).reshape(-1, x.shape[1])
            own[...] = root @ own
        return x

    def backward(self, x: np.ndarray) -> np.ndarray:
        """L⁻ᵀ x, in place."""
        for stack, root, gain in reversed([*self.steps()]):
            own = x[stack.own].reshape(*root.shape[:2], -1)
            own[...] = root.mT @ own - gain @ x.take(stack.below, axis=0)
        return x

    def selected_inverse(self) -> np.ndarray:
        """P⁻¹ wherever L has an entry, by Takahashi's recursion."""
        inverse = np.zeros(self.schedule.length)
        for stack, root, gain in reversed([*self.steps()]):
            own, cross = stack.view(inverse)
            cross[...] = -(gain @ _among_below(stack, inverse))
            own[...] = _gram(root)
            if cross.size:
                own -= cross @ gain.mT
        return inverse

    def inverse_change(self, inverse: np.ndarray, change: np.ndarray) -> np.ndarray:
        """−P⁻¹ dP P⁻¹ at the same entries: the derivative of both recursions."""
        changes = []
        for stack, root, gain in self.steps():
            own, cross = stack.view(change)
            own, conditional = np.triu(own) + np.triu(own, 1).mT, root.mT @ root
            rest = cross - own @ gain
            _subtract(stack, change, cross.mT @ gain + gain.mT @ rest)
            changes.append((-conditional @ own @ conditional, conditional @ rest))
        result = np.zeros(self.schedule.length)
        for stack, _, gain in reversed([*self.steps()]):
            (own, cross), (conditional, slope) = stack.view(result), changes.pop()
            cross[...] = -slope @ _among_below(stack, inverse)
            cross -= gain @ _among_below(stack, result)
            own[...] = conditional - cross @ gain.mT - stack.view(inverse)[1] @ slope.mT
        return result


def factorise(schedule: Schedule, matrix: np.ndarray) -> Cholesky:
    """Overwrites the matrix. Raises `LinAlgError` unless it is positive definite."""
    matrix[schedule.unused] = 1
    roots, gains = [], []
    for stack in schedule.stacks:
        own, cross = stack.view(matrix)
        roots.append(_inverse_root(own))
        whitened = _product(roots[-1], cross)
        gains.append(_product(roots[-1].mT, whitened))
        _subtract(stack, matrix, _product(whitened.mT, whitened))
    return Cholesky(schedule, roots, gains)


def _inverse_root(upper: np.ndarray) -> np.ndarray:
    """L⁻¹ for a stack of matrices, of which the upper triangles are given."""
    if upper.shape[-1] < WIDE:
        return np.linalg.inv(np.linalg.cholesky(upper.mT))
    roots = upper.copy()
    for root in roots:  # Its transpose is in Fortran's order, so LAPACK works in place.
        if potrf(root.T, lower=True, overwrite_a=True)[1]:
            raise np.linalg.LinAlgError
        trtri(root.T, lower=True, overwrite_c=True)
    return roots.mT


def _gram(roots: np.ndarray) -> np.ndarray:
    """The upper triangles of Rᵀ R."""
    if roots.shape[-1] < WIDE:
        return roots.mT @ roots
    squares = roots.mT.copy()
    for square in squares:
        lauum(square.T, lower=True, overwrite_c=True)
    return squares


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b, which NumPy is slow to compute where it sums over one entry."""
    return a * b if a.shape[-1] == 1 else a @ b


def _subtract(stack: Stack, storage: np.ndarray, update: np.ndarray) -> None:
    triangles = update.reshape(len(update), -1).take(stack.triangle, 1, mode="clip")
    np.subtract.at(storage, stack.updates.ravel(), triangles.ravel())


def _among_below(stack: Stack, storage: np.ndarray) -> np.ndarray:
    return storage.take(stack.updates, mode="clip").take(stack.square, 1, mode="clip")

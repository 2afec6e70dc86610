"""A precision without the couplings between groupings, where those would fill it in.

The dense columns β are integrated out first, and stay exact given the other latents u.
Only then are the groupings of u made independent (Goplerud, Papaspiliopoulos and
Zanella, 2023). Among such Gaussians this one has the highest ELBO.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.sparse.linalg import cg

from cvi.linalg.dense import checked_cholesky, diagonal_of, solve_lower
from cvi.linalg.interface import PrecisionFactor, Structure, Term
from cvi.linalg.rows import Rows, gather, inner, spread, sum_of, take, weigh
from cvi.linalg.updated import UpdatedFactor

# Of conjugate gradients. The ELBO loses the square of the error, and stays a bound.
TOLERANCE, MAX_ITERATIONS = 1e-8, 200


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Groupings:
    """Each latent's `label` is below `count`, or is −1 for one of the `columns`."""

    label: Array | np.ndarray
    count: int = field(metadata={"static": True})
    columns: tuple[int, ...] = field(metadata={"static": True})

    def split(self, rows: Rows) -> list[Rows]:
        """The part of the rows in each grouping."""
        if not rows.index.shape[1]:
            return []
        labels, parts = gather(self.label, rows.index, -1), []
        for grouping in range(self.count):
            index = jnp.where(labels == grouping, rows.index, -1)
            value = jnp.where(rows.align(labels == grouping), rows.value, 0)
            parts.append(Rows(rows.dense[..., :0], (), index, value, rows.size))
        return parts

    def units(self, dtype: np.dtype) -> Array:
        """A row for each of the columns, which picks it."""
        identity = jnp.eye(len(self.columns), dtype=dtype)
        return spread(identity, self.columns, self.label.shape[-1], axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ThinnedFactor(PrecisionFactor):
    """`core` is the precision of z: u, with white noise in the places of β.

    Then β = `regression` z.
    """

    groupings: Groupings
    core: PrecisionFactor
    regression: Array
    border_log_det: Array

    @property
    def noise_size(self) -> int:
        return self.core.noise_size

    def solve(self, b: Array) -> Array:
        pull = take(b, self.groupings.columns) @ self.regression
        return self._from_core(self.core.solve(self._core_part(b) + pull))

    def log_det(self) -> Array:
        return self.core.log_det() + self.border_log_det

    def variances(self, rows: Rows) -> Array:
        cross = jax.vmap(self.core.solve)(self.regression)
        border = jax.vmap(rows.matvec, 0, -1)(self.groupings.units(cross.dtype))
        mixed = jax.vmap(lambda x: rows.matvec(self._core_part(x)), 0, -1)(cross)
        total = inner(2 * mixed + border @ (cross @ self.regression.T), border)
        total = (total + total.mT) / 2 if rows.bundled else total
        return sum_of([total, *map(self.core.variances, self.groupings.split(rows))])

    def correlate(self, noise: Array) -> Array:
        return self._from_core(self.core.correlate(noise))

    def _core_part(self, x: Array) -> Array:
        return jnp.where(self.groupings.label < 0, 0, x)

    def _from_core(self, z: Array) -> Array:
        border = spread(self.regression @ z, self.groupings.columns, len(z))
        return self._core_part(z) + border


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Thinned(Structure):
    """Another structure holds the couplings within each grouping."""

    groupings: Groupings
    inner: Structure
    lossless = False

    @property
    def description(self) -> str:
        count = self.groupings.count
        return f"{count} groupings made independent, {self.inner.description}"

    @property
    def cost(self) -> float:
        rank = self.groupings.count * len(self.groupings.columns)
        return self.inner.cost + 20.0 * len(self.groupings.label) * rank**2

    @property
    def on_host(self) -> bool:
        return self.inner.on_host

    def factor(self, terms: Sequence[Term]) -> ThinnedFactor:
        groupings, dtype = self.groupings, terms[0][0].value.dtype
        label, columns = jnp.asarray(groupings.label), groupings.columns
        index = np.array(columns, np.int32).reshape(-1, 1)
        ones = jnp.ones(index.shape, dtype)
        white = Rows(ones[:, :0], (), jnp.asarray(index), ones, len(label))
        parts = [(x, weight) for rows, weight in terms for x in groupings.split(rows)]
        core = self.inner.factor([*parts, (white, jnp.ones((), dtype))])
        units = groupings.units(dtype)
        if not columns:
            return ThinnedFactor(groupings, core, units, jnp.zeros((), dtype))
        tall = jax.vmap(lambda x: _product(terms, x))(units)
        square = take(tall, columns, axis=1)
        lower = checked_cholesky(square, diagonal_of(square))
        coupling = jnp.where(label[None] < 0, 0, solve_lower(lower, tall))
        inside = label[None, None] == np.arange(groupings.count)[:, None, None]
        explained = (inside * coupling[None]).reshape(-1, len(label))
        core = UpdatedFactor.of(core, explained, jax.vmap(core.solve)(explained), -1)
        regression = solve_lower(lower, units - coupling, transpose=True)
        log_det = 2 * jnp.log(diagonal_of(lower)).sum()
        return ThinnedFactor(groupings, core, regression, log_det)


def solver(
    times: Callable[[Array], Array], nearby: PrecisionFactor
) -> Callable[[Array], Array]:
    """Undo `times`, by conjugate gradients that `nearby` preconditions."""

    def solve(b: Array) -> Array:
        tolerance = max(TOLERANCE, 10 * float(jnp.finfo(b.dtype).eps))
        return cg(times, b, tol=tolerance, maxiter=MAX_ITERATIONS, M=nearby.solve)[0]

    return solve


def _product(terms: Sequence[Term], x: Array) -> Array:
    """P x, with every coupling."""
    parts = []
    for rows, weight in terms:
        image = rows.matvec(x)
        each = jnp.ndim(weight) > 0
        image = weigh(weight, image[..., None])[..., 0] if each else weight * image
        parts.append(rows.rmatvec(image))
    return sum_of(parts)

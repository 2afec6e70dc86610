"""Expectations of a likelihood whose terms each have a bundle of k predictors."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.linalg import small
from cvi.linalg.rows import contract, outer
from cvi.messages.quadrature import (
    Likelihood,
    LogLikelihood,
    Marginals,
    Pseudo,
    hermite,
)

MAX_PRODUCT = 3  # With more predictors, even two nodes for each are too many.


def cubature(k: int, budget: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a standard normal in k dimensions, exact for cubics.

    A product of Gauss-Hermite rules, or else fixed draws with the right covariance.
    """
    if k <= MAX_PRODUCT:
        nodes, weights = hermite(max(int(budget ** (1 / k)), 2))
        grid = np.array(list(itertools.product(range(len(nodes)), repeat=k)))
        return nodes[grid], weights[grid].prod(axis=1)
    pairs = max(budget // 2, k)
    half = np.linalg.qr(np.random.default_rng(0).standard_normal((pairs, k))).Q
    return np.vstack([half, -half]) * pairs**0.5, np.full(2 * pairs, 0.5 / pairs)


def root_of(f: Marginals) -> tuple[Array, Array]:
    """Each covariance's lower Cholesky factor, and its inverse.

    Predictors may be constant or repeat each other, so every variance gains a little.
    """
    identity = jnp.eye(f.mean.shape[1], dtype=f.variance.dtype)[None]
    covariance = f.variance + identity * (f.floor**0.5 * f.variance + f.floor)
    inverse = small.inverse_root(covariance)
    return small.product(covariance, inverse.mT), inverse


@dataclass(frozen=True, eq=False)
class BundledLikelihood(Likelihood):
    @cached_property
    def rule(self) -> tuple[np.ndarray, np.ndarray]:
        return cubature(len(self.nodes), self.budget)

    def isotropic(self, centre: np.ndarray, precision: float) -> Pseudo:
        identity = np.tile(np.eye(len(self.nodes)), (self.rows, 1, 1))
        return Pseudo(precision * centre, precision * identity)

    def steadied(self, target: Pseudo, f: Marginals, doubt: Array) -> Pseudo:
        """Far from the optimum a product curves both ways, and Newton's step misleads.

        So each term gains about its most negative curvature, and keeps its slope. That
        is the norm less the trace, in the predictors' sds, or zero if none is negative.
        """
        variance = Pseudo(0, f.variance).diagonal
        sd = jnp.sqrt(variance.clip(0))
        scaled = Pseudo(0, target.precision * outer(sd, sd))
        norm = jnp.sqrt(jnp.sum(scaled.precision**2, (1, 2)))
        lack = doubt * (norm - scaled.diagonal.sum(axis=1)).clip(0)
        extra = jnp.where(variance > f.floor, lack[:, None] / variance, 0)
        identity = jnp.eye(sd.shape[1], dtype=sd.dtype)[None]
        return Pseudo(
            target.shift + extra * f.mean,
            target.precision + extra[..., None] * identity,
        )

    def placing(self, f: Marginals) -> Callable[[Array], Array]:
        root, _ = root_of(f)
        return lambda node: f.mean + contract(root, node[None, None], 2)

    def message(
        self, log_likelihood: LogLikelihood, f: Marginals
    ) -> tuple[Array, Pseudo]:
        """With f = m + L ε, the rule's own gradient in the covariance is ½ L⁻ᵀ H L⁻¹.

        H mirrors the lower triangle of E[Lᵀ g εᵀ], where g is the slope at a node.
        """
        (nodes, weights), (root, inverse) = self.rule, root_of(f)
        with_slopes = jax.value_and_grad(lambda x: log_likelihood(x).sum())
        values, slopes = self.at_nodes(with_slopes, f)
        slope = jnp.tensordot(weights, slopes, 1)
        moment = jnp.tensordot(slopes, weights[:, None] * nodes, (0, 0))
        lower = jnp.tril(small.product(root.mT, moment))
        whitened = lower + jnp.tril(lower, -1).mT
        precision = -small.product(small.product(inverse.mT, whitened), inverse)
        shift = slope + Pseudo(slope, precision).times(f.mean)
        return values @ weights, Pseudo(shift, precision)

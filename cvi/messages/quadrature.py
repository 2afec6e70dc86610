"""Gauss-Hermite expectations of a likelihood whose rows each have one predictor."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.devices.batching import batch_size, batched
from cvi.graph.analyse.predictor import Predictor
from cvi.graph.expression import ancestry, computes
from cvi.graph.model import Data, Factor, Model, Values

MIN_NODES = 8  # However many rows: exact for polynomials up to degree 15.
# Budgets, as rows times nodes and as the most nodes: for one integral, and for one at
# each θ. Few rows get many nodes, since they leave their predictors wide.
SINGLE, REPEATED = (200_000, 96), (30_000, 32)

T = TypeVar("T")
LogLikelihood = Callable[[Array], Array]  # From predictors to log densities, by row.


def hermite(count: int) -> tuple[np.ndarray, np.ndarray]:
    """A standard normal's nodes and weights, less the far ones, which may overflow."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    keep = weights > 1e-12 * weights.max()
    return nodes[keep], weights[keep] / weights[keep].sum()


class Pseudo(NamedTuple):
    """Gaussian pseudo-observations t(f) = exp(shift · f − ½ precision · f²)."""

    shift: Any  # NumPy's arrays at a start, and JAX's after it.
    precision: Any

    def log_density(self, f: Array) -> Array:
        return (self.shift - self.precision * f / 2) * f


class Marginals(NamedTuple):
    """The Gaussian distribution of each row's predictor."""

    mean: Array
    variance: Array

    @property
    def floor(self) -> float:
        """A least variance, for finite derivatives where a row has no latent in it."""
        return float(jnp.finfo(self.variance.dtype).eps)

    @property
    def sd(self) -> Array:
        return jnp.sqrt(jnp.maximum(self.variance, self.floor))

    def at(self, node: Array) -> Array:
        return self.mean + node * self.sd


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A factor that sees the field through one predictor per row."""

    model: Model
    factor: Factor
    predictor: Predictor
    repeated: bool  # Whether outer latents call for many integrals.

    @property
    def rows(self) -> int:
        return self.predictor.node.size

    @cached_property
    def parametric(self) -> bool:
        """Whether it depends on an unknown other than through its predictor."""
        node = self.predictor.node
        equations = ancestry([self.factor.log_prob], {node})
        inputs = (x for e in equations for x in e.inputs if x is not node)
        return any(x.unknowns and not x.equation for x in inputs)

    @cached_property
    def reverse_only(self) -> bool:
        return computes([self.factor.log_prob], "custom_vjp_call")

    @cached_property
    def rule(self) -> tuple[np.ndarray, np.ndarray]:
        """Nodes and weights; an even number, as gradients can be wrong at zero."""
        evaluations, most = REPEATED if self.repeated else SINGLE
        count = np.clip(evaluations // self.factor.log_prob.size, MIN_NODES, most)
        return hermite(count // 2 * 2)

    def bind(self, data: Data, values: Values) -> LogLikelihood:
        def log_likelihood(f: Array) -> Array:
            replace = {self.predictor.node: f.reshape(self.predictor.node.shape)}
            rows = self.model.evaluate(self.factor.log_prob, data, values, replace)
            return self.predictor.collect(rows).ravel()

        return log_likelihood

    def weights(self, data: Data, values: Values) -> Array:
        """How much each predictor counts, by its rows' masks and scales."""
        weight = self.model.evaluate(self.factor.weight, data, values)
        rows = jnp.broadcast_to(
            1.0 if weight is None else weight, self.factor.log_prob.shape
        )
        return self.predictor.collect(rows).ravel()

    def with_slopes(self, function: LogLikelihood, f: Array) -> tuple[Array, Array]:
        """A function by row and its slopes; forward mode is faster where it exists."""
        if not self.reverse_only:
            return jax.jvp(function, (f,), (jnp.ones_like(f),))
        rows, pull = jax.vjp(function, f)
        return rows, pull(jnp.ones_like(rows))[0]

    def at_nodes(self, function: Callable[[Array], T], f: Marginals) -> T:
        """Evaluate a function of the predictors at every node."""
        batch = batch_size(self.factor.log_prob.size / 2)
        return batched(
            lambda node: function(f.at(node)), jnp.array(self.rule[0]), batch
        )

    def expectation(self, log_likelihood: LogLikelihood, f: Marginals) -> Array:
        return self.at_nodes(lambda x: log_likelihood(x).sum(), f) @ self.rule[1]

    def message(
        self, log_likelihood: LogLikelihood, f: Marginals
    ) -> tuple[Array, Pseudo]:
        """E[log likelihood], and its gradient in (E f, E f²) as pseudo-observations."""

        def with_slopes(x: Array) -> tuple[Array, Array]:
            rows, slopes = self.with_slopes(log_likelihood, x)
            return rows.sum(), slopes

        nodes, weights = self.rule
        values, slopes = self.at_nodes(with_slopes, f)
        slope, moment = jnp.dot(np.stack([weights, weights * nodes]), slopes)
        precision = jnp.where(f.variance > f.floor, -moment / f.sd, 0)
        return values @ weights, Pseudo(slope + precision * f.mean, precision)

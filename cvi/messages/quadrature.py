"""Expectations by quadrature, of a likelihood whose terms have few predictors."""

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
from cvi.graph.expression import Node, ancestry, computes
from cvi.graph.model import Data, Factor, Model, Values
from cvi.linalg.rows import apply

MIN_NODES = 8  # However many rows: exact for polynomials up to degree 15.
# Budgets, as rows times nodes and as the most nodes: for one integral, and for one at
# each θ. Few rows get many nodes, since they leave their predictors wide.
SINGLE, REPEATED = (200_000, 96), (30_000, 32)

T = TypeVar("T")
LogLikelihood = Callable[[Array], Array]  # From predictors to log densities, by term.


def hermite(count: int) -> tuple[np.ndarray, np.ndarray]:
    """A standard normal's nodes and weights, less the far ones, which may overflow."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    keep = weights > 1e-12 * weights.max()
    return nodes[keep], weights[keep] / weights[keep].sum()


class Pseudo(NamedTuple):
    """Gaussian pseudo-observations t(f) = exp(shift · f − ½ f · precision · f).

    Each term has a number of each or, with k predictors, a vector and a k × k matrix.
    """

    shift: Any  # NumPy's arrays at a start, and JAX's after it.
    precision: Any

    @property
    def bundled(self) -> bool:
        return np.ndim(self.precision) > 2

    @property
    def diagonal(self) -> Any:
        return self.precision.diagonal(0, 1, 2) if self.bundled else self.precision

    def times(self, f: Any) -> Any:
        """precision · f."""
        if self.bundled:
            return apply(f, self.precision)
        return self.precision * f

    def slope(self, f: Array) -> Array:
        return self.shift - self.times(f)

    def log_density(self, f: Array) -> Array:
        """It has an entry for each predictor."""
        return (self.shift - self.times(f) / 2) * f

    def scaled(self, gain: Array | float | None, power: int = 1) -> "Pseudo":
        return self if gain is None else Pseudo(*(gain**power * x for x in self))


class Marginals(NamedTuple):
    """The Gaussian distribution of each term's predictors."""

    mean: Array
    variance: Array

    @property
    def floor(self) -> float:
        """A least variance, for finite derivatives where a row has no latent in it."""
        return float(jnp.finfo(self.variance.dtype).eps)

    @property
    def sd(self) -> Array:
        return jnp.sqrt(jnp.maximum(self.variance, self.floor))

    def norm(self, precision: Array) -> Array:
        """Of each term's precision, in units of the marginal's own."""
        if self.mean.ndim == 1:
            return jnp.abs(precision * self.variance)
        product = apply(precision, self.variance)
        return jnp.sqrt(jnp.abs(jnp.sum(product * product.mT, (1, 2))))


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A factor that sees the field through one predictor for each term."""

    model: Model
    factor: Factor
    predictor: Predictor
    repeated: bool  # Whether outer latents call for many integrals.
    precision: Node | None = None  # Of its Gaussian residuals, if θ alone sets that.

    @property
    def rows(self) -> int:
        return self.predictor.shape[0]

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The predictors, each with an element for every term."""
        return self.predictor.members or (self.predictor.node,)

    @cached_property
    def parametric(self) -> bool:
        """Whether it depends on an unknown other than through its predictor."""
        node = self.predictor.node
        equations = ancestry([self.predictor.rows], {node})
        inputs = (x for e in equations for x in e.inputs if x is not node)
        return any(x.unknowns and not x.equation for x in inputs)

    @cached_property
    def reverse_only(self) -> bool:
        return computes([self.factor.log_prob], "custom_vjp_call")

    @property
    def budget(self) -> int:
        """Of nodes."""
        evaluations, most = REPEATED if self.repeated else SINGLE
        return min(evaluations // self.factor.log_prob.size, most)

    @cached_property
    def rule(self) -> tuple[np.ndarray, np.ndarray]:
        """Nodes and weights; an even number, as gradients can be wrong at zero."""
        return hermite(max(self.budget, MIN_NODES) // 2 * 2)

    def bind(self, data: Data, values: Values) -> LogLikelihood:
        def log_likelihood(f: Array) -> Array:
            replace = {self.predictor.node: f.reshape(self.predictor.node.shape)}
            rows = self.model.evaluate(self.predictor.rows, data, values, replace)
            return self.predictor.collect(rows)

        return log_likelihood

    def gain(self, data: Data, values: Values) -> Array | None:
        """The factor by which θ scales the pseudo-observations, if it does."""
        if self.precision is None:
            return None
        size = jnp.abs(self.model.evaluate(self.precision, data, values))
        counted = (size > 0) & (size < jnp.inf)  # A masked row may hold anything.
        logs = jnp.log(jnp.where(counted, size, 1))
        return jnp.exp(logs.sum() / jnp.maximum(counted.sum(), 1))

    def weights(self, data: Data, values: Values) -> Array:
        """How much each predictor counts, by its rows' masks and scales."""
        if self.predictor.rows is not self.factor.log_prob:
            return jnp.ones(())
        weight = self.model.evaluate(self.factor.weight, data, values)
        rows = jnp.broadcast_to(
            1.0 if weight is None else weight, self.factor.log_prob.shape
        )
        return self.predictor.collect(rows)

    def isotropic(self, centre: np.ndarray, precision: float) -> Pseudo:
        """Independent observations of each predictor, on the host."""
        return Pseudo(precision * centre, np.full(self.rows, precision))

    def steadied(self, target: Pseudo, f: Marginals, doubt: Array) -> Pseudo:
        """The target to step towards, by how far the means are from their optimum."""
        return target

    def with_slopes(self, function: LogLikelihood, f: Array) -> tuple[Array, Array]:
        """A function by row and its slopes; forward mode is faster where it exists."""
        if not self.reverse_only:
            return jax.jvp(function, (f,), (jnp.ones_like(f),))
        rows, pull = jax.vjp(function, f)
        return rows, pull(jnp.ones_like(rows))[0]

    @property
    def batch(self) -> int:
        """The nodes that fit in memory at once."""
        return batch_size(self.factor.log_prob.size / 2)

    def at_nodes(self, function: Callable[[Array], T], f: Marginals) -> T:
        """Evaluate a function of the predictors at every node."""
        place, nodes = self.placing(f), jnp.array(self.rule[0])
        return batched(lambda z: function(place(z)), nodes, self.batch)

    def placing(self, f: Marginals) -> Callable[[Array], Array]:
        """From a node of the rule to the predictors there."""
        return lambda node: f.mean + node * f.sd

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
        both = np.stack([weights, weights * nodes])
        if self.batch > 1:
            values, slopes = self.at_nodes(with_slopes, f)
            slope, moment = jnp.dot(both, slopes)
        else:  # The slopes at all nodes would take too much memory.

            def add(sums: Array, x: tuple[Any, Any]) -> tuple[Array, Array]:
                value, slopes = with_slopes(self.placing(f)(x[0]))
                return sums + jnp.outer(x[1], slopes), value

            zeros = jnp.zeros((2, self.rows))
            (slope, moment), values = jax.lax.scan(add, zeros, (nodes, both.T))
        precision = jnp.where(f.variance > f.floor, -moment / f.sd, 0)
        return values @ weights, Pseudo(slope + precision * f.mean, precision)

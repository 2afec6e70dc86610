"""One latent's share of a factorised q, and the moments that it can supply."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln
from numpyro.distributions.constraints import Constraint

from cvi import families
from cvi.families import Family
from cvi.families.arrays import outer
from cvi.messages import algebra
from cvi.messages.algebra import Formula, Unreadable, substitute, variable
from cvi.messages.quadrature import hermite
from cvi.messages.span import Readout, Span


@dataclass(frozen=True)
class OfVector:
    """A function of one vector, whose symbols are indexed by their place in it."""

    formula: Formula


# What an expectation is asked of. A number p is xᵖ and a formula is a function of its
# one symbol, for each element. The names are "variance", "covariance", "inverse",
# "logdet", and "gaussian" for a latent whose exponentials are to be averaged.
Statistic = float | Formula | OfVector | str
Need = Statistic | tuple[str, int]  # Or ("axis", a), if elements along a are paired.
LOG = algebra.log(variable(0, (0.0, math.inf)))
LOG1P = algebra.log(1 + variable(0, (-1.0, math.inf)))
LOG1M = algebra.log(1 - variable(0, (0.0, 1.0)))
COS, SIN = algebra.circle(variable(0, algebra.UNBOUNDED))

NODES, WEIGHTS = hermite(32)  # Less the far ones, 26; an even number avoids zero.

# Statistics that are not read from their code: a formula for each entry of a packed
# matrix would take long, and formulas know no determinant, nor that 0² = 0 and 1² = 1.
DECLARED: dict[type[Family], dict[Statistic, Callable[[Any], Array]]] = {
    families.Bernoulli: {1.0: lambda p: p, "variance": lambda p: p - p**2},
    families.Categorical: {},
    families.InverseWishart: {"inverse": lambda m: m[0], "logdet": lambda m: m[1]},
    families.MultivariateNormal: {
        1.0: lambda m: m[0],
        "variance": lambda m: jnp.diagonal(m[1], 0, -2, -1) - m[0] ** 2,
        "covariance": lambda m: m[1] - outer(m[0], m[0]),
    },
    families.Wishart: {1.0: lambda m: m[0], "logdet": lambda m: m[1]},
}
# The power of x that is a gamma variable.
GAMMA_SIGNS: dict[type, int] = {families.Gamma: 1, families.InverseGamma: -1}
GAUSSIANS = (families.Normal, families.MultivariateNormal)
DISCRETE = (families.Bernoulli, families.Categorical)


@dataclass(frozen=True)
class Form:
    """Independent members of one family that tile a latent."""

    family: Family
    shape: tuple[int, ...]
    axis: int = -1  # The latent's axis that is the family's last.

    decided = True  # As against a stand-in, while a family is being chosen.

    @property
    def support(self) -> Constraint:
        return self.family.support

    @property
    def batch_shape(self) -> tuple[int, ...]:
        shape = list(self.shape)
        if shape:
            shape.append(shape.pop(self.axis))
        return tuple(shape[: len(shape) - self.family.event_dim])

    @property
    def eta_shape(self) -> tuple[int, ...]:
        return self.batch_shape + self.family.initial().shape

    @property
    def discrete(self) -> bool:
        return type(self.family) in DISCRETE

    @property
    def has_points(self) -> bool:
        return type(self.family) in (*DISCRETE, *GAMMA_SIGNS, families.Normal)

    @property
    def num_points(self) -> int:
        return self.eta_shape[-1] + 1 if self.discrete else len(NODES)

    def joins(self, axis: int) -> bool:
        """Whether elements along an axis of the latent belong to one vector."""
        return self.family.event_dim == 1 and axis == self.axis % len(self.shape)

    @cached_property
    def declared(self) -> type[Family] | None:
        """The family in `DECLARED` whose statistics this one has or inherits."""
        own = type(self.family)
        kinds = (kind for kind in DECLARED if issubclass(own, kind))
        return next((kind for kind in kinds if own.statistics is kind.statistics), None)

    @cached_property
    def span(self) -> Span:
        return Span(self.family, self.shape[len(self.batch_shape) :])

    @property
    def has_places(self) -> bool:
        """Whether the elements of a vector may each have statistics of their own."""
        return self.family.event_dim == 1 and not (self.declared or self.span.alike)

    @cached_property
    def readouts(self) -> dict[Statistic, Readout | None]:
        return {}

    def readout(self, statistic: Statistic) -> Readout | None:
        """The map from m to a statistic's expectation, if it is a sufficient one."""
        if kind := self.declared:
            read = DECLARED[kind].get(statistic)
            return read and (lambda m: read(kind.moments(self.family, m)))
        if statistic not in self.readouts:
            try:
                self.readouts[statistic] = self.derived(statistic)
            except Unreadable:
                self.readouts[statistic] = None
        return self.readouts[statistic]

    def derived(self, statistic: Statistic) -> Readout | None:
        if isinstance(statistic, str):
            return self.spread(statistic)
        elements = self.span.elements
        if isinstance(statistic, OfVector):
            places = {x: elements[x.index] for x in statistic.formula.symbols}
            return self.span.readout([substitute(statistic.formula, places)], ())
        functions = [applied(statistic, x) for x in elements]
        return self.span.readout(functions, self.span.event)

    def spread(self, name: str) -> Readout | None:
        """Variances or covariances, which E x² and E xxᵀ stand behind."""
        mean, elements, rank = (
            self.readout(1.0),
            self.span.elements,
            self.family.event_dim,
        )
        if not mean:
            return None
        if name == "variance" and rank < 2 and (square := self.readout(2.0)):
            return lambda m: square(m) - mean(m) ** 2
        if name == "covariance" and self.has_places:
            products = [x * y for x in elements for y in elements]
            if second := self.span.readout(products, 2 * self.span.event):
                return lambda m: second(m) - outer(mean(m), mean(m))
        return None

    def is_sufficient(self, statistic: Statistic) -> bool:
        return self.readout(statistic) is not None

    def is_conjugate_to(self, need: Need) -> bool:
        return (
            self.joins(need[1]) if isinstance(need, tuple) else self.is_sufficient(need)
        )

    def supplies(self, statistic: Statistic) -> bool:
        """Whether a statistic has an expectation in closed form."""
        kind = type(self.family)
        if statistic == "gaussian":
            return kind in GAUSSIANS
        if kind in GAMMA_SIGNS and isinstance(statistic, float):
            return True
        elementwise = kind in (*GAMMA_SIGNS, families.Beta) and statistic == "variance"
        mean = kind in (families.Beta, families.Dirichlet) and statistic == 1.0
        return elementwise or mean or self.is_sufficient(statistic)

    def place(self, x: Array) -> Array:
        """Move the family's last axis to where the latent has it."""
        return x if self.axis == -1 else jnp.moveaxis(x, -1, self.axis)

    def unplace(self, x: Array) -> Array:
        return x if self.axis == -1 else jnp.moveaxis(x, self.axis, -1)

    def typed(self, x: Array) -> Array:
        """Turn a draw from the family into a value of the latent."""
        return self.place(x.astype(int) if self.discrete else x)

    def logits(self, eta: np.ndarray) -> np.ndarray:
        """Of a discrete latent, on the host: by element, its states in their order."""
        found = np.pad(np.reshape(eta, (-1, self.num_points - 1)), [(0, 0), (0, 1)])
        return found[:, ::-1] if type(self.family) is families.Bernoulli else found

    def of_logits(self, logits: np.ndarray) -> np.ndarray:
        """The inverse of `logits`."""
        logits = logits[:, ::-1] if type(self.family) is families.Bernoulli else logits
        return (logits[:, :-1] - logits[:, -1:]).reshape(self.eta_shape)

    def log_density(self, eta: Array, x: Array) -> Array:
        """Log q(x) for each member."""
        linear = jnp.sum(eta * self.family.statistics(self.unplace(x)), -1)
        return linear - self.family.log_partition(eta)


class Belief(NamedTuple):
    """A form and its parameters. What is affine in m is differentiated through m."""

    form: Form
    eta: Array
    m: Array

    def moment(self, statistic: Statistic) -> Array:
        family = self.form.family
        if not (readout := self.form.readout(statistic)):
            return self.other_moment(statistic)
        value = readout(self.m)
        closed = type(family) in (*GAUSSIANS, families.Bernoulli)
        if closed and statistic in ("variance", "covariance"):  # E x² − (E x)² cancels.
            name = "variance" if statistic == "variance" else "covariance_matrix"
            value = with_value(value, getattr(family.distribution(self.eta), name))
        if statistic == "covariance":
            return jnp.moveaxis(value, -2, self.form.axis % len(self.form.shape))
        whole = statistic == "logdet" or isinstance(statistic, OfVector)
        return value if whole else self.form.place(value)

    def other_moment(self, statistic: Statistic) -> Array:
        member: Any = self.form.family.distribution(self.eta)
        sign = GAMMA_SIGNS.get(type(self.form.family))
        if sign is None or not isinstance(statistic, float):
            return member.variance if statistic == "variance" else member.mean
        a, p = member.concentration, sign * statistic
        log_moment = gammaln(a + p) - gammaln(a) - p * jnp.log(member.rate)
        return jnp.where(a + p > 0, jnp.exp(log_moment), jnp.inf)

    def points(self) -> tuple[Array, Array]:
        """Values and weights, on a new first axis, that integrate each element."""
        family, column = self.form.family, (-1,) + (1,) * len(self.form.shape)
        if self.form.discrete:
            weights = self.probabilities()
            states = np.arange(weights.shape[-1]).reshape(column)
            return jnp.asarray(states), jnp.moveaxis(weights, -1, 0)
        t, weights = (
            jnp.array(x.reshape(column), self.eta.dtype) for x in (NODES, WEIGHTS)
        )
        member: Any = family.distribution(self.eta)
        if type(family) is families.Normal:
            return member.loc + member.scale * t, weights
        log_ratio, slope = gamma_nodes(t, member.concentration)
        values = member.concentration / member.rate * jnp.exp(log_ratio)
        values = jnp.maximum(values, jnp.finfo(values.dtype).tiny ** 0.25)
        weights *= slope
        return values ** GAMMA_SIGNS[type(family)], weights / weights.sum(0)

    def probabilities(self) -> Array:
        """The probability of each state of a discrete latent, on the last axis."""
        parts = [self.m, 1 - self.m.sum(-1, keepdims=True)]
        logits = [self.eta, jnp.zeros_like(self.eta[..., :1])]
        if type(self.form.family) is families.Bernoulli:
            parts, logits = parts[::-1], logits[::-1]
        exact = jax.nn.softmax(jnp.concatenate(logits, -1))
        return with_value(jnp.concatenate(parts, -1), exact)


def applied(function: float | Formula, x: Formula) -> Formula:
    if isinstance(function, Formula):
        return substitute(function, dict.fromkeys(function.symbols, x))
    return x**function


@jax.custom_jvp
def with_value(x: Array, value: Array) -> Array:
    """Keep the derivatives of x, but take its value from elsewhere."""
    return value


with_value.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def gamma_nodes(t: Array, a: Array) -> tuple[Array, Array]:
    """Solve a (eᵘ − 1 − u) = t²/2 for u, the log of a gamma variable over its mean.

    The density of t is then standard normal times du/dt, which is returned with u.
    """
    s = t / jnp.sqrt(a)

    def newton(u: Array) -> Array:
        return u - (jnp.expm1(u) - u - s**2 / 2) / jnp.expm1(u)

    guess = jnp.where(s > 0, jnp.log1p(jnp.abs(s) + s**2 / 2), s - s**2 / 2)
    u = newton(lax.stop_gradient(lax.fori_loop(0, 6, lambda _, u: newton(u), guess)))
    return u, s / jnp.expm1(u)

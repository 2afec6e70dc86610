"""One latent's share of a factorised q, and the moments that it can supply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln

from cvi import families
from cvi.families import Family
from cvi.messages.quadrature import hermite

# A number p asks for E xᵖ, and a name for the expectation of that function.
Statistic = float | str
NODES, WEIGHTS = hermite(32)

# The statistics that are affine in m, from the entries of m in their own shapes.
SUFFICIENT: dict[type, dict[Statistic, Callable[[Any], Array]]] = {
    families.Bernoulli: {1.0: lambda p: p, "variance": lambda p: p - p**2},
    families.Beta: {"log": lambda m: m[0], "log1m": lambda m: m[1]},
    families.Dirichlet: {"log": lambda m: m},
    families.Gamma: {"log": lambda m: m[0], 1.0: lambda m: m[1]},
    families.InverseGamma: {"log": lambda m: m[0], -1.0: lambda m: m[1]},
    families.InverseWishart: {"inverse": lambda m: m[0], "logdet": lambda m: m[1]},
    families.MultivariateNormal: {
        1.0: lambda m: m[0],
        "variance": lambda m: jnp.diagonal(m[1], 0, -2, -1) - m[0] ** 2,
        "covariance": lambda m: m[1] - m[0][..., :, None] * m[0][..., None, :],
    },
    families.Normal: {1.0: lambda m: m[0], "variance": lambda m: m[1] - m[0] ** 2},
    families.VonMises: {"cos": lambda m: m[0], "sin": lambda m: m[1]},
    families.VonMisesFisher: {1.0: lambda m: m},
    families.Wishart: {1.0: lambda m: m[0], "logdet": lambda m: m[1]},
}
GAMMA_SIGNS: dict[type, int] = {families.Gamma: 1, families.InverseGamma: -1}
GAUSSIANS = (families.Normal, families.MultivariateNormal)
DISCRETE = (families.Bernoulli, families.Categorical)


@dataclass(frozen=True)
class Form:
    """Independent members of one family that tile a latent."""

    family: Family
    shape: tuple[int, ...]
    axis: int = -1  # The latent's axis that is the family's last.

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

    def is_sufficient(self, statistic: Statistic) -> bool:
        return statistic in SUFFICIENT.get(type(self.family), {})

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

    def place(self, x: Any) -> Any:
        """Move the family's last axis to where the latent has it."""
        return x if self.axis == -1 else jnp.moveaxis(x, -1, self.axis)

    def unplace(self, x: Any) -> Any:
        return x if self.axis == -1 else jnp.moveaxis(x, self.axis, -1)

    def typed(self, x: Array) -> Array:
        """Turn a draw from the family into a value of the latent."""
        return self.place(x.astype(int) if self.discrete else x)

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
        if not self.form.is_sufficient(statistic):
            return self.other_moment(statistic)
        value = SUFFICIENT[type(family)][statistic](family.moments(self.m))
        if statistic in ("variance", "covariance"):  # E x² − (E x)² cancels.
            name = "variance" if statistic == "variance" else "covariance_matrix"
            value = with_value(value, getattr(family.distribution(self.eta), name))
        if statistic == "covariance":
            return jnp.moveaxis(value, -2, self.form.axis % len(self.form.shape))
        return value if statistic == "logdet" else self.form.place(value)

    def other_moment(self, statistic: Statistic) -> Array:
        member: Any = self.form.family.distribution(self.eta)
        sign = GAMMA_SIGNS.get(type(self.form.family))
        if sign is None or isinstance(statistic, str):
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

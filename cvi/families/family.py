"""The base class: what follows from a log-partition function."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from cvi.families.newton import invert_expectation


class Family(ABC):
    """A minimal exponential family, log q(x) = η · T(x) − A(η).

    An instance is a frozen dataclass of static sizes. The natural parameter `eta`
    and the expectation parameter `m` = E T(x) are arrays of shape `[..., k]`, and
    every method is batched over the leading axes.

    A subclass supplies the abstract methods, `support`, and `event_dim` unless x is
    a scalar. It may override the rest with closed forms.
    """

    event_dim: ClassVar[int] = 0

    @property
    @abstractmethod
    def support(self) -> Constraint:
        """The set on which x lives."""

    @abstractmethod
    def statistics(self, x: jax.Array) -> jax.Array:
        """The sufficient statistics T(x)."""

    @abstractmethod
    def log_partition(self, eta: jax.Array) -> jax.Array:
        """A(η)."""

    @abstractmethod
    def contains(self, eta: jax.Array) -> jax.Array:
        """Whether η is in the domain of A, for each batch element."""

    @abstractmethod
    def distribution(self, eta: jax.Array) -> Distribution:
        """The member with natural parameter η, as a NumPyro distribution."""

    @abstractmethod
    def initial(self) -> np.ndarray:
        """Some η in the domain, of shape `[k]`."""

    @classmethod
    def for_event(
        cls, event_shape: tuple[int, ...], support: Constraint | None = None
    ) -> Self:
        """The instance for a site with this event shape and support.

        Axes before the last `event_dim` are batch axes of the family. The length of
        the last axis is passed to the constructor, if that takes a size.
        """
        if len(event_shape) < cls.event_dim:
            raise ValueError(
                f"{cls.__name__} needs values with {cls.event_dim} event "
                f"dimension(s), but the event shape is {tuple(event_shape)}."
            )
        sized = dataclasses.is_dataclass(cls) and dataclasses.fields(cls)
        return cls(*event_shape[-1:]) if cls.event_dim and sized else cls()

    def expectation(self, eta: jax.Array) -> jax.Array:
        """m = ∇A(η) = E T(x)."""
        return jax.grad(lambda eta: self.log_partition(eta).sum())(eta)

    def natural(self, m: jax.Array) -> jax.Array:
        """η = ∇A*(m), the inverse of `expectation`; NaN where no member has this m."""
        return invert_expectation(self, m)

    def moments(self, m: jax.Array) -> Any:
        """The entries of m in their own shapes; an affine function of m."""
        return tuple(jnp.unstack(m, axis=-1))

    def conjugate(self, m: jax.Array) -> jax.Array:
        """A*(m) = sup η · m − A(η), the negative entropy."""
        eta = self.natural(m)
        return jnp.sum(eta * m, -1) - self.log_partition(eta)

    def entropy(self, eta: jax.Array) -> jax.Array:
        """−E log q(x)."""
        return self.log_partition(eta) - jnp.sum(eta * self.expectation(eta), -1)

    def kl(self, eta: jax.Array, other: jax.Array) -> jax.Array:
        """KL(q_eta ‖ q_other), the Bregman divergence of A from `eta` to `other`."""
        tangent = jnp.sum((other - eta) * self.expectation(eta), -1)
        return self.log_partition(other) - self.log_partition(eta) - tangent

    def fisher_vector_product(self, eta: jax.Array, v: jax.Array) -> jax.Array:
        """∇²A(η) v: turns a gradient in m into the gradient in η."""
        eta, v = jnp.broadcast_arrays(eta, v)
        return jax.jvp(self.expectation, (eta,), (v.astype(eta.dtype),))[1]

    def inverse_fisher_vector_product(self, eta: jax.Array, v: jax.Array) -> jax.Array:
        """∇²A(η)⁻¹ v: turns a gradient in η into the gradient in m."""
        basis = jnp.eye(eta.shape[-1], dtype=eta.dtype)
        fisher = jax.vmap(self.fisher_vector_product, (None, 0), -1)(eta, basis)
        return jnp.linalg.solve(fisher, v[..., None])[..., 0]

    def natural_gradient(
        self, objective: Callable[[jax.Array], jax.Array], eta: jax.Array
    ) -> jax.Array:
        """The natural gradient at η of a scalar function of m: its gradient in m."""
        return jax.grad(objective)(self.expectation(eta))

    def mirror_step(
        self, eta: jax.Array, gradient: jax.Array, step_size: jax.Array | float
    ) -> jax.Array:
        """The η of argmax_m m · gradient − KL(q_m ‖ q_eta) / step_size.

        The step ascends: negate the gradient of a loss. A step that is too long
        leaves the domain, which `contains` detects.
        """
        return eta + step_size * gradient

    def sample(
        self, key: jax.Array, eta: jax.Array, sample_shape: tuple[int, ...] = ()
    ) -> jax.Array:
        """Draws of x, differentiable in η where the distribution's sampler is."""
        return jnp.asarray(self.distribution(eta).sample(key, sample_shape))

    def _require(self, distribution: Distribution, *types: type) -> None:
        """Refuse a distribution that only shares its parameters' names with ours."""
        if not isinstance(distribution, types):
            raise TypeError(
                f"A {type(distribution).__name__} distribution is not a member of "
                f"{self}; pass a {' or '.join(kind.__name__ for kind in types)}."
            )

    def _guess(self, m: jax.Array) -> jax.Array:
        """Where Newton's method starts its search for `natural(m)`."""
        return jnp.broadcast_to(jnp.asarray(self.initial(), m.dtype), m.shape)

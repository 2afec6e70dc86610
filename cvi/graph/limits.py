"""The constraints that distributions put on their parameters."""

from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

import jax
import jax.core
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import AffineTransform, Transform

from cvi.graph.supports import unwrapped

INVERSION_ERROR = 1e-3  # Relative; what inverting a matrix in float32 may leave.
# The private attributes in which NumPyro's mixtures hold other distributions.
MIXTURE_PARTS = (
    "_mixing_distribution",
    "_component_distribution",
    "_component_distributions",
)


class Limit(NamedTuple):
    kind: str
    parameter: str
    constraint: Constraint
    maskable: bool = True  # Whether a mask excuses a fault.

    @property
    def binds(self) -> bool:
        """Whether it rules out a finite number; `check/missing.py` judges NaN."""
        return unwrapped(self.constraint) is not constraints.real

    def allows(self, x: np.ndarray) -> np.ndarray:
        """Check a value on the host, as NumPyro would but for rounding."""
        if self.constraint is constraints.positive_definite:
            # Its Cholesky factor, which is checked too, shows whether it is definite.
            sd = np.sqrt(np.abs(np.diagonal(x, 0, -2, -1)))[..., None]
            return np.asarray(
                (np.abs(x - x.mT) <= INVERSION_ERROR * sd * sd.mT).all((-2, -1))
            )
        if self.constraint is constraints.lower_cholesky:
            noise = np.abs(x) <= INVERSION_ERROR * np.abs(x).max(-1, keepdims=True)
            x = np.where(np.triu(noise, 1), 0, x)
        return np.asarray(self.constraint(x))

    def __str__(self) -> str:
        return f"the {self.parameter} of its {self.kind}"


def limits(*distributions: Distribution) -> Iterator[tuple[Limit, ArrayLike]]:
    """Yield each constrained parameter of some distributions and of those they hold."""
    for fn in distributions:
        public = {name: x for name, x in vars(fn).items() if not name.startswith("_")}
        if vars(fn).get("_validate_args") is not False:
            for name, value in declared(fn).items():
                if is_fixed(constraint := fn.arg_constraints[name]):
                    yield Limit(type(fn).__name__, name, constraint), value
        for part in filter(is_one_way, public.get("transforms", ())):
            yield (
                Limit("AffineTransform", "scale", constraints.positive, False),
                part.scale,
            )
        held = [*public.values(), *(vars(fn).get(name) for name in MIXTURE_PARTS)]
        leaves = jax.tree.leaves(held, is_leaf=is_distribution)
        yield from limits(*filter(is_distribution, leaves))


def is_one_way(transform: Transform) -> TypeGuard[AffineTransform]:
    """Whether NumPyro takes a scale for positive, as it does any that is traced."""
    if not isinstance(transform, AffineTransform):
        return False
    bounded = unwrapped(transform.domain) is not constraints.real
    return bounded and isinstance(transform.scale, jax.core.Tracer)


def is_distribution(x: object) -> bool:
    return isinstance(x, Distribution)


def declared(fn: Distribution) -> dict[str, ArrayLike]:
    """The array parameters that a distribution holds and constrains, by name."""
    return {
        name: x
        for name, x in vars(fn).items()
        if name in fn.arg_constraints
        and isinstance(x, jax.Array | np.ndarray | np.number | int | float)
    }


def is_fixed(constraint: Constraint) -> bool:
    """Whether a constraint is the same for all data."""
    if constraints.is_dependent(constraint):
        return False
    return not any(isinstance(x, jax.Array) for x in jax.tree.leaves(constraint))

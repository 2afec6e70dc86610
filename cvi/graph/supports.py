"""What can be told about a support without reading its arrays."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax.core
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from cvi.graph.expression import Node, NodeValue

# These leave an array that holds one number throughout as it is, but for its type.
RESHAPES = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze")


def literal(node: Node | NodeValue) -> float | None:
    """The number that fills a node, if the model's code states it."""
    if not isinstance(node, Node):
        stated = not isinstance(node, jax.core.Tracer) and np.ndim(node) == 0
        return float(node) if stated and np.isrealobj(node) else None
    if node.equation and node.equation.name in RESHAPES:
        value = literal(node.equation.inputs[0])
        return None if value is None else float(np.array(value).astype(node.aval.dtype))
    return None if node.constant is None else literal(node.constant)


def unwrapped(support: Constraint) -> Constraint:
    """A support without the event axes that `to_event` adds."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def is_real(support: Constraint) -> bool:
    return type(unwrapped(support)) is type(constraints.real)


def bounds_of(support: Constraint) -> tuple[Node | NodeValue, Node | NodeValue] | None:
    """An interval's ends, with None for an open side; None for any other support."""
    support = unwrapped(support)
    low, high = (
        getattr(support, name, None) for name in ("lower_bound", "upper_bound")
    )
    bounded = low is not None or high is not None
    return (low, high) if bounded or type(support) is type(constraints.real) else None


def same_support(a: Constraint, b: Any) -> bool:
    """Whether two supports are certainly the same set of elements."""

    def outline(support: Constraint) -> Hashable:
        bounds = bounds_of(support)
        if bounds is None:
            return type(unwrapped(support))
        return support.is_discrete, *(
            np.inf if x is None else literal(x) for x in bounds
        )

    return outline(a) == outline(b)


def fits(arrays: Sequence[Node | np.ndarray], shape: tuple[int, ...]) -> bool:
    """Whether they broadcast to a site's shape, which they need not in a scan."""
    return all(
        len(x.shape) <= len(shape)
        and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False))
        for x in arrays
    )

"""Refuse values that JAX would accept in silence, before any fitting."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from numpyro.distributions import Unit

from cvi.graph import host
from cvi.graph.expression import Node
from cvi.graph.limits import Limit
from cvi.graph.model import Data, Factor, Model
from cvi.graph.read.sites import has_own_check


def check_values(model: Model, data: Data, task: str = "fitted") -> None:
    """Refuse observations and fixed parameters that their distribution forbids."""
    tests = [
        (factor, *test)
        for factor in model.factors.values()
        for test in tests_of(factor)
    ]
    known = model.known(data, {})
    arrays = host.compute([node for _, node, _, _ in tests], known)
    for (factor, node, allowed, message), array in zip(tests, arrays, strict=True):
        bad = ~np.asarray(allowed(array))
        fixed = any(x is node and not limit.maskable for limit, x in factor.limits)
        if bad.any() and factor.weight is not None and not fixed:
            if factor.weight.unknowns:
                continue
            bad = unmasked(bad, host.compute([factor.weight], known)[0])
        if bad.any():
            shown = factor.value if node is factor.in_support else node
            example = first(bad, host.compute([shown], known)[0], bad.ndim < array.ndim)
            raise ValueError(
                f"Site {factor.name!r} cannot be {task}: {message.format(example)}."
            )


def unmasked(bad: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Clear the faults in rows of weight zero, where a fault belongs to one row."""
    for extra in range(max(bad.ndim - weight.ndim, 0) + 1):  # A mixture has more axes.
        with suppress(ValueError):
            return bad & (weight != 0).reshape(weight.shape + (1,) * extra)
    return bad & weight.any()


def tests_of(factor: Factor) -> Iterator[tuple[Node, Callable[..., np.ndarray], str]]:
    """Yield nodes computed from data alone, each with its test and its complaint."""
    kind = factor.kind.__name__
    counts = factor.parameters and factor.value.size  # Neither masked out nor a `Unit`.
    plain = not has_own_check(factor.kind)  # A censored interval may be open.
    if factor.observed and counts and plain and not factor.value.unknowns:
        axes = tuple(range(-len(factor.event_shape), 0))
        yield (
            factor.value,
            lambda x: np.isfinite(x).all(
                axes[: x.ndim] if x.ndim >= len(axes) else None
            ),
            "its observations contain NaN or infinity ({}). Drop those rows, or mask "
            "them with obs_mask= or numpyro.handlers.mask",
        )
    for limit, node in factor.limits:
        if limit.binds and not node.unknowns:
            complaint = (
                f"{limit} is out of range ({{}}). It must satisfy {limit.constraint}"
            )
            guarded = factor.kind is Unit and not limit.constraint.event_dim
            yield node, partial(anywhere, limit) if guarded else limit.allows, complaint
    if not factor.in_support.unknowns:
        yield (
            factor.in_support,
            np.asarray,
            f"an observation lies outside the support of {kind} ({{}}). Correct the "
            "data, or choose a distribution that allows it",
        )


def anywhere(limit: Limit, x: np.ndarray) -> np.ndarray:
    """A `factor` may guard some of its rows by `where`, but hardly all."""
    return np.full(x.shape, limit.allows(x).any())


def first(bad: np.ndarray, array: np.ndarray, by_vector: bool) -> str:
    """Show the first entry at fault, and its place."""
    place = tuple(map(int, np.argwhere(bad)[0]))
    where = f" at position {list(place)}" if place else ""
    try:
        entry = np.broadcast_to(array, bad.shape + array.shape[-1:] * by_vector)[place]
    except ValueError:  # The entry is a larger event.
        return where.strip() or "as a whole"
    return f"{entry}{where}"

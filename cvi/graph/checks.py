"""Refuse data that JAX would accept in silence, before any fitting."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpyro.distributions import constraints

from cvi.graph import host
from cvi.graph.diagnose import parameter_constraints, points
from cvi.graph.expression import Node, ancestry
from cvi.graph.lookups import Lookup, lookups, variants
from cvi.graph.model import Data, Factor, Model


def check_values(model: Model, data: Data) -> None:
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
        if bad.any() and factor.weight is not None:
            if factor.weight.unknowns:
                continue
            bad = bad & (host.compute([factor.weight], known)[0] != 0)
        if bad.any():
            shown = factor.value if node is factor.in_support else node
            example = first(bad, host.compute([shown], known)[0], bad.ndim < array.ndim)
            raise ValueError(
                f"Site {factor.name!r} cannot be fitted: {message.format(example)}."
            )


def tests_of(factor: Factor) -> Iterator[tuple[Node, Any, str]]:
    """Yield nodes computed from data alone, each with its test and its complaint."""
    kind = factor.kind.__name__
    counts = factor.parameters and factor.value.size  # Neither masked out nor a `Unit`.
    if factor.observed and counts and not factor.value.unknowns:
        axes = tuple(range(-len(factor.event_shape), 0))
        yield (
            factor.value,
            lambda x: np.isfinite(x).all(
                axes[: x.ndim] if x.ndim >= len(axes) else None
            ),
            "its observations contain NaN or infinity ({}). Drop those rows, or mask "
            "them with obs_mask= or numpyro.handlers.mask",
        )
    for name, constraint in parameter_constraints(factor).items():
        if constraint is not constraints.real and not factor.terms[name].unknowns:
            yield (
                factor.terms[name],
                constraint,
                f"the {name} of its {kind} is out of range ({{}}). It must satisfy "
                f"{constraint}",
            )
    if not factor.in_support.unknowns:
        yield (
            factor.in_support,
            np.asarray,
            f"an observation lies outside the support of {kind} ({{}}). Correct the "
            "data, or choose a distribution that allows it",
        )


def first(bad: np.ndarray, array: np.ndarray, by_vector: bool) -> str:
    """Show the first entry at fault, and its place."""
    place = tuple(map(int, np.argwhere(bad)[0]))
    where = f" at position {list(place)}" if place else ""
    try:
        entry = np.broadcast_to(array, bad.shape + array.shape[-1:] * by_vector)[place]
    except ValueError:  # The entry is a larger event.
        return where.strip() or "as a whole"
    return f"{entry}{where}"


def check_indices(model: Model, data: Data) -> None:
    """Refuse an index that is out of range, unless it is clipped, filled or masked.

    Indices may depend on the data, and on discrete latents in their last state.
    """
    last = {
        name: np.full(x.shape, x.num_states - 1, x.node.aval.dtype)
        for name, x in model.latents.items()
        if x.num_states
    }
    densities = {name: factor.log_prob for name, factor in model.factors.items()}
    found = [
        x
        for x in lookups(densities, model.deterministic)
        if x.indices.unknowns <= last.keys()
    ]
    arrays = host.compute([x.indices for x in found], model.known(data, last))
    for x, array in zip(found, arrays, strict=True):
        index = array[..., x.column] if array.ndim else array
        outside = index[(index < 0) | (index > x.size - x.width)]
        if outside.size and (site := affected_site(model, data, last, x)):
            raise ValueError(out_of_range(site, x.indices, int(outside[0]), x.size))


def affected_site(model: Model, data: Data, states: dict, lookup: Lookup) -> str | None:
    """The first site whose value changes with what indices out of range yield."""
    e, sites = lookup.equation, lookup.users()

    def both(data: Data, values: dict) -> list:
        values = values | states
        results = variants(e, model.evaluate(e.inputs, data, values))
        return [model.evaluate(sites, data, values, {e.outputs[0]: x}) for x in results]

    for a, b in points(model, data, both):
        for name in sites:
            pairs = zip(*map(jax.tree.leaves, (a[name], b[name])), strict=True)
            if not all(np.allclose(x, y, rtol=1e-12, atol=0) for x, y in pairs):
                return name
    return None


def out_of_range(site: str, node: Node, index: int, size: int) -> str:
    if index < 0 and any(e.name == "select_n" for e in ancestry([node])):
        index -= size  # JAX has already wrapped it once.
    remedy = "Indices count from 0: subtract 1 from labels that count from 1."
    if node.unknowns:
        latents = ", ".join(map(repr, sorted(node.unknowns)))
        remedy = f"The array needs an entry for every state of {latents}."
    return (
        f"Site {site!r} uses the index {index}, which is out of range for an axis of "
        f"size {size}; JAX would clamp or drop it in silence. {remedy}"
    )

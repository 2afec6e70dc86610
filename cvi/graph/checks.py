"""Refuse data that JAX would accept in silence, before any fitting."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.lax import GatherScatterMode as Mode
from numpyro.distributions import constraints

from cvi.graph import host
from cvi.graph.diagnose import points
from cvi.graph.expression import Equation, Node, ancestry
from cvi.graph.model import Data, Factor, Model


def check_values(model: Model, data: Data) -> None:
    """Refuse observations and fixed parameters that their distribution does not allow."""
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
    if factor.observed and not factor.value.unknowns and factor.parameters:
        axes = tuple(range(-len(factor.event_shape), 0))
        yield (
            factor.value,
            lambda x: np.isfinite(x).all(
                axes[: x.ndim] if x.ndim >= len(axes) else None
            ),
            "its observations contain NaN or infinity ({}). Drop those rows, or mask "
            "them with obs_mask= or numpyro.handlers.mask",
        )
    for name, constraint in fixed_constraints(factor.kind).items():
        if name in factor.terms and not factor.terms[name].unknowns:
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


def fixed_constraints(kind: Any) -> dict[str, Any]:
    """The constraints on a distribution's parameters that are cheap and say something."""
    declared = kind.arg_constraints if isinstance(kind.arg_constraints, dict) else {}
    return {
        name: constraint
        for name, constraint in declared.items()
        if not constraints.is_dependent(constraint)
        and constraint is not constraints.real
        and (constraint.event_dim == 0 or constraint is constraints.simplex)
    }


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
    sites = {name: factor.log_prob for name, factor in model.factors.items()}
    lookups = [
        (e, axis)
        for e in ancestry(jax.tree.leaves((sites, model.deterministic)))
        for axis in indexed_axes(e)
        if axis[0].unknowns <= last.keys()
    ]
    known = model.known(data, last)
    indices = host.compute([node for _, (node, *_) in lookups], known)
    for (e, (node, column, size, width)), index in zip(lookups, indices, strict=True):
        index = index[..., column] if index.ndim else index
        outside = index[(index < 0) | (index > size - width)]
        if outside.size and (site := affected_site(model, data, last, e)):
            raise ValueError(out_of_range(site, node, int(outside[0]), size))


def indexed_axes(e: Equation) -> list[tuple[Node, int, int, int]]:
    """For each axis indexed: the indices, their column, its size and the slice's."""
    shape, params = e.inputs[0].shape if e.inputs else (), e.params
    if e.name in ("dynamic_slice", "dynamic_update_slice"):
        widths = params.get("slice_sizes") or e.inputs[1].shape
        starts = e.inputs[len(e.inputs) - len(shape) :]
        return [(x, 0, n, w) for x, n, w in zip(starts, shape, widths, strict=True)]
    if e.name == "gather" and params["mode"] != Mode.CLIP and not is_filled(e):
        axes, widths = (
            params["dimension_numbers"].start_index_map,
            params["slice_sizes"],
        )
        return [(e.inputs[1], i, shape[a], widths[a]) for i, a in enumerate(axes)]
    # JAX's own routines on data, such as `repeat`, rely on dropped updates.
    if e.name.startswith("scatter") and params["mode"] != Mode.CLIP:
        axes = params["dimension_numbers"].scatter_dims_to_operand_dims
        if e.outputs[0].unknowns:
            return [(e.inputs[1], i, shape[a], 1) for i, a in enumerate(axes)]
    return []


def is_filled(gather: Equation) -> bool:
    """Whether the model chose a value for indices out of range; JAX's are extreme."""
    fill = gather.params["fill_value"]
    chosen = fill is not None and (abs(float(fill)) < 2**31 - 1 or np.isinf(fill))
    return gather.params["mode"] == Mode.FILL_OR_DROP and bool(chosen)


def affected_site(model: Model, data: Data, states: dict, e: Equation) -> str | None:
    """The first site whose value changes with what indices out of range yield."""

    def users(sites: Any) -> dict[str, Any]:
        return {n: x for n, x in sites.items() if e in ancestry(jax.tree.leaves(x))}

    sites = users({name: factor.log_prob for name, factor in model.factors.items()})
    sites = sites or users(model.deterministic)
    if e.name.startswith("dynamic"):
        return next(iter(sites))
    variants = [{"mode": Mode.FILL_OR_DROP}, {"mode": Mode.CLIP}]
    if e.name == "gather":
        fills = (0.25, 0.75) if e.outputs[0].aval.dtype.kind == "f" else (0, 1)
        variants = [variants[0] | {"fill_value": fill} for fill in fills]

    def under(variant: dict, data: Data, values: dict) -> Any:
        inputs = model.evaluate(e.inputs, data, values)
        result = e.source.primitive.bind(*inputs, **(e.params | variant))
        return model.evaluate(sites, data, values, {e.outputs[0]: result})

    def both(data: Data, values: dict) -> list:
        return [under(variant, data, values | states) for variant in variants]

    for a, b in points(model, data, both):
        for name in sites:
            pairs = zip(*map(jax.tree.leaves, (a[name], b[name])), strict=True)
            if not all(np.allclose(x, y, rtol=1e-6, atol=0) for x, y in pairs):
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

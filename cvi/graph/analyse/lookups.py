"""Find where a graph indexes an array without saying what to do out of range."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.lax import GatherScatterMode as Mode

from cvi.graph.expression import Equation, Node, Nodes, NodeValue, ancestry, derive
from cvi.graph.primitives import nested, scan_layout

SiteNodes = Mapping[str, Nodes]  # By name.
# These clamp their indices, and have no mode that says otherwise.
SLICES = ("dynamic_slice", "dynamic_update_slice")


class Lookup(NamedTuple):
    """The indexing of one axis."""

    equation: Equation
    users: Callable[[], SiteNodes]  # The nodes in which a wrong result would show.
    indices: Node
    column: int  # Of the last axis of `indices`.
    size: int
    width: int  # Of the slice that starts at each index.


def lookups(densities: SiteNodes, others: SiteNodes) -> Iterator[Lookup]:
    """Yield every lookup; one that a density uses is judged by the densities alone."""

    def users(e: Equation) -> SiteNodes:
        def among(sites: SiteNodes) -> SiteNodes:
            return {n: x for n, x in sites.items() if e in ancestry(jax.tree.leaves(x))}

        return among(densities) or among(others)

    for e in ancestry(jax.tree.leaves((densities, others))):
        yield from within(e, partial(users, e))


def within(e: Equation, users: Callable[[], SiteNodes]) -> Iterator[Lookup]:
    yield from (Lookup(e, users, *axis) for axis in indexed_axes(e))
    if e.name in ("cond", "scan") and has_lookup(e):
        if opened not in (memo := e.outputs[0].memo):
            memo[opened] = opened(e)
        results, carries = memo[opened]
        for inner in ancestry(results, e.inputs):
            for x in within(inner, lambda: {next(iter(users())): results}):
                if all(
                    carry.equation not in ancestry([x.indices]) for carry in carries
                ):
                    yield x


def has_lookup(e: Equation) -> bool:
    names = (eqn.primitive.name for eqn in nested([e.source]))
    return any(name.startswith(("gather", "scatter", *SLICES)) for name in names)


def opened(e: Equation) -> tuple[list[Node], list[Node]]:
    """All branches, or all steps from the first carry; and copies of that carry."""

    def branches(which: Any, *operands: Any) -> list:
        cases = [jaxpr_as_fun(branch)(*operands) for branch in e.params["branches"]]
        return [jax.lax.select_n(which, *case) for case in zip(*cases, strict=True)]

    def steps(fixed: Sequence[Any], rows: Sequence[Any]) -> list:
        step = partial(jaxpr_as_fun(e.params["jaxpr"]), *fixed)
        return jax.vmap(step, axis_size=e.params["length"])(*rows)

    if e.name == "cond":
        return derive(branches, *e.inputs), []
    start, count = scan_layout(e.params)
    carries = [derive(jnp.copy, x) for x in e.inputs[start : start + count]]
    return derive(
        steps, [*e.inputs[:start], *carries], e.inputs[start + count :]
    ), carries


def indexed_axes(e: Equation) -> list[tuple[Node, int, int, int]]:
    """For each axis indexed: the indices, their column, its size and the slice's."""
    shape, params = e.inputs[0].shape if e.inputs else (), e.params
    if e.name in SLICES:
        widths = params["slice_sizes"] if "slice_sizes" in params else e.inputs[1].shape
        starts = e.inputs[len(e.inputs) - len(shape) :]
        return [(x, 0, n, w) for x, n, w in zip(starts, shape, widths, strict=True)]
    if e.name == "gather" and not is_deliberate(params):
        axes, widths = (
            params["dimension_numbers"].start_index_map,
            params["slice_sizes"],
        )
        return [(e.inputs[1], i, shape[a], widths[a]) for i, a in enumerate(axes)]
    # JAX's own routines on data, such as `repeat`, rely on dropped updates.
    if (
        e.name.startswith("scatter")
        and e.outputs[0].unknowns
        and params["mode"] != Mode.CLIP
    ):
        axes = params["dimension_numbers"].scatter_dims_to_operand_dims
        return [(e.inputs[1], i, shape[a], 1) for i, a in enumerate(axes)]
    return []


def is_deliberate(gather: dict[str, Any]) -> bool:
    """Whether the model asked to clip or to fill, which JAX's defaults can resemble."""
    if gather["mode"] == Mode.CLIP:  # A batched `dynamic_slice` collapses no axis.
        return bool(gather["dimension_numbers"].collapsed_slice_dims)
    fill = gather["fill_value"]
    if gather["mode"] != Mode.FILL_OR_DROP or fill is None:
        return False
    # The default fills are NaN and the extreme integers.
    whole = np.issubdtype(np.result_type(fill), np.integer)
    return abs(int(fill)) < 2**31 - 1 if whole else bool(fill == fill)


def variants(e: Equation, inputs: Sequence[NodeValue]) -> list[jax.Array]:
    """Two results of a lookup that differ only where its indices are out of range."""
    aval = e.outputs[0].aval
    fills = (0.25, 0.75) if jnp.issubdtype(aval.dtype, jnp.floating) else (0, 1)
    if e.name in SLICES:
        return [jnp.full(aval.shape, fill, aval.dtype) for fill in fills]
    changes = [{"mode": Mode.FILL_OR_DROP}, {"mode": Mode.CLIP}]
    if e.name == "gather":
        changes = [{"mode": Mode.FILL_OR_DROP, "fill_value": fill} for fill in fills]
    return [e.source.primitive.bind(*inputs, **(e.params | x)) for x in changes]

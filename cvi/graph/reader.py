"""Trace a NumPyro model abstractly, without running or compiling anything."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import ClosedJaxpr
from numpyro.distributions import biject_to

from cvi.graph import sites
from cvi.graph.arguments import Arguments, splits
from cvi.graph.assemble import Layout, assemble, outputs, random_sites, self_bounded
from cvi.graph.closures import may_be_rounded, with_new_views
from cvi.graph.expression import Node, splice
from cvi.graph.failures import explain_failure, refuse_state
from cvi.graph.fingerprint import structure
from cvi.graph.loops import split_control_flow
from cvi.graph.model import Data, Model
from cvi.graph.precision import trace
from cvi.graph.running import (
    Trace,
    is_latent,
    placeholder,
    run,
    this_step,
    whole_plates,
)
from cvi.graph.sites import Site

SEED = np.uint32(0)


@dataclass(frozen=True)
class Reading:
    """A traced model, before its graph is built."""

    data: Data
    fingerprint: Hashable  # Equal for two readings that differ in their data alone.
    build: Callable[[], Model]
    function: Callable[..., Any]
    arguments: Callable[[Data], Arguments]  # Those that hold the given data.


def read(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict,
    plates: Callable[..., whole_plates] = whole_plates,
    given: Sequence[Any] = (),
) -> Reading:
    """Trace a model with its arrays abstract or, if it needs their values, concrete.

    The handler `plates(*given)` picks each plate's rows; `given` lead the data.
    """
    arguments, failures = (tuple(args), kwargs), []
    for arrays, merge in splits(arguments):
        try:
            reading = read_with(model, arrays, merge, plates, given)
            if may_be_rounded(reading.data):
                return read_with(with_new_views(model), arrays, merge, plates, given)
            return reading
        except Exception as error:
            if not arrays:
                failures.append((error, merge(arrays)))
    # A plain TypeError or AttributeError may only mean a frame in the wrong form.
    error, concrete = min(
        failures[:-1], key=lambda pair: type(pair[0]) in (TypeError, AttributeError)
    )
    explain_failure(model, arguments, concrete, error)
    raise error


def read_with(
    model: Callable[..., Any],
    arrays: list[Any],
    merge: Callable[[Any], Arguments],
    plates: Callable[..., whole_plates] = whole_plates,
    leading: Sequence[Any] = (),
) -> Reading:
    """Trace twice: for the shapes of the unknowns, then with them as inputs."""
    arrays, count, layout = [*leading, *arrays], len(leading), Layout()
    nested: set[str] = set()

    def arguments(data: Data) -> Arguments:
        return merge(data[count : len(arrays)])

    def call(data: Data, value_of: Callable, seed: Any = 0) -> Trace:
        handler = plates(*data[:count])
        layout.subsamples = handler.subsamples
        return run(model, arguments(data), value_of, handler, seed)

    def discover(data: Data) -> tuple[dict, dict, dict]:
        found = call(data, placeholder).items()
        # NumPyro cannot give a latent a value through two scans, so it is left random.
        nested.update(n for n, s in found if len(s["scans"]) > 1)
        return (
            {n: s["value"] for n, s in found if is_latent(s)},
            {n: s["value"] for n, s in found if s["type"] == "param"},
            {n: (s["initial"], s["value"]) for n, s in found if s["type"] == "mutable"},
        )

    def everything(data: Data, unknowns: dict, free: dict, seed: Any) -> dict[str, Any]:
        def value_of(site: Site) -> Any:
            given = site["type"] != "plate" and site["name"] not in nested
            return unknowns.get(site["name"]) if given else None

        def unroll(site: Site) -> Any:
            if not is_latent(site) or site["name"] not in free:
                return value_of(site)
            return biject_to(site["fn"].support)(free[site["name"]][this_step(site)])

        found, again = outputs(call(data, value_of, seed), layout), {}
        if free:
            again = call(data, unroll, seed)
        supports = {
            n: sites.as_executed(again[n], sites.support_of(again[n])) for n in free
        }
        return found | {"unrolled": supports}

    first, shapes = trace(discover, arrays)
    latents, params, states = shapes
    if states:
        refuse_state(as_tree(first, shapes, [Node(x) for x in first.in_avals], [])[2])

    def reading(chained: Collection[str]) -> Reading:
        free = {
            name: jax.ShapeDtypeStruct(layout.latents[name][0], latents[name].dtype)
            for name in chained
        }
        second, results = trace(everything, arrays, latents | params, free, SEED)
        closed = (second, first) if params else (second,)

        def build() -> Model:
            data = [Node(aval) for aval in second.in_avals[: len(arrays)]]
            nodes = [unknowns(latents | params), unknowns(free)]
            seed = Node(second.in_avals[-1], constant=SEED)
            inputs = [*data, *jax.tree.leaves(nodes), seed]
            found = as_tree(second, results, inputs, captured := [])
            initial = as_tree(first, shapes, data, captured)[1] if params else {}
            random = random_sites(second, results)
            return assemble(
                data + captured, *nodes, initial, found, layout, seed, random
            )

        tree, jaxprs = jax.tree.structure(results), [x.jaxpr for x in closed]
        key = (tree, repr(layout), tuple(map(structure, jaxprs)))
        data = [*arrays, *(const for jaxpr in closed for const in jaxpr.consts)]
        return Reading(data, key, build, model, arguments)

    plain = reading(())
    if arrays and (None, None) in layout.latents.values():
        raise ValueError(
            "The data may bound a discrete latent, so they must be concrete."
        )
    chained = self_bounded(plain.build()) if layout.bounded_in_scan else ()
    return reading(chained) if chained else plain


def unknowns(shapes: dict[str, Any]) -> dict[str, Any]:
    """Make input nodes for pytrees, each of which depends on its own name."""

    def node(path: tuple, x: Any) -> Node:
        return Node(jax.core.ShapedArray(x.shape, x.dtype), frozenset([path[0].key]))

    return jax.tree.map_with_path(node, shapes)


def as_tree(
    closed: ClosedJaxpr, shapes: Any, inputs: list[Node], captured: list[Node]
) -> Any:
    """Splice a jaxpr; the arrays that it captures become inputs, in `captured`."""
    own = [Node(var.aval) for var in closed.jaxpr.constvars]
    captured += own
    return jax.tree.structure(shapes).unflatten(
        splice(closed, inputs, own, split_control_flow)
    )

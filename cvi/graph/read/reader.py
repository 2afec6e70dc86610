"""Trace a NumPyro model abstractly, without running or compiling anything."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.core
import numpy as np
from numpyro.distributions import biject_to

from cvi.devices.arrays import AnyArray
from cvi.graph.expression import Node, derive, splice
from cvi.graph.model import Data, Model
from cvi.graph.read import sites
from cvi.graph.read.arguments import Arguments, ModelFunction, concrete, splits
from cvi.graph.read.assemble import (
    Skeleton,
    assemble_model,
    outputs,
    random_sites,
    self_bounded,
)
from cvi.graph.read.closures import may_be_rounded, with_new_views
from cvi.graph.read.failures import explain_failure, refuse_state
from cvi.graph.read.fingerprint import structure
from cvi.graph.read.loops import split_control_flow
from cvi.graph.read.precision import trace
from cvi.graph.read.running import (
    Trace,
    is_latent,
    placeholder,
    run,
    this_step,
    whole_plates,
)
from cvi.graph.read.sites import Site
from cvi.graph.read.widening import Traced

SEED = np.uint32(0)  # Any will do: a density that depends on it is refused.


@dataclass(frozen=True)
class Reading:
    """A traced model, before its graph is built."""

    data: Data
    fingerprint: Hashable  # Equal for two readings that differ in their data alone.
    build: Callable[[], Model]
    function: ModelFunction
    arguments: Callable[[Data], Arguments]  # Those that hold the given data.
    traced_graph: bool = False  # Whether concrete arguments might show a sparse prior.


def read(
    model: ModelFunction,
    args: Sequence[object],
    kwargs: dict,
    plates: Callable[..., whole_plates] = whole_plates,
    given: Sequence[AnyArray] = (),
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
    error, given = min(
        failures[:-1], key=lambda pair: type(pair[0]) in (TypeError, AttributeError)
    )
    explain_failure(model, arguments, given, error)
    raise error


def settled(reading: Reading) -> Reading:
    """Read again with concrete arguments, if they hold the graph of a `CAR`.

    Its edges are then known, and NumPyro finds its eigenvalues once. This is only for
    data that will not be traced later.
    """
    if reading.traced_graph:
        with suppress(Exception):  # The model may need them to be JAX's arrays.
            given = concrete(reading.arguments(reading.data))
            if not (again := read_with(reading.function, *given)).traced_graph:
                return again
    return reading


def read_with(
    model: ModelFunction,
    arrays: Data,
    merge: Callable[[Data], Arguments],
    plates: Callable[..., whole_plates] = whole_plates,
    leading: Sequence[AnyArray] = (),
) -> Reading:
    """Trace twice: for the shapes of the unknowns, then with them as inputs."""
    call = ModelCall(model, [*leading, *arrays], len(leading), merge, plates)
    first = trace(call.discover, call.arrays)
    if first.shapes["states"]:
        inputs = [Node(aval) for aval in first.closed.in_avals]
        refuse_state(nodes_of(first, inputs)[0]["states"])
    reading = call.reading(first, chained=())
    if call.arrays and (None, None) in call.skeleton.latents.values():
        raise ValueError(
            "The data may bound a discrete latent, so they must be concrete."
        )
    chained = self_bounded(reading.build()) if call.skeleton.bounded_in_scan else ()
    return call.reading(first, chained) if chained else reading


@dataclass(frozen=True)
class ModelCall:
    """One way to call a model, with the functions that are traced to read it."""

    model: ModelFunction
    arrays: Data
    leading: int  # The arrays that go to `plates`; the rest go to `merge`.
    merge: Callable[[Data], Arguments]
    plates: Callable[..., whole_plates]
    skeleton: Skeleton = field(default_factory=Skeleton)
    # NumPyro cannot give a site a value through two scans, so these are left random.
    nested: set[str] = field(default_factory=set)

    def arguments(self, data: Data) -> Arguments:
        return self.merge(data[self.leading : len(self.arrays)])

    def record(self, data: Data, value_of: Callable, seed: Any = 0) -> Trace:
        plates = self.plates(*data[: self.leading])
        self.skeleton.subsamples = plates.subsamples
        return run(self.model, self.arguments(data), value_of, plates, seed)

    def discover(self, data: Data) -> dict[str, dict]:
        """Placeholders for the latents, initial params, and states before and after."""
        found = self.record(data, placeholder).items()
        self.nested.update(n for n, s in found if len(s["scans"]) > 1)
        states = [(n, s) for n, s in found if s["type"] == "mutable"]
        return {
            "latents": {n: s["value"] for n, s in found if is_latent(s)},
            "params": {n: s["value"] for n, s in found if s["type"] == "param"},
            "states": {n: (s["initial"], s["value"]) for n, s in states},
        }

    def everything(self, data: Data, values: dict, free: dict, seed: Any) -> dict:
        """Every site's arrays, and the supports that the `free` values give."""

        def value_of(site: Site) -> Any:
            given = site["type"] != "plate" and site["name"] not in self.nested
            return values.get(site["name"]) if given else None

        def unroll(site: Site) -> Any:
            if not is_latent(site) or site["name"] not in free:
                return value_of(site)
            return biject_to(site["fn"].support)(free[site["name"]][this_step(site)])

        found = outputs(self.record(data, value_of, seed), self.skeleton)
        again = self.record(data, unroll, seed) if free else {}
        return found | {
            "unrolled": {n: sites.substituted_support(again[n]) for n in free}
        }

    def reading(self, first: Traced, chained: Collection[str]) -> Reading:
        """Trace again; `chained` names the latents that bound themselves."""
        latents, params = first.shapes["latents"], first.shapes["params"]
        free = {
            n: jax.ShapeDtypeStruct(self.skeleton.latents[n][0], latents[n].dtype)
            for n in chained
        }
        second = trace(self.everything, self.arrays, latents | params, free, SEED)
        closed = [second.closed, first.closed] if params else [second.closed]
        data = [*self.arrays, *(const for jaxpr in closed for const in jaxpr.consts)]
        jaxprs = tuple(
            (*structure(x.jaxpr), *map(lone_number, x.consts)) for x in closed
        )
        key = jax.tree.structure(second.shapes), repr(self.skeleton), jaxprs
        build = partial(self.build, first, second, free)
        return Reading(
            data, key, build, self.model, self.arguments, self.skeleton.traced_graph
        )

    def build(self, first: Traced, second: Traced, free: dict) -> Model:
        avals, params = second.closed.in_avals, first.shapes["params"]
        data = [Node(aval) for aval in avals[: len(self.arrays)]]
        values, free = unknowns(first.shapes["latents"] | params), unknowns(free)
        seed = Node(avals[-1], constant=SEED)
        found, captured = nodes_of(second, jax.tree.leaves((data, values, free, seed)))
        initial, more = nodes_of(first, data) if params else ({"params": {}}, [])
        found |= {"values": values, "free": free, "initial": initial["params"]}
        random = random_sites(*second)
        return assemble_model(
            data + captured + more, found, self.skeleton, seed, random
        )


def unknowns(shapes: dict[str, Any]) -> dict[str, Any]:
    """Make input nodes for pytrees, each of which depends on its own name."""

    def node(path: tuple, x: Any) -> Node:
        return Node(jax.core.ShapedArray(x.shape, x.dtype), frozenset([path[0].key]))

    return jax.tree.map_with_path(node, shapes)


def lone_number(x: object) -> float | None:
    """The number in a captured array of one, as NumPyro makes of a scalar parameter."""
    single = isinstance(x, np.ndarray) and x.size == 1 and x.dtype.kind in "fi"
    return x.item() if single and np.isfinite(x).all() else None


def as_stated(node: Node, x: object) -> Node:
    if (value := lone_number(x)) is None:
        return node
    return derive(lambda: jax.lax.full(node.shape, value, node.aval.dtype))


def nodes_of(traced: Traced, inputs: list[Node]) -> tuple[Any, list[Node]]:
    """A traced function's results, and further inputs for the arrays it captures."""
    captured = [Node(var.aval) for var in traced.closed.jaxpr.constvars]
    stated = list(map(as_stated, captured, traced.closed.consts))
    results = splice(traced.closed, inputs, stated, split_control_flow)
    return jax.tree.structure(traced.shapes).unflatten(results), captured

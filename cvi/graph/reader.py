"""Trace a NumPyro model abstractly, without running or compiling anything."""

from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from numpyro import handlers
from numpyro.distributions import Distribution, constraints
from numpyro.primitives import Messenger

from cvi.graph import sites
from cvi.graph.arguments import Arguments, splits, unusable
from cvi.graph.closures import may_be_rounded, with_new_views
from cvi.graph.expression import Node, splice
from cvi.graph.loops import split_scan
from cvi.graph.model import Data, Factor, Latent, Model, Param
from cvi.graph.sites import Site

Trace = dict[str, Site]
NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class whole_plates(Messenger):
    """Give every plate all of its rows."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate":
            size, msg["subsample_size"] = msg["args"]
            msg["args"], msg["value"] = (size, None), jnp.arange(size)


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def placeholder(site: Site) -> Any:
    """Stand in for a latent whose value does not matter."""
    if not is_latent(site) or site["value"] is not None:
        return None
    shape = site["fn"].shape(site["kwargs"]["sample_shape"])
    return jnp.zeros(shape, int if site["fn"].support.is_discrete else float)


@contextmanager
def unchecked_parameters() -> Generator[None]:
    """Skip the check of a distribution's parameters, which runs and compiles eagerly.

    Turning validation off instead would change the model: a `log_prob` that it calls
    would no longer be -inf outside the support. `cvi.graph.checks` checks parameters.
    """
    original, skip = Distribution.validate_args, lambda self, strict=True: None
    Distribution.validate_args = skip
    try:
        yield
    finally:
        Distribution.validate_args = original


def run(
    model: Callable[..., Any],
    arguments: Arguments,
    value_of: Callable,
    plates: Callable[[], Messenger] = whole_plates,
) -> Trace:
    """Record one call of the model, out of sight of the caller's handlers."""
    args, kwargs = arguments
    with (
        unchecked_parameters(),
        handlers.block(),
        handlers.trace() as trace,
        handlers.seed(rng_seed=0),
        handlers.substitute(substitute_fn=value_of),
        plates(),
    ):
        model(*args, **kwargs)
    return trace


@dataclass(frozen=True)
class Reading:
    """A traced model, before its graph is built."""

    data: Data
    fingerprint: Hashable  # Equal for two readings that differ in their data alone.
    build: Callable[[], Model]


def read(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict,
    plates: Callable[..., Messenger] = whole_plates,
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
    if isinstance(error, NEEDS_A_VALUE):
        explain_control_flow(model, concrete, error)
    if faults := unusable(model, arguments):
        failure = f"The model failed with {type(error).__name__}: {error}"
        raise ValueError("\n".join([failure, *faults])) from error
    raise error


def read_with(
    model: Callable[..., Any],
    arrays: list[Any],
    merge: Callable[[Any], Arguments],
    plates: Callable[..., Messenger] = whole_plates,
    leading: Sequence[Any] = (),
) -> Reading:
    """Trace twice: for the shapes of the unknowns, then with them as inputs."""
    arrays, count = [*leading, *arrays], len(leading)
    layout: dict[str, dict[str, Any]] = {
        "latents": {},
        "factors": {},
        "order": {},
        "subsamples": {},
    }

    def call(arrays: list[Any], value_of: Callable) -> Trace:
        handler = partial(plates, *arrays[:count])
        return run(model, merge(arrays[count:]), value_of, handler)

    def discover(arrays: list[Any]) -> tuple[dict, dict]:
        trace = call(arrays, placeholder)
        latents = {n: s["value"] for n, s in trace.items() if is_latent(s)}
        return latents, {
            n: s["value"] for n, s in trace.items() if s["type"] == "param"
        }

    def everything(arrays: list[Any], unknowns: dict[str, Any]) -> dict[str, Any]:
        def value_of(site: Site) -> Any:
            return unknowns.get(site["name"]) if site["type"] != "plate" else None

        return outputs(call(arrays, value_of), layout)

    first, (latents, params) = jax.make_jaxpr(discover, return_shape=True)(arrays)
    unknowns = latents | params
    second, shapes = jax.make_jaxpr(everything, return_shape=True)(arrays, unknowns)
    if arrays and (None, None) in layout["latents"].values():
        raise ValueError(
            "The data may bound a discrete latent, so they must be concrete."
        )
    tree = jax.tree.structure(shapes)
    closed = (second, first) if params else (second,)
    data = [*arrays, *(const for jaxpr in closed for const in jaxpr.consts)]

    def build() -> Model:
        given = [Node(aval) for aval in second.in_avals[: len(arrays)]]
        nodes = {
            name: jax.tree.map(lambda x, name=name: unknown(name, x), value)
            for name, value in unknowns.items()
        }
        captured, results = open_up(second, given + jax.tree.leaves(nodes))
        initial = {}
        if params:
            more, values = open_up(first, given)
            captured += more
            _, initial = jax.tree.structure((latents, params)).unflatten(values)
        return assemble(
            given + captured, nodes, initial, tree.unflatten(results), layout
        )

    key = (tree, repr(layout), tuple(structure(jaxpr.jaxpr) for jaxpr in closed))
    return Reading(data, key, build)


def unknown(name: str, x: Any) -> Node:
    return Node(jax.core.ShapedArray(x.shape, x.dtype), frozenset([name]))


def open_up(closed: ClosedJaxpr, inputs: list[Node]) -> tuple[list[Node], list[Node]]:
    """Splice a jaxpr with its captured arrays as further inputs."""
    captured = [Node(var.aval) for var in closed.jaxpr.constvars]
    return captured, splice(closed, inputs, captured, rewrite=split_scan)


def outputs(trace: Trace, layout: dict) -> dict[str, Any]:
    """Collect a trace's arrays, and note what is static in `layout`."""
    found: dict[str, Any] = {"factors": {}, "supports": {}, "deterministic": {}}
    for name, site in trace.items():
        layout["order"][name] = site["type"]
        if site["type"] == "deterministic":
            found["deterministic"][name] = jax.tree.map(jnp.asarray, site["value"])
        elif site["type"] == "plate" and site.get("subsample_size") is not None:
            layout["subsamples"][name] = site["subsample_size"]
        elif site["type"] == "param":
            found["supports"][name] = site["kwargs"].get("constraint", constraints.real)
        elif site["type"] == "sample":
            value = site["value"]
            if is_latent(site):
                support = found["supports"][name] = site["fn"].support
                layout["latents"][name] = (
                    (None, sites.num_states(site))
                    if support.is_discrete
                    else (sites.free_shape(support, value.shape), None)
                )
            for part in filter(None, (site, sites.padding(site))):
                found["factors"][part["name"]] = sites.density(part, value)
                layout["factors"][part["name"]] = (
                    sites.kind(part),
                    part["is_observed"],
                    tuple(part["cond_indep_stack"]),
                    part["fn"].event_dim,
                    sites.unwrap(part["fn"])[0].event_shape,
                )
    return found


def assemble(
    data: list[Node], unknowns: dict, initial: dict, found: dict, layout: dict
) -> Model:
    supports, order = found["supports"], layout["order"]
    return Model(
        tuple(data),
        {
            n: Latent(n, unknowns[n], supports[n], *s)
            for n, s in layout["latents"].items()
        },
        {n: Param(n, unknowns[n], x, supports[n]) for n, x in initial.items()},
        {n: Factor(n, *s, **found["factors"][n]) for n, s in layout["factors"].items()},
        {n: found["deterministic"][n] for n in order if order[n] == "deterministic"},
        layout["subsamples"],
    )


def structure(jaxpr: Jaxpr) -> Hashable:
    """Reduce a jaxpr, less the arrays it captures, to a value that can be compared."""
    names: dict = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return names[atom]

    steps: list[Hashable] = [tuple(var.aval for var in names)]
    for eqn in jaxpr.eqns:
        # A custom derivative is a fresh closure in every trace.
        custom = eqn.primitive.name.startswith("custom_")
        params = [eqn.params.get("call_jaxpr", eqn.params)] if custom else eqn.params
        steps.append((eqn.primitive, *map(name, eqn.invars), fingerprint(params)))
        names.update({var: (len(steps), i) for i, var in enumerate(eqn.outvars)})
    return (*steps, *map(name, jaxpr.outvars))


def fingerprint(x: Any) -> Hashable:
    """Reduce a parameter to a value that is equal for equal computations."""
    if isinstance(x, ClosedJaxpr):  # In newer JAX, every jaxpr is one.
        return structure(x.jaxpr), fingerprint(x.consts)
    if isinstance(x, Jaxpr):
        return structure(x)
    if isinstance(x, dict):
        return fingerprint(list(x.items()))
    if isinstance(x, list | tuple):
        return tuple(map(fingerprint, x))
    if isinstance(x, np.ndarray | jax.Array):
        return np.asarray(x).tobytes()
    return x if isinstance(x, Hashable) else repr(x)


def explain_control_flow(
    model: Callable[..., Any], arguments: Arguments, error: Exception
) -> None:
    """Find the latent whose value Python asked for, making one abstract at a time."""
    seen: list[str] = []

    def attempt(abstract: str | None, zero: Any) -> None:
        def value_of(site: Site) -> Any:
            if (value := placeholder(site)) is None:
                return None
            if site["name"] not in seen:
                seen.append(site["name"])
            value = site["fn"].support.feasible_like(value)
            return value + zero if site["name"] == abstract else value

        with jax.ensure_compile_time_eval():
            run(model, arguments, value_of)

    try:
        attempt(None, 0)
    except Exception:  # The model fails even when every latent is concrete.
        return
    for name in seen:
        try:
            jax.eval_shape(lambda zero, name=name: attempt(name, zero), 0)
        except NEEDS_A_VALUE:
            raise ValueError(
                f"The model uses the value of the latent {name!r} in Python control "
                "flow (an `if`, a loop or a NumPy call), which JAX cannot trace. "
                "Use jax.numpy.where, jax.lax.cond or jax.numpy functions instead."
            ) from error

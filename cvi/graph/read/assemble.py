"""From the sites of a trace to arrays, and from their nodes to a `Model`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro.distributions import constraints

from cvi.graph.expression import Node
from cvi.graph.limits import Limit, limits
from cvi.graph.model import Factor, Latent, Model, Param
from cvi.graph.read import sites
from cvi.graph.read.running import Trace, is_latent
from cvi.graph.read.sites import Site
from cvi.graph.read.terms import has_traced_graph


@dataclass
class Skeleton:
    """What is static about a model's sites, by name and in the order of execution."""

    latents: dict[str, tuple] = field(default_factory=dict)
    factors: dict[str, tuple] = field(default_factory=dict)
    limits: dict[str, list[Limit]] = field(default_factory=dict)
    order: dict[str, str] = field(default_factory=dict)
    scanned: dict[str, bool] = field(default_factory=dict)
    subsamples: dict[str, int] = field(default_factory=dict)
    bounded_in_scan: bool = False
    traced_graph: bool = False  # Whether a `CAR` has an abstract adjacency matrix.


def outputs(trace: Trace, skeleton: Skeleton) -> dict[str, Any]:
    """Collect a trace's arrays, and note what is static in `skeleton`."""
    found: dict[str, Any] = {
        key: {} for key in ("factors", "limits", "supports", "deterministic")
    }
    for name, site in trace.items():
        skeleton.order[name], skeleton.scanned[name] = site["type"], bool(site["scans"])
        if site["type"] == "deterministic":
            found["deterministic"][name] = jax.tree.map(jnp.asarray, site["value"])
        elif site["type"] == "param":
            found["supports"][name] = site["kwargs"].get("constraint", constraints.real)
        elif site["type"] == "sample":
            if is_latent(site):
                support = found["supports"][name] = sites.substituted_support(site)
                skeleton.latents[name] = sites.form(site)
                if site["scans"] and jax.tree.leaves(support):
                    skeleton.bounded_in_scan = True
            for part in filter(None, (site, sites.padding(site))):
                note_factor(part, found, skeleton)
    return found


def note_factor(site: Site, found: dict[str, Any], skeleton: Skeleton) -> None:
    name, fn = site["name"], site["fn"]
    base, mask = sites.unwrap(fn)
    skeleton.traced_graph |= has_traced_graph(base)
    pairs = [] if mask is False else list(limits(base, *site.get("made", ())))
    if site["scale"] is not None:
        pairs.append(
            (Limit("handler", "scale", constraints.nonnegative), site["scale"])
        )
    skeleton.limits[name] = [limit for limit, _ in pairs]
    found["limits"][name] = [value for _, value in pairs]
    found["factors"][name] = sites.density(site, site["value"])
    skeleton.factors[name] = (
        sites.kind(site),
        site["is_observed"],
        tuple(site["cond_indep_stack"]),
        fn.event_dim,
        base.event_shape,
    )


def random_sites(closed: ClosedJaxpr, results: dict[str, Any]) -> tuple[str, ...]:
    """The sites whose arrays depend on the last input of the jaxpr, its seed."""
    owners = [path[1].key for path, _ in jax.tree.leaves_with_path(results)]

    def is_random(*names: str) -> bool:
        return dce_jaxpr(closed.jaxpr, [owner in names for owner in owners])[1][-1]

    names = [*results["factors"], *results["deterministic"]]
    return tuple(filter(is_random, names)) if is_random(*names) else ()


def assemble_model(
    data: list[Node],
    found: dict[str, Any],
    skeleton: Skeleton,
    seed: Node,
    random: tuple[str, ...],
) -> Model:
    supports, unrolled, order = found["supports"], found["unrolled"], skeleton.order
    unknowns, free = found["values"], found["free"]
    latents = {
        n: Latent(n, unknowns[n], supports[n], *form, free.get(n), unrolled.get(n))
        for n, form in skeleton.latents.items()
    }
    factors = {
        n: Factor(
            n,
            *static,
            **found["factors"][n],
            limits=tuple(zip(skeleton.limits[n], found["limits"][n], strict=True)),
        )
        for n, static in skeleton.factors.items()
    }
    params = {
        n: Param(n, unknowns[n], x, supports[n], skeleton.scanned[n])
        for n, x in found["initial"].items()
    }
    return Model(
        tuple(data),
        {name: latents[name] for name in after_bounds(latents)},
        params,
        factors,
        {n: found["deterministic"][n] for n in order if order[n] == "deterministic"},
        dict(skeleton.subsamples),
        seed,
        random,
    )


def after_bounds(latents: Mapping[str, Latent], *names: str) -> list[str]:
    """List latents, by default all, each after those that bound it."""
    seen, order = set(), []

    def visit(name: str) -> None:
        if name not in seen:
            seen.add(name)
            for bound in filter(latents[name].bounds.__contains__, latents):
                visit(bound)
            order.append(name)

    for name in names or latents:
        visit(name)
    return order


def self_bounded(model: Model) -> list[str]:
    """The latents that bound themselves, through the carry of a scan."""
    latents = model.latents
    return [
        name
        for name, latent in latents.items()
        if not latent.discrete
        and any(name in latents[other].bounds for other in after_bounds(latents, name))
    ]

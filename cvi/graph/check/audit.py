"""Hold a reading against NumPyro's own log density, site by site."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Wrapped
from numpyro import handlers
from numpyro.infer.util import compute_log_probs
from numpyro.primitives import Messenger

from cvi.devices.arrays import Tree
from cvi.devices.compile import FEW, jit
from cvi.devices.sharded import fetch, from_shards
from cvi.graph.expression import Node, Nodes, evaluate, splice
from cvi.graph.model import Data, Model, Values, per_model
from cvi.graph.read import sites
from cvi.graph.read.fingerprint import structure
from cvi.graph.read.precision import trace
from cvi.graph.read.reader import Reading
from cvi.graph.read.running import is_latent, isolated, whole_plates
from cvi.graph.read.widening import Traced

# Two sums agree within these nats, plus these shares of the sum of their terms' sizes.
# A gap that is the same at every draw is allowed the rounding of float32 constants.
NATS, VARYING, STEADY = 1e-3, 1e-6, 1e-3


class Sums(NamedTuple):
    """One site, at one draw or several."""

    numpyro: np.ndarray  # Its log density.
    ours: np.ndarray
    size: np.ndarray  # Of the terms of that sum.
    inside: np.ndarray  # Whether a latent lies in its support.

    def agree(self) -> bool:
        finite = np.isfinite(self.numpyro)
        if not np.array_equal(finite, np.isfinite(self.ours)):
            return False
        gap, size = self.ours[finite] - self.numpyro[finite], self.size[finite]
        steady = np.all(np.abs(gap) <= NATS + STEADY * size)
        return bool(
            steady and np.all(np.abs(gap - gap[:1]) <= NATS + VARYING * size.sum())
        )


@dataclass(frozen=True, eq=False)
class Audit:
    """NumPyro's density of the model as it was called, beside ours."""

    reading: Reading
    model: Model

    @cached_property
    def types(self) -> dict[str, Tree]:
        return jax.tree.map(lambda node: node.aval, self.model.unknowns)

    @cached_property
    def traced(self) -> Traced:
        """NumPyro's side, which is traced anew for every fit."""

        def reference(data: Data, values: Values) -> dict[str, tuple]:
            if self.model.summed:  # NumPyro has no such density; the whole is audited.
                return {}
            function = handlers.seed(as_arrays(whole_plates(self.reading.function)), 0)
            args, kwargs = self.reading.arguments(data)
            with isolated():
                sums, found = compute_log_probs(function, args, kwargs, dict(values))
            return {name: (sums[name], is_inside(found[name])) for name in sums}

        return trace(reference, [node.aval for node in self.model.data], self.types)

    @cached_property
    def program(self) -> Wrapped:
        return compile_sums(self.model, Reference.of(self.traced))

    def arguments(self, values: Values | None = None) -> tuple:
        """What `program` takes; zeros by default."""
        values = values or jax.tree.map(lambda x: np.zeros(x.shape), self.types)
        typed = jax.tree.map(
            lambda x, aval: np.array(x, aval.dtype), values, self.types
        )
        return self.reading.data, self.traced.closed.consts, typed

    def sums(self, draws: Values, params: Values) -> dict[str, Sums]:
        """Sum each site at each of some draws, but for those of other sub-models."""
        absent = {n: np.zeros(x.shape) for n, x in self.model.latents.items()}
        absent = {name: x for name, x in absent.items() if name not in draws}
        others = {*absent, *(x.name for x in self.model.factors_of(list(absent)))}
        count = len(jax.tree.leaves(draws)[0])
        points = [
            {n: x[i] for n, x in draws.items()} | dict(params) | absent
            for i in range(count)
        ]
        found = [fetch(self.program(*self.arguments(point))) for point in points]
        sums = jax.tree.map(lambda *xs: np.stack(xs), *found)
        order = [x for x in (*self.model.factors, *sums) if x not in others]
        return {name: Sums(*sums[name]) for name in order if name in sums}

    def __call__(self, draws: Values, params: Values) -> dict[str, Sums]:
        """Give the sums, or refuse a reading that differs from NumPyro's."""
        sums = self.sums(draws, params)
        for name in sums:
            if not sums[name].agree():
                raise ValueError(
                    f"Site {name!r} was misread: at the fit's draws NumPyro gives it "
                    f"the log densities {sums[name].numpyro}, and numpyro-cvi "
                    f"{sums[name].ours}. If the model can differ from one call to the "
                    "next, as with np.random or a counter, pass such values as "
                    "arguments. If not, this is a fault in numpyro-cvi: please report "
                    "it, and fit the model by NUTS."
                )
        return sums


class as_arrays(Messenger):
    """Give `log_prob` its observations as arrays of the working precision."""

    def process_message(self, msg: sites.Site) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            msg["value"] = sites.full_width(msg["value"])


def is_inside(site: sites.Site) -> jax.Array | bool:
    if not is_latent(site):
        return True
    return jnp.all(sites.support_of(site).check(site["value"]))


@dataclass(frozen=True)
class Reference:
    """NumPyro's side, as it was traced; equal to another if it computes the same.

    It holds nodes because a jaxpr holds its captured arrays, which JAX would then go on
    reading in float64 for their owner.
    """

    key: Hashable
    inputs: list[Node] = field(compare=False)
    results: Nodes = field(compare=False)

    @classmethod
    def of(cls, traced: Traced) -> "Reference":
        closed, tree = traced.closed, jax.tree.structure(traced.shapes)
        inputs = [Node(aval) for aval in closed.in_avals]
        captured = [Node(var.aval) for var in closed.jaxpr.constvars]
        results = tree.unflatten(splice(closed, inputs, captured))
        return cls((structure(closed.jaxpr, False), tree), inputs + captured, results)


@per_model
def compile_sums(model: Model, reference: Reference) -> Wrapped:
    def sums(data: Data, captured: list, values: Values) -> dict[str, tuple]:
        inputs = [*map(from_shards, data), *jax.tree.leaves(values), *captured]
        theirs = evaluate(
            reference.results, dict(zip(reference.inputs, inputs, strict=True))
        )
        nodes = {name: factor.log_prob for name, factor in model.factors.items()}
        rows = model.evaluate(nodes, data, values)
        found = {}
        for name in dict.fromkeys([*theirs, *rows]):
            ours = rows.get(name, 0.0)
            absent = 0.0 if theirs and sites.is_written(name) else jnp.sum(ours)
            total, inside = theirs.get(name, (absent, True))
            found[name] = total, jnp.sum(ours), jnp.sum(jnp.abs(ours)), inside
        return found

    return jit(sums, FEW)

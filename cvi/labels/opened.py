"""Give an observed mixture the labels that its density sums over.

Coordinate ascent then has the closed forms of explicit labels. No fit shows them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.core
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from cvi.graph.analyse.rewrite import extra_factor
from cvi.graph.expression import Node, derive
from cvi.graph.model import Factor, Latent, Model
from cvi.graph.read import sites
from cvi.graph.read.components import Recipe

# Ends the name of a factor that is zero if the weights sum to one. A mixture
# normalises them, so the density has it, but the closed forms leave it out.
NORMALISER = " (normaliser)"


def mixtures(model: Model, names: Sequence[str]) -> list[Factor]:
    """The factors of some latents that can be opened. A weight would scale the sum."""
    return [
        x
        for x in model.factors_of(names)
        if "component" in x.terms and x.observed and x.weight is None
        if not x.value.unknowns and x.log_prob.shape
    ]


def fitted_factors(model: Model, names: Sequence[str]) -> list[Factor]:
    return [x for x in model.factors_of(names) if not x.name.endswith(NORMALISER)]


def opened(model: Model, names: Sequence[str]) -> Model:
    """The same density, once the new latents are summed out."""
    latents, factors = dict(model.latents), dict(model.factors)
    for factor in mixtures(model, names):
        label, parts = (
            with_components if factor.kind is dist.MixtureSameFamily else with_zeros
        )(factor)
        latents[label.name] = label
        factors |= {part.name: part for part in parts}
    return replace(model, latents=latents, factors=factors)


def with_components(factor: Factor) -> tuple[Latent, list[Factor]]:
    prior, component = recipes(factor)
    (weights,) = prior.parameters.values()
    count = weights.shape[-1]
    support = constraints.integer_interval(0, count - 1)
    label = new_label(f"the components of {factor.name}", factor, support, count)
    chosen = derive(chosen_by, component, label.node)
    parts = [label_prior(factor, label), restated(factor, chosen)]
    if prior.kind is dist.CategoricalProbs and weights.unknowns:
        total = derive(partial(of_all_rows, size=factor.log_prob.size), weights)
        parts.append(extra_factor(factor.name + NORMALISER, total))
    return label, parts


def of_all_rows(weights: Array, size: int) -> Array:
    return -size * jnp.log(weights.sum(-1)).mean()


def with_zeros(factor: Factor) -> tuple[Latent, list[Factor]]:
    label = new_label(
        f"the extra zeros of {factor.name}", factor, constraints.boolean, 2
    )
    counted = derive(lambda z: z == 0, label.node)
    zero = derive(
        lambda z, y: jnp.where((z == 0) | (y == 0), 0.0, -jnp.inf),
        label.node,
        factor.value,
    )
    return label, [
        label_prior(factor, label),
        restated(factor, recipes(factor)[1], counted),
        extra_factor(f"{factor.name} (zeros)", zero),
    ]


def recipes(factor: Factor) -> tuple[Recipe, Recipe]:
    label, component = factor.terms["label"], factor.terms["component"]
    assert isinstance(label, Recipe) and isinstance(component, Recipe)
    return label, component


def new_label(
    name: str, factor: Factor, support: constraints.Constraint, count: int
) -> Latent:
    aval = jax.core.ShapedArray(factor.log_prob.shape, jnp.result_type(int))
    bounds = derive(lambda: support)
    return Latent(name, Node(aval, frozenset([name])), bounds, None, count)


def label_prior(factor: Factor, label: Latent) -> Factor:
    site = replace(factor, name=label.name, observed=False, value=label.node)
    return restated(replace(site, event_dim=0, event_shape=()), recipes(factor)[0])


def restated(factor: Factor, recipe: Recipe, mask: Node | None = None) -> Factor:
    """A factor with another distribution for its value."""
    own = factor.event_shape[recipe.events :]

    def density(recipe: Recipe, value: Array, mask: Array | None) -> dict:
        fn = recipe.make() if mask is None else recipe.make().mask(mask)
        site = {"name": factor.name, "is_observed": factor.observed, "value": value}
        return sites.density({**site, "fn": fn, "scale": None, "scans": ()}, value)

    nodes = derive(density, recipe, factor.value, mask)
    return replace(factor, kind=recipe.kind, event_shape=own, limits=(), **nodes)


def chosen_by(recipe: Recipe, z: Array) -> Recipe:
    """Each row's own component."""

    def chosen(name: str, x: Array) -> Array:
        after = recipe.events + recipe.kind.arg_constraints[name].event_dim
        if (axis := jnp.ndim(x) - after - 1) < 0:
            return x
        if x.shape[axis] == 1:
            return x.squeeze(axis)
        if max(x.shape[:axis], default=1) == 1:
            return x.reshape(x.shape[axis:])[z]
        x = jnp.broadcast_to(x, z.shape + x.shape[axis:])
        index = sites.trailing(z, after + 1)
        return jnp.take_along_axis(x, index, z.ndim, mode="clip").squeeze(z.ndim)

    parameters = {name: chosen(name, x) for name, x in recipe.parameters.items()}
    return replace(recipe, parameters=parameters)

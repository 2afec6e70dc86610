"""Plan a q that is a product of exponential families, one block for each latent.

`cvi.correct.parts.parts_of` turns the fitted blocks into a posterior.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from cvi import families
from cvi.blocks.family import FamilyBlock
from cvi.blocks.starts import Starter
from cvi.graph.analyse.rewrite import Merges, extra_factor, free_shapes, unconstrain
from cvi.graph.analyse.selection import moved
from cvi.graph.expression import Node, ancestry, derive
from cvi.graph.model import Factor, Latent, Model
from cvi.graph.supports import same_support
from cvi.labels.opened import fitted_factors, opened
from cvi.messages.beliefs import Form
from cvi.messages.chains import term_of
from cvi.messages.counts import bounded
from cvi.messages.expected import Expected
from cvi.plan.forms import (
    Families,
    choose_form,
    dense_form,
    gaussian_form,
    given_forms,
    survey,
)
from cvi.plan.table import (
    CLOSED_FORM,
    MONTE_CARLO,
    QUADRATURE,
    FactorRow,
    LatentRow,
    Table,
)

MAX_GROUP = 300  # The elements in one of the user's blocks, whose η has 45,000.
Blocks = Sequence[Sequence[str]] | None


@dataclass(frozen=True, eq=False)
class Factorised:
    model: Model  # Restated in the latents of the blocks.
    blocks: tuple[FamilyBlock, ...]  # In the order of a sweep.
    terms: tuple[Expected, ...]
    table: Table

    @property
    def exact(self) -> bool:
        """Whether the latents are independent and conjugate, so a sweep solves them."""
        apart = all(len(term.forms) == 1 for term in self.terms)
        return apart and all(block.conjugate for block in self.blocks)


def wants_blocks(model: Model, names: tuple[str, ...]) -> bool:
    """Whether a connected set of latents is best fitted by family blocks alone."""
    latents = [model.latents[name] for name in names]
    if any(same_support(x.support, constraints.sphere) for x in latents):
        return True
    if len(names) == 1 and not same_support(latents[0].support, constraints.real):
        return is_conjugate(model, latents[0])
    return any(is_factor_model(model, factor) for factor in model.factors_of(names))


def has_no_free_form(latent: Latent) -> bool:
    return latent.discrete or same_support(latent.support, constraints.sphere)


def is_conjugate(model: Model, latent: Latent) -> bool:
    terms = survey(model, [latent.name])
    form = (
        None
        if any(term.sampled for term in terms)
        else choose_form(model, latent, terms)
    )
    terms = [replace(term, forms={latent.name: form}) for term in terms]
    proper = model.factors[latent.name].kind is not dist.ImproperUniform
    return (
        proper and form is not None and all(t.is_conjugate(latent.name) for t in terms)
    )


def is_factor_model(model: Model, factor: Factor) -> bool:
    """Whether normal or Poisson rows hold an inner product of two latent matrices."""

    def matrix(node: Node) -> str | None:
        while node.equation and moved(node.equation) == [0]:
            node = node.equation.inputs[0]
        name = None if node.equation else min(node.unknowns, default=None)
        if (
            name is None
            or name not in model.latents
            or sum(length > 1 for length in node.shape) < 2
        ):
            return None
        supports = constraints.real, constraints.positive
        return (
            name
            if any(same_support(model.latents[name].support, s) for s in supports)
            else None
        )

    if not factor.observed or factor.kind not in (dist.Normal, dist.Poisson):
        return False
    for equation in ancestry(factor.parameters):
        inner = equation.inputs[0].equation if equation.name == "reduce_sum" else None
        product = inner if inner and inner.name == "mul" else equation
        if product is inner or equation.name == "dot_general":
            pair = set(map(matrix, product.inputs))
            if len(pair) == 2 and None not in pair:
                return True
    return False


def plan_blocks(
    model: Model,
    names: tuple[str, ...],
    given: Families,
    blocks: Blocks,
    opens: bool = False,
) -> Factorised:
    """Give each latent a family and each factor a method; no data are read.

    If it `opens` mixtures, their labels get blocks that hold none of the model's sites.
    """
    written, model = model, opened(model, names) if opens else model
    names += tuple(name for name in model.latents if name not in written.latents)
    chosen = given_forms(model, names, given)
    groups = given_groups(model, names, given, blocks)
    grouped = {name for sites in groups.values() for name in sites}
    found, forms = survey(model, names), {}
    for name in names:
        if name not in grouped:
            form = chosen.get(name) or choose_form(model, model.latents[name], found)
            forms |= {name: form} if form else {}
            groups |= {} if form else {name: (name,)}
    restated = with_supports(unconstrain(model, groups), names)
    for name, sites in groups.items():
        latent = restated.latents[name]
        drawn = [term for term in found if term.sampled]
        forms[name] = (
            dense_form(latent.shape)
            if sites[0] in grouped
            else free_form(restated, latent, drawn)
        )
    factors = fitted_factors(restated, list(forms))
    terms = tuple(bounded(term_of(restated, factor, forms)) for factor in factors)
    order = sweep_order(model, forms, groups)
    made = make_blocks(written, order, forms, groups, terms)
    reasons = {name: "chosen by the user" for name in (*chosen, *grouped)}
    return Factorised(
        restated, made, terms, describe_blocks(written, made, terms, reasons)
    )


def free_form(model: Model, latent: Latent, terms: Sequence[Expected]) -> Form:
    """A Gaussian in unconstrained space, dense only along a short event."""
    return gaussian_form(model, latent, [replace(t, needs=frozenset()) for t in terms])


def given_groups(
    model: Model, names: Sequence[str], given: Families, blocks: Blocks
) -> dict[str, tuple[str, ...]]:
    """The user's blocks that are to be dense Gaussians in unconstrained space."""
    groups = {}
    for block in blocks or ():
        sites = tuple(name for name in names if name in block)
        latents = [model.latents[name] for name in sites]
        fixed = [x.name for x in latents if has_no_free_form(x) or x.name in given]
        size = sum(math.prod(x.free_shape or ()) for x in latents)
        if len(sites) > 1 and (fixed or size > MAX_GROUP):
            cause = (
                f"{fixed[0]!r} is discrete, lies on a sphere or has a family of its own"
                if fixed
                else f"they have {size:,} elements, above the limit of {MAX_GROUP}"
            )
            raise ValueError(
                f"blocks= cannot join {sites}: a joint block is a dense Gaussian, and "
                f"{cause}. Split the block, or leave blocks= out."
            )
        vector = len(sites) == 1 and not fixed and len(latents[0].shape) == 1
        real = vector and same_support(latents[0].support, constraints.real)
        if len(sites) > 1 or (real and size <= MAX_GROUP):
            groups[", ".join(sites)] = sites
    return groups


def with_supports(model: Model, names: Sequence[str]) -> Model:
    """Rule out the states below a discrete latent's lower bound, or above its upper."""

    def log_indicator(support: Any, value: Any) -> Any:
        return jnp.where(support.check(value), 0.0, -jnp.inf)

    factors = dict(model.factors)
    for latent in model.latents.values():
        if latent.discrete and latent.name in names:
            states = constraints.integer_interval(0, (latent.num_states or 0) - 1)
            if not any(
                same_support(latent.support, s) for s in (states, constraints.boolean)
            ):
                name = f"{latent.name} (support)"
                log_prob = derive(log_indicator, latent.support, latent.node)
                factors[name] = extra_factor(name, log_prob)
    return replace(model, factors=factors)


def sweep_order(model: Model, forms: Mapping[str, Form], groups: Merges) -> list[str]:
    """Locations, then scales and weights, then labels, whose start teaches the rest."""
    place = {name: index for index, name in enumerate(model.latents)}

    def rank(name: str) -> tuple[int, int]:
        site = groups.get(name, (name,))[0]
        real = same_support(model.latents[site].support, constraints.real)
        directed = type(forms[name].family) in (
            families.VonMises,
            families.VonMisesFisher,
        )
        return 2 if forms[name].discrete else 0 if real or directed else 1, place[site]

    return sorted(forms, key=rank)


def make_blocks(
    model: Model,
    order: Sequence[str],
    forms: Mapping[str, Form],
    groups: Merges,
    terms: Sequence[Expected],
) -> tuple[FamilyBlock, ...]:
    names = {latent: f"q({latent})" for latent in order}
    noisy = any(term.sampled for term in terms)
    blocks = []
    for latent in order:
        mine = tuple(term for term in terms if latent in term.forms)
        block = FamilyBlock(
            name=names[latent],
            latent=latent,
            form=forms[latent],
            free=free_shapes(model, groups.get(latent, ())),
            terms=mine,
            owned=tuple(t for t in mine if max(t.forms, key=order.index) == latent),
            blocks=names,
            starter=Starter(latent, forms[latent], mine),
            noisy=noisy,
            hidden=latent not in (*model.latents, *groups),
        )
        blocks.append(block)
    return tuple(blocks)


def describe_blocks(
    model: Model,
    blocks: Sequence[FamilyBlock],
    terms: Sequence[Expected],
    reasons: Mapping[str, str],
) -> Table:
    latents = [
        LatentRow(
            site, block.name, family_name(model, block), reasons.get(site) or why(block)
        )
        for block in blocks
        for site in block.sites
    ]
    factors = [method(term) for term in terms if term.factor.name in model.factors]
    cut = any(len(term.forms) > 1 for term in terms) or any(
        not block.conjugate and math.prod(block.form.batch_shape) > 1
        for block in blocks
    )
    note = "These blocks, and the entries of each, are fitted as independent: "
    notes = (note + ", ".join(block.name for block in blocks) + ".",) if cut else ()
    return Table(tuple(latents), tuple(factors), notes)


def family_name(model: Model, block: FamilyBlock) -> str:
    name, count = type(block.form.family).__name__, math.prod(block.form.batch_shape)
    real = all(
        same_support(model.latents[s].support, constraints.real) for s in block.free
    )
    return name + f" × {count}" * (count > 1) + ", unconstrained" * (not real)


def why(block: FamilyBlock) -> str:
    if block.conjugate:
        return "conjugate, given the other blocks"
    return "not conjugate, so it takes gradient steps"


def method(term: Expected) -> FactorRow:
    name = term.factor.name
    if term.sampled:
        return FactorRow(
            name, MONTE_CARLO, f"no closed form in {', '.join(term.sampled)}"
        )
    if term.quadrature:
        return FactorRow(
            name, QUADRATURE, f"each row reads one element of {term.quadrature[0]}"
        )
    summed = [selection.name for selection in term.summed]
    moments = [latent for latent in term.forms if latent not in summed]
    parts = [f"a sum over {', '.join(summed)}"] * bool(summed)
    parts += ["responsibilities within a sum"] * term.bound
    parts += [f"moments of {', '.join(moments)}"] * bool(moments)
    return FactorRow(name, CLOSED_FORM, "; ".join(parts))

"""Choose the blocks of q."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import jax
from numpyro.distributions import constraints

from cvi.blocks.block import Block, Inputs
from cvi.blocks.conditional import FIELD, Field
from cvi.blocks.constants import Constants
from cvi.blocks.family import FamilyBlock
from cvi.blocks.joint import OUTER, Joint
from cvi.blocks.topics import counted_in
from cvi.devices.sharded import is_sharded
from cvi.families import Family
from cvi.graph.analyse.cost import cost, is_bounded
from cvi.graph.linearize.products import measure
from cvi.graph.model import Data, Factor, Model, per_model
from cvi.graph.packing import Packing
from cvi.graph.supports import unwrapped
from cvi.labels.opened import mixtures
from cvi.plan.factorised import Factorised, plan_blocks, wants_blocks
from cvi.plan.field import find_field, widest_field
from cvi.plan.forms import Families
from cvi.plan.joint import (
    MAX_OUTER,
    describe_joint,
    joint_blocks,
    make_joint,
)
from cvi.plan.labels import can_condition, state_check
from cvi.plan.structure import StructureFinder
from cvi.plan.table import CLOSED_FORM, FactorRow, Table
from cvi.plan.topics import counts_of, fold, has_large_tables, is_tempered

Groups = Sequence[Sequence[str]] | None


class Choices(NamedTuple):
    """All that a plan depends on besides the model."""

    families: tuple[tuple[str, Family | type[Family]], ...] = ()
    groups: tuple[tuple[str, ...], ...] = ()
    field: bool = True  # Whether to look for one.
    states: bool = True  # Whether it may hold the states of recurrences.
    bundles: bool = True  # Whether its terms may have several predictors.
    widths: tuple[tuple[Hashable, int], ...] = ()  # Of its sparse products' rows.
    measures: bool = True  # Whether the data will stay, so that those may be measured.
    wide: bool = False  # Whether to take the widest, rather than the safest.
    conditional: bool = True  # Whether it may be conditional on family blocks.
    opens: bool = False  # Whether mixtures get labels, and so family blocks all round.
    folds: bool = False  # Whether its sweep may leave out a topic model's labels.

    @classmethod
    def of(cls, families: Families | None, groups: Groups) -> "Choices":
        if any(isinstance(group, str) for group in groups or ()):
            raise ValueError(
                "blocks= takes tuples of names, such as [('a', 'b'), ('c',)]."
            )
        return cls(tuple((families or {}).items()), tuple(map(tuple, groups or ())))

    @property
    def named(self) -> set[str]:
        return set(dict(self.families)).union(*self.groups)


@dataclass(frozen=True, eq=False)
class Plan:
    """Latents whose dependences are all kept, beside ones that are fitted by block."""

    model: Model
    joint: Joint
    factorised: Factorised | None
    blocks: tuple[Block, ...]  # In the order of a sweep.
    choices: Choices
    # The families that the joint's latents would have had beside its members.
    projection: Factorised | None = None

    @cached_property
    def find_structure(self) -> StructureFinder | None:
        return StructureFinder(self.joint.field) if self.joint.field else None

    @property
    def exact(self) -> bool:
        """Whether one step gives the posterior."""
        joint, field = self.joint, self.joint.field
        solved = not joint.outer.size and (not field or field.solved)
        return solved and (not self.factorised or self.factorised.exact)

    @property
    def unique(self) -> bool:
        """Whether the ELBO is known to have one optimum."""
        likelihoods = self.joint.field.likelihoods if self.joint.field else ()
        concave = all(x.predictor.log_concave for x in likelihoods)
        rest = not self.factorised or self.factorised.exact
        return concave and rest and not self.joint.outer.size

    @property
    def tame(self) -> bool:
        """Whether θ is all scales and the field log-concave, so no sign can flip."""
        joint, latents = self.joint, self.model.latents
        likelihoods = joint.field.likelihoods if joint.field else ()
        supports = (unwrapped(latents[name].support) for name in joint.outer.names)
        scales = not any(type(x) is type(constraints.real) for x in supports)
        concave = all(x.predictor.log_concave for x in likelihoods)
        return scales and concave and not joint.labels

    @cached_property
    def bounded(self) -> bool:
        """Whether the density costs the same anywhere, so that it may be scanned."""
        return is_bounded([factor.log_prob for factor in self.model.factors.values()])

    @cached_property
    def work(self) -> float:
        """Of evaluating the model once."""
        rows = [factor.log_prob for factor in self.model.factors.values()]
        return max(cost(rows).work, self.joint.cost.work)

    @property
    def family_blocks(self) -> tuple[FamilyBlock, ...]:
        """The factorised blocks, as they are swept."""
        blocks = (x for x in self.blocks if isinstance(x, FamilyBlock))
        return tuple(x for x in blocks if x not in self.joint_blocks)

    @property
    def rough(self) -> bool:
        """Whether it is a topic model that is too large to correct, and no more."""
        return not self.joint.sites and any(x.rough for x in self.family_blocks)

    @property
    def spectral(self) -> bool:
        """Whether it is rough, and its topics start from singular vectors."""
        return self.rough and any(map(counted_in, self.family_blocks))

    @cached_property
    def folded(self) -> tuple[FamilyBlock, ...]:
        """The blocks of labels that the sweep leaves out."""
        swept = {block.name for block in self.blocks}
        blocks = self.factorised.blocks if self.factorised else ()
        return tuple(block for block in blocks if block.name not in swept)

    @property
    def joint_blocks(self) -> tuple[Block, ...]:
        return tuple(b for b in self.blocks if set(b.sites) & set(self.joint.sites))

    @property
    def draw_order(self) -> list[Block]:
        """Each block after those that it is conditional on."""
        blocks = {block.name: block for block in self.blocks}
        order = TopologicalSorter({name: x.given for name, x in blocks.items()})
        return [blocks[name] for name in order.static_order() if name in blocks]

    def narrower(self) -> Choices:
        """What to fall back on if this plan's field cannot be used."""
        return self.choices._replace(field=not self.joint.plain, bundles=False)

    def centring(self, data: Data) -> dict[str, Any]:
        """The layout that a search begins with, less the field's structure."""
        return {OUTER: self.joint.centring(data)}

    def entries(self, data: Data) -> dict[str, Any]:
        """The layout of a topic model: its counts, without their zeros."""
        terms = counts_of(self.family_blocks) if self.choices.folds else ()
        return {term.key: jax.device_put(term.list_entries(data)) for term in terms}

    def inputs(self, data: Data) -> Inputs | None:
        """Pair data with the field's structure; None if the field is too costly."""
        layout = self.centring(data) | self.entries(data)
        if not self.find_structure:
            return Inputs(data, layout)
        structure = self.find_structure(data)
        return Inputs(data, {**layout, FIELD: structure}) if structure else None

    @cached_property
    def wider(self) -> StructureFinder | None:
        """For the widest field, if this plan passes it over."""
        joint = self.joint
        held = held_by_family(self.model, joint.sites, self.choices)
        names = in_model_order(self.model, set(joint.sites) - held)
        field = (
            widest_field(self.model, names)
            if joint.outer.size and joint.plain
            else None
        )
        larger = field and set(field.packing.names) & set(joint.outer.names)
        return StructureFinder(field) if field and larger else None

    def needs_wider_field(self, data: Data) -> bool:
        return self.wider is not None and self.wider.is_lopsided(data)

    def lacks_innovations(self, data: Data) -> bool:
        """Whether the data leave a step of a recurrence without any, as a tie does."""
        states = self.joint.field.states if self.joint.field else None
        return bool(states and not states.suits(data))

    def sparse_products(self, data: Data) -> tuple[tuple[Hashable, int], ...]:
        """The widths of those in the field. On a mesh no process has all the rows."""
        field = self.joint.field
        if not (field and self.choices.measures) or any(map(is_sharded, data)):
            return ()
        nodes = [factor.terms["residual"] for factor in field.gaussian]
        nodes += [likelihood.factor.log_prob for likelihood in field.likelihoods]
        known = dict(zip(self.model.data, data, strict=True))
        return tuple(measure(nodes, field.packing.names, known).items())

    def has_impossible_states(self, data: Data) -> bool:
        """Among the labels that the field is conditional on."""
        return bool(self.joint.labels) and not state_check(self.model, self.joint)(data)

    def has_tempered_labels(self, data: Data) -> bool:
        """Among those that the sweep leaves out."""
        return any(is_tempered(term, data) for term in counts_of(self.family_blocks))

    def table(self, inputs: Inputs) -> Table:
        table = describe_joint(self.joint, inputs.layout.get(FIELD))
        if self.factorised:
            table += self.factorised.table
        return (table + describe_constants(self.model)).of(self.model)


def make_plan(model: Model, choices: Choices) -> Plan:
    """Keep the dependences of each connected set of latents, unless they are cut."""
    check_names(model, choices)
    kept, cut, mixed = [], [], []
    for names in components(model, choices.groups):
        if is_better_cut(model, names, kept, choices):
            cut += names
        else:
            kept += names
            mixed += names if held_by_family(model, names, choices) else ()
    kept, cut, mixed = (in_model_order(model, names) for names in (kept, cut, mixed))
    factorised, projection = (by_family(model, x, choices) for x in (cut, mixed))
    candidates = projection.blocks if projection else ()
    held = held_by_family(model, kept, choices)
    members = [block for block in candidates if held.issuperset(block.sites)]
    joint = make_joint(model, kept, field_among(model, kept, choices), members)
    swept = factorised.blocks if factorised else ()
    swept = fold(factorised) if factorised and choices.folds else swept
    blocks = (*swept, *joint_blocks(joint))
    if constants := constant_factors(model):
        blocks += (Constants(model, constants),)
    return Plan(model, joint, factorised, blocks, choices, projection)


def is_better_cut(
    model: Model, names: tuple[str, ...], kept: Sequence[str], choices: Choices
) -> bool:
    """Whether a connected set gets a family block for each latent, and no field."""
    if choices.opens and (model.summed or mixtures(model, names)):
        return True
    if is_topic_model(model, names, choices):
        return True
    held = held_by_family(model, names, choices)
    too_large = outer_size(model, [*kept, *names], choices) > MAX_OUTER
    if len(held) == len(names) or too_large or wants_blocks(model, names):
        return True
    return bool(held) and not can_join(model, names, kept, choices)


def is_topic_model(model: Model, names: tuple[str, ...], choices: Choices) -> bool:
    """Whether a connected set is one that is too large to correct."""
    if not has_large_tables(model, names):
        return False
    blocks = by_family(model, names, choices)
    return any(block.rough for block in fold(blocks)) if blocks else False


def can_join(
    model: Model, names: tuple[str, ...], kept: Sequence[str], choices: Choices
) -> bool:
    """Whether a connected set's family blocks are best made members of θ."""
    held = [model.latents[x] for x in held_by_family(model, names, choices)]
    if not choices.conditional or any(x.bounds.intersection(names) for x in held):
        return False
    field = field_among(model, names, choices)
    if any(x.discrete for x in held):
        everything = in_model_order(model, [*kept, *names])
        joint = make_joint(model, everything, field_among(model, everything, choices))
        labels = [model.latents[x] for x in everything if model.latents[x].discrete]
        return bool(field) and can_condition(joint, labels)
    # With no field to keep, coordinate ascent in closed form is what was asked for.
    blocks = None if field else by_family(model, names, choices)
    return not (blocks and all(block.conjugate for block in blocks.blocks))


def held_by_family(model: Model, names: Sequence[str], choices: Choices) -> set[str]:
    """The latents that have a family block in any plan."""
    return {x for x in names if x in choices.named or model.latents[x].discrete}


def in_model_order(model: Model, names: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in model.latents if name in names)


@per_model
def by_family(
    model: Model, names: tuple[str, ...], choices: Choices
) -> Factorised | None:
    settings = dict(choices.families), choices.groups, choices.opens
    return plan_blocks(model, names, *settings) if names else None


def field_among(model: Model, names: Sequence[str], choices: Choices) -> Field | None:
    find = (
        widest_field if choices.wide else partial(find_field, bundles=choices.bundles)
    )
    held = held_by_family(model, names, choices)
    free = [name for name in names if name not in held]
    field = find(model, free) if choices.field else None
    return field and replace(field, restates=choices.states, widths=choices.widths)


def constant_factors(model: Model) -> tuple[Factor, ...]:
    varying = model.factors_of(list(model.latents))
    return tuple(factor for factor in model.factors.values() if factor not in varying)


def describe_constants(model: Model) -> Table:
    rows = (FactorRow(x.name, CLOSED_FORM, "constant") for x in constant_factors(model))
    return Table((), tuple(rows))


def outer_size(model: Model, names: Sequence[str], choices: Choices) -> int:
    size = Packing.of(model, names).size
    safest = choices._replace(wide=False)
    field = field_among(model, names, safest) if size > MAX_OUTER else None
    return size - (field.packing.size if field else 0)


def components(model: Model, groups: Groups) -> list[tuple[str, ...]]:
    """Split the latents into sets that share no factor, support or given block."""
    links = [f.log_prob.unknowns | {f.name} for f in model.factors.values()]
    links += [latent.bounds | {name} for name, latent in model.latents.items()]
    found: list[set[str]] = []
    for link in [*links, *map(set, groups or ())]:
        members = set(link).intersection(model.latents)
        touched = [other for other in found if other & members]
        found = [other for other in found if other not in touched]
        found.append(members.union(*touched))
    return [tuple(n for n in model.latents if n in part) for part in found if part]


def check_names(model: Model, choices: Choices) -> None:
    if not (model.latents or model.summed):
        raise ValueError(
            f"The model has no latent sites to fit: its sample sites, "
            f"{list(model.factors)}, are all observed. Leave `obs=` off the unknowns, "
            "or use SVI to optimise `param` sites alone."
        )
    families = [name for name, _ in choices.families]
    grouped = [name for group in choices.groups for name in group]
    for option, names in (("families", families), ("blocks", grouped)):
        for name in names:
            if name not in model.latents:
                raise ValueError(
                    f"{option}= names {name!r}, which is not a latent site. "
                    f"Choose among {list(model.latents)}."
                )
            if names.count(name) > 1:
                raise ValueError(f"blocks= names {name!r} twice; put it in one block.")

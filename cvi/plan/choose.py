"""Choose the blocks of q."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpyro.distributions import constraints

from cvi.blocks.block import Block, Inputs
from cvi.blocks.conditional import FIELD
from cvi.blocks.constants import Constants
from cvi.blocks.joint import OUTER, Joint
from cvi.graph.analyse.cost import cost
from cvi.graph.model import Data, Factor, Model
from cvi.graph.packing import Packing
from cvi.graph.supports import unwrapped
from cvi.linalg import Structure
from cvi.plan.factorised import Factorised, plan_blocks, wants_blocks
from cvi.plan.field import find_field, widest_field
from cvi.plan.joint import MAX_OUTER, describe, joint_blocks, make_joint
from cvi.plan.structure import StructureFinder
from cvi.plan.table import CLOSED_FORM, FactorRow, Table

Groups = Sequence[Sequence[str]] | None


@dataclass(frozen=True, eq=False)
class Plan:
    """Latents whose dependences are all kept, beside ones that are fitted by block."""

    model: Model
    joint: Joint
    factorised: Factorised | None
    blocks: tuple[Block, ...]  # In the order of a sweep.
    find_structure: Callable[[Data], Structure | None] | None
    wide: bool = False  # Whether the field is the widest, rather than the safest.

    @property
    def exact(self) -> bool:
        """Whether one step gives the posterior."""
        joint, field = self.joint, self.joint.field
        solved = not joint.outer.size and not (field and field.likelihoods)
        return solved and (not self.factorised or self.factorised.exact)

    @property
    def unique(self) -> bool:
        """Whether the ELBO is known to have one optimum."""
        likelihoods = self.joint.field.likelihoods if self.joint.field else ()
        concave = all(x.predictor.log_concave for x in likelihoods)
        rest = not self.factorised or self.factorised.unique
        return concave and rest and not self.joint.outer.size

    @property
    def tame(self) -> bool:
        """Whether θ is all scales and the field log-concave, so no sign can flip."""
        joint, latents = self.joint, self.model.latents
        likelihoods = joint.field.likelihoods if joint.field else ()
        supports = (unwrapped(latents[name].support) for name in joint.outer.names)
        scales = not any(type(x) is type(constraints.real) for x in supports)
        return scales and all(x.predictor.log_concave for x in likelihoods)

    @cached_property
    def work(self) -> float:
        """Of evaluating the model once."""
        rows = [factor.log_prob for factor in self.model.factors.values()]
        return max(cost(rows).work, self.joint.cost.work)

    @property
    def joint_blocks(self) -> tuple[Block, ...]:
        return tuple(b for b in self.blocks if b.name in (FIELD, OUTER))

    def centring(self, data: Data) -> dict[str, Any]:
        """The layout that a search begins with, less the field's structure."""
        return {OUTER: self.joint.centring(data)}

    def inputs(self, data: Data) -> Inputs | None:
        """Pair data with the field's structure; None if the field is too costly."""
        layout = self.centring(data)
        if not self.find_structure:
            return Inputs(data, layout)
        structure = self.find_structure(data)
        return Inputs(data, {**layout, FIELD: structure}) if structure else None

    @cached_property
    def wider(self) -> StructureFinder | None:
        """For the widest field, if this plan passes it over."""
        joint = self.joint
        names = [name for name in self.model.latents if name in joint.sites]
        field = widest_field(self.model, names) if joint.outer.size else None
        larger = field and set(field.packing.names) & set(joint.outer.names)
        return StructureFinder(field) if field and larger else None

    def needs_wider_field(self, data: Data) -> bool:
        return self.wider is not None and self.wider.is_lopsided(data)

    def table(self, inputs: Inputs) -> Table:
        table = describe(self.joint, inputs.layout.get(FIELD))
        if self.factorised:
            table += self.factorised.table
        constants = constant_factors(self.model)
        table += Table(
            (), tuple(FactorRow(f.name, CLOSED_FORM, "constant") for f in constants)
        )
        return table.ordered(list(self.model.factors))


def make_plan(
    model: Model,
    families: Mapping[str, Any],
    groups: Groups,
    use_field: bool,
    wide: bool = False,
) -> Plan:
    check_names(model, families, groups)
    kept, cut = [], []
    for names in components(model, groups):
        by_block = wants_blocks(model, names, families, groups)
        if by_block or outer_size(model, [*kept, *names], use_field) > MAX_OUTER:
            cut += names
        else:
            kept += names
    kept, cut = ([n for n in model.latents if n in names] for names in (kept, cut))
    factorised = plan_blocks(model, tuple(cut), families, groups) if cut else None
    field = (widest_field if wide else find_field)(model, kept) if use_field else None
    joint = make_joint(model, kept, field)
    blocks = (*(factorised.blocks if factorised else ()), *joint_blocks(joint))
    if constants := constant_factors(model):
        blocks += (Constants(model, constants),)
    return Plan(
        model,
        joint,
        factorised,
        blocks,
        StructureFinder(field) if field else None,
        wide,
    )


def constant_factors(model: Model) -> tuple[Factor, ...]:
    varying = model.factors_of(list(model.latents))
    return tuple(factor for factor in model.factors.values() if factor not in varying)


def outer_size(model: Model, names: Sequence[str], use_field: bool) -> int:
    size = Packing.of(model, names).size
    field = find_field(model, names) if use_field and size > MAX_OUTER else None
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


def check_names(model: Model, families: Mapping[str, Any], groups: Groups) -> None:
    if not model.latents:
        raise ValueError(
            f"The model has no latent sites to fit: its sample sites, "
            f"{list(model.factors)}, are all observed. Leave `obs=` off the unknowns, "
            "or use SVI to optimise `param` sites alone."
        )
    if any(isinstance(group, str) for group in groups or ()):
        raise ValueError("blocks= takes tuples of names, such as [('a', 'b'), ('c',)].")
    grouped = [name for group in groups or () for name in group]
    for option, names in (("families", list(families)), ("blocks", grouped)):
        for name in names:
            if name not in model.latents:
                raise ValueError(
                    f"{option}= names {name!r}, which is not a latent site. "
                    f"Choose among {list(model.latents)}."
                )
            if names.count(name) > 1:
                raise ValueError(f"blocks= names {name!r} twice; put it in one block.")

"""Plan continuous latents as a field conditional on one dense Gaussian."""

from collections.abc import Sequence
from dataclasses import replace

from cvi.blocks.block import Block
from cvi.blocks.conditional import Field
from cvi.blocks.family import FamilyBlock
from cvi.blocks.field import FieldBlock
from cvi.blocks.joint import OUTER, Joint
from cvi.blocks.outer import OuterBlock, OuterMember
from cvi.devices.batching import batch_size
from cvi.graph.model import Factor, Model
from cvi.graph.packing import Packing
from cvi.linalg import Structure
from cvi.messages.expected import Expected
from cvi.plan import factorised
from cvi.plan.table import (
    CLOSED_FORM,
    MONTE_CARLO,
    QUADRATURE,
    FactorRow,
    LatentRow,
    Table,
)

MAX_OUTER = 1000  # A step takes twice as many draws, and an eigendecomposition.
STEP_WORK = 3e6  # Beyond this a step takes only the draws that it must.
FREE_WORK = 2e5  # Below this a step's time is all overhead.
MAX_DRAWS = 256  # Averaging over steps does the rest.
LISTED = 4  # The latents that one row of the table names.


def make_joint(
    model: Model,
    names: Sequence[str],
    field: Field | None,
    members: Sequence[FamilyBlock] = (),
) -> Joint:
    inner = field.packing.names if field else ()
    taken = model.factors_of(inner)
    factors = tuple(f for f in model.factors_of(names) if f not in taken)
    outer = Packing.of(model, [name for name in names if name not in inner])
    held = {block.latent for block in members}

    def exact(terms: Sequence[Expected]) -> tuple[Expected, ...]:
        """Those on the members alone that need no draws."""
        own = (x for x in terms if x.factor.name in model.factors and not x.sampled)
        return tuple(x for x in own if held.issuperset(x.forms) and not x.bound)

    members = [replace(b, terms=exact(b.terms), owned=exact(b.owned)) for b in members]
    return Joint(model, outer, factors, field, tuple(members))


def outer_member(joint: Joint, block: FamilyBlock) -> OuterMember:
    """Add L(θ) to a member's terms. The last block of θ owns it."""
    forms = {x.latent: x.form for x in joint.members}
    # A term needs a factor to be named by, but `OuterMember` computes this one itself.
    prior = joint.model.factors[block.sites[0]]
    integrated = Expected(joint.model, prior, forms, sampled=tuple(forms))
    is_last = block is joint.members[-1] and not joint.dense.size
    return OuterMember(
        block.name,
        block.latent,
        block.form,
        block.free,
        terms=(*block.terms, integrated),
        owned=(*block.owned, integrated) if is_last else block.owned,
        blocks=block.blocks,
        starter=block.starter,
        noisy=True,
        joint=joint,
    )


def joint_blocks(joint: Joint) -> tuple[Block, ...]:
    blocks: list[Block] = [FieldBlock(joint, joint.field)] if joint.field else []
    blocks += [outer_member(joint, block) for block in joint.members]
    if size := joint.dense.size:
        work, width = joint.cost
        likelihoods = joint.field.likelihoods if joint.field else ()
        if not joint.plain and any(x.parametric for x in likelihoods):
            work += joint.quadrature  # Each draw then takes its own.
        wanted = max(8 + 8 * size, FREE_WORK / work)
        draws = min(MAX_DRAWS, wanted, STEP_WORK / work)
        frames = max(
            int(draws / (2 * size)), 2 if size == 1 and work < STEP_WORK else 1
        )
        blocks.append(OuterBlock(OUTER, size, frames, batch_size(width), joint))
    return tuple(blocks)


def read(factor: Factor, among: Packing) -> str:
    """The first few of these latents that a site's density depends on."""
    known = factor.log_prob.unknowns | {factor.name}
    names = [name for name in among.names if name in known]
    more = f" and {len(names) - LISTED:,} more" * (len(names) > LISTED)
    return ", ".join(names[:LISTED]) + more or "the latents"


def describe_joint(joint: Joint, structure: Structure | None) -> Table:
    field = joint.field
    family = "dense Gaussian, unconstrained"
    why = "not Gaussian given the rest" if field else "keeps every dependence"
    latents = [
        LatentRow(name, OUTER, family + ", recentred" * (name in joint.effects), why)
        for name in joint.dense.names
    ]
    for block in joint.members:
        family = factorised.family_name(joint.model, block)
        why = (
            "discrete, with few states" if block.form.discrete else "chosen by the user"
        )
        latents += [LatentRow(site, block.name, family, why) for site in block.sites]
    factors = [
        FactorRow(x.name, MONTE_CARLO, f"averaged over draws of {read(x, joint.outer)}")
        for x in joint.drawn
    ]
    factors += [factorised.method(x) for block in joint.members for x in block.owned]
    if field and structure:
        family = f"Gaussian, {structure.description}"
        why = "enters through linear predictors"
        latents += [
            LatentRow(
                name, "field", family + ", unconstrained" * (name in field.curved), why
            )
            for name in field.packing.names
        ]
        why = "bounds, which the correction restores"
        factors += [
            FactorRow(name, MONTE_CARLO, why)
            for name in field.fenced
            if name in joint.model.factors[name].log_prob.unknowns
        ]
        factors += [
            FactorRow(x.name, CLOSED_FORM, f"Gaussian in {read(x, field.packing)}")
            for x in field.gaussian
        ]
        for x in field.likelihoods:
            count = len(x.nodes)
            why = f"{count} linear predictors" if count > 1 else "one linear predictor"
            factors.append(FactorRow(x.factor.name, QUADRATURE, why + " per row"))
    return Table(tuple(latents), tuple(dict.fromkeys(factors)))

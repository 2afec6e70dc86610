"""Plan continuous latents as a field conditional on one dense Gaussian."""

from collections.abc import Sequence

from cvi.blocks.block import Block
from cvi.blocks.conditional import Field
from cvi.blocks.joint import OUTER, FieldBlock, Joint, OuterBlock
from cvi.devices.batching import batch_size
from cvi.graph.model import Model
from cvi.graph.packing import Packing
from cvi.linalg import Structure
from cvi.plan.table import (
    CLOSED_FORM,
    MONTE_CARLO,
    QUADRATURE,
    FactorRow,
    LatentRow,
    Table,
)

MAX_OUTER = 1000
STEP_WORK = 3e6  # Beyond this a step takes only the draws that it must.
FREE_WORK = 2e5  # Below this a step's time is all overhead.
MAX_DRAWS = 256


def make_joint(model: Model, names: Sequence[str], field: Field | None) -> Joint:
    inner = field.packing.names if field else ()
    taken = model.factors_of(inner)
    factors = tuple(f for f in model.factors_of(names) if f not in taken)
    outer = Packing.of(model, [name for name in names if name not in inner])
    return Joint(model, outer, factors, field)


def joint_blocks(joint: Joint) -> tuple[Block, ...]:
    blocks: list[Block] = [FieldBlock(joint, joint.field)] if joint.field else []
    if size := joint.outer.size:
        work, width = joint.cost
        wanted = max(8 + 8 * size, FREE_WORK / work)
        draws = min(MAX_DRAWS, wanted, STEP_WORK / work)
        frames = max(int(draws / (2 * size)), 2 if size == 1 else 1)
        blocks.append(OuterBlock(OUTER, size, frames, batch_size(width), joint))
    return tuple(blocks)


def describe(joint: Joint, structure: Structure | None) -> Table:
    field, conditional = (
        joint.field,
        " given the outer latents" * bool(joint.outer.size),
    )
    family = "dense Gaussian, unconstrained"
    why = "not Gaussian given the others" if field else "keeps every dependence"
    latents = [
        LatentRow(name, OUTER, family + ", recentred" * (name in joint.effects), why)
        for name in joint.outer.names
    ]
    why = "depends on outer latents alone" if field else "no rule applies"
    factors = [FactorRow(factor.name, MONTE_CARLO, why) for factor in joint.factors]
    if field and structure:
        family = f"Gaussian, {structure.description}"
        why = "affine in every factor" + conditional
        latents += [
            LatentRow(name, "field", family, why) for name in field.packing.names
        ]
        why = "Gaussian in the field" + conditional
        factors += [FactorRow(f.name, CLOSED_FORM, why) for f in field.gaussian]
        why = "one affine predictor per row"
        factors += [
            FactorRow(x.factor.name, QUADRATURE, why) for x in field.likelihoods
        ]
    return Table(tuple(latents), tuple(factors))

"""Split a plan on one batch into global blocks, which average, and local ones."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from numpyro.distributions import ImproperUniform

from cvi.blocks.block import Block
from cvi.blocks.family import FamilyBlock
from cvi.blocks.field import FieldBlock
from cvi.blocks.pooled import PooledBlock
from cvi.graph.model import Model, per_model
from cvi.graph.read.batches import Plate
from cvi.plan.choose import Plan

MAX_POOLED = 1000  # The latents of a field that is refactorised at every batch.
MAX_MERGED = 100  # Of a field and its outer latents, to be fitted as one Gaussian.


@dataclass(frozen=True, eq=False)
class Batched:
    plate: Plate
    plan: Plan  # Of one batch, and `pooled`.

    @cached_property
    def locals(self) -> tuple[FamilyBlock, ...]:
        return local_blocks(self.plan, self.plate)

    @cached_property
    def globals(self) -> tuple[Block, ...]:
        return tuple(block for block in self.plan.blocks if block not in self.locals)

    @property
    def exact(self) -> bool:
        """Whether messages do not depend on q, so that none is ever out of date."""
        return self.plan.exact and not self.plan.model.params

    @property
    def creeps(self) -> bool:
        """Whether family blocks are coupled, so that each waits on the others."""
        return bool(self.plan.factorised and len(self.plan.factorised.blocks) > 1)

    @cached_property
    def tolerance(self) -> float:
        """In KL; about a twentieth of an sd in each coordinate.

        Topics that start near their optimum may move by half of q's sd, which is itself
        far below the posterior's.
        """
        joint = self.plan.joint
        forms = (x.form for x in self.globals if isinstance(x, FamilyBlock))
        size = sum(math.prod(form.eta_shape) for form in forms) + joint.outer.size
        size += joint.field.packing.size if joint.field else 0
        return 0.005 + (0.1 if self.plan.spectral else 0.002) * size

    @property
    def note(self) -> str:
        name, size, batch = self.plate
        note = f"Each step reads {batch:,} of the {size:,} rows of plate {name!r}."
        if self.locals:
            names = ", ".join(block.name for block in self.locals)
            note += f" {names}: refitted in each batch, and for every row at the end."
        return note


@per_model
def pooled(model: Model, plan: Plan) -> Plan:
    """The plan with its field held as one Gaussian rather than by row."""

    def swap(block: Block) -> Block:
        if not isinstance(block, FieldBlock):
            return block
        many = tuple(replace(x, repeated=True) for x in block.field.likelihoods)
        return PooledBlock(
            replace(block.field, likelihoods=many, restates=False, widths=())
        )

    return replace(plan, blocks=tuple(map(swap, plan.blocks)))


def local_names(model: Model, plate: Plate) -> list[str]:
    return [name for name in model.latents if plate.holds(model.factors[name])]


def local_blocks(plan: Plan, plate: Plate) -> tuple[FamilyBlock, ...]:
    names = set(local_names(plan.model, plate))
    return tuple(b for b in plan.family_blocks if names.intersection(b.sites))


def is_conditional(plan: Plan) -> bool:
    return bool(plan.joint.field and plan.joint.outer.size)


def is_mergeable(plan: Plan) -> bool:
    """Whether a field may join its outer latents: few, and forming no hierarchy."""
    outer, field = plan.joint.outer, plan.joint.field
    if not field or field.packing.size + outer.size > MAX_MERGED:
        return False
    nodes = [f.terms["residual"] if f.observed else f.log_prob for f in field.gaussian]
    nodes += [likelihood.predictor.node for likelihood in field.likelihoods]
    return all(node.unknowns.isdisjoint(outer.names) for node in nodes)


def obstacle(plan: Plan, plate: Plate) -> str | None:
    """Why a plan's messages cannot be averaged over batches, if they cannot."""
    names, field = local_names(plan.model, plate), plan.joint.field
    if joined := [name for name in names if name in plan.joint.sites]:
        return f"{joined[0]!r} has a latent for each row, whose dependences are kept"
    for block in local_blocks(plan, plate):
        if not set(block.sites) <= set(names):
            return f"{block.name} joins local latents to global ones"
        if block.stochastic:
            return f"the local block {block.name} needs Monte Carlo messages"
    if len(names) == len(plan.model.latents):
        return "every latent is local"
    if field and is_conditional(plan):
        inner, outer = field.packing.names[0], plan.joint.outer.names[0]
        return f"{inner!r} is solved for from all rows at each value of {outer!r}"
    if field and field.packing.size > MAX_POOLED:
        return f"more than {MAX_POOLED:,} latents share one Gaussian"
    for name in field.packing.names if field and plan.exact else ():
        # An exact average cannot skip a batch that leaves q improper.
        if plan.model.factors[name].kind is ImproperUniform:
            return f"{name!r} has a flat prior, which one batch may leave improper"
    return None

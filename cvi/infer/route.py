"""Plan a model on all rows and, where their average is that fit, on batches."""

from typing import NamedTuple

import numpy as np

from cvi.blocks.block import Inputs
from cvi.blocks.conditional import FIELD
from cvi.blocks.family import FamilyBlock
from cvi.devices.arrays import is_traced
from cvi.devices.compile import Ahead
from cvi.engine.passes import Passes
from cvi.graph.check.screen import screen
from cvi.graph.model import Model, per_model
from cvi.graph.read.arguments import Arguments, ModelFunction, is_float
from cvi.graph.read.batches import Plate, Subsampling, read_batch, read_subsampling
from cvi.graph.read.reader import Reading, settled
from cvi.infer.clustered import Clustered
from cvi.infer.program import Program, prepare, program_for, recall
from cvi.infer.relay import Seed
from cvi.linalg.rebased import Rebased
from cvi.messages.counts import Entries
from cvi.plan.batches import (
    Batched,
    is_conditional,
    is_mergeable,
    local_blocks,
    obstacle,
    pooled,
)
from cvi.plan.choose import Choices, Plan
from cvi.plan.topics import counts_of

TRACED = (
    "CVI plans from the values of the data and compiles its own programs, so it cannot "
    "run under jax.vmap, jax.jit or jax.grad. To fit many data sets at once, put one "
    "numpyro.plate over them in the model, with a mask if their lengths differ: each "
    "is then fitted and judged apart. Or loop in Python, where data of the same shapes "
    "compile only once."
)


class Minibatch(NamedTuple):
    """A plan on one batch, with its inputs."""

    batched: Batched
    inputs: Inputs


class Route(NamedTuple):
    """How a model is fitted when all its rows are at hand."""

    reading: Reading  # Of all rows, like the next two.
    program: Program
    inputs: Inputs
    minibatch: Minibatch | None
    notes: tuple[str, ...]  # For the plan's table.
    caveat: str = ""  # For the verdict, unless that is good.
    seeds: tuple[Seed, ...] = ()  # Where to start, if coordinate ascent has gone first.
    approached: bool = False  # Whether single gradients find the starts.
    clustered: Clustered | None = None
    ahead: Ahead | None = None  # What is compiled early, in place of the audit.


def choose_route(
    model: ModelFunction,
    arguments: Arguments,
    whole: Reading,
    plates: tuple[Plate, ...],
    choices: Choices,
) -> Route:
    """Take batches where their average is the fit of all rows, or else say why not."""
    program, inputs = prepare(whole, choices)
    if not plates:
        return Route(whole, program, inputs, None, ())
    plate, merged = plates[0], (program, inputs)
    if program.plan.joint.members:  # Batches need family blocks all round.
        merged = prepare(whole, choices._replace(conditional=False))
    if is_conditional(merged[0].plan) and is_mergeable(merged[0].plan):
        merged = prepare(whole, choices._replace(conditional=False, field=False))
    plan = merged[0].plan
    reason = whole_obstacle(plan, plates, whole) or obstacle(plan, plate)
    if isinstance(inputs.layout.get(FIELD), Rebased):
        reason = "the design is too ill-conditioned to average over batches"
    if not reason:
        reading = batch_reading(model, arguments, plate)
        found = plan_batch(reading, plate, plan.choices) if reading else None
        if found and globals_of(found.batched.plan, plate) == globals_of(plan, plate):
            layout = {**found.inputs.layout, **entries_in(plan, merged[1])}
            found = found._replace(inputs=found.inputs._replace(layout=layout))
            return Route(whole, *merged, found, (found.batched.note,))
        reason = "one batch does not give the same blocks as all rows"
    note = f"Each step reads every row, despite subsample_size: {reason}."
    return Route(whole, program, inputs, None, (note,))


def entries_in(plan: Plan, inputs: Inputs) -> dict[str, Entries | None]:
    """The counts of all rows, from which each batch takes its own."""
    keys = {term.key for term in counts_of(plan.family_blocks)}
    return {key: x for key, x in inputs.layout.items() if key in keys}


def whole_obstacle(plan: Plan, plates: tuple[Plate, ...], whole: Reading) -> str | None:
    if len(plates) > 1:
        return "more than one plate is subsampled"
    if plan.model.params:
        return "the model has param sites"
    if plan.joint.effects:
        return f"the hierarchy in {plan.joint.effects[0]!r} is fitted from all rows"
    if any(np.isnan(np.asarray(x)).any() for x in whole.data if is_float(x)):
        return "the data have missing values"
    return None


def batch_reading(
    model: ModelFunction, arguments: Arguments, plate: Plate
) -> Reading | None:
    """None if the model runs only with all rows, as when it ignores the indices."""
    try:
        reading = read_batch(model, *arguments, plate)
    except (TypeError, ValueError):
        return None
    return screen(recall(reading))


def plan_batch(reading: Reading, plate: Plate, choices: Choices) -> Minibatch:
    batched = batched_for(
        reading.build(), plate, choices._replace(wide=False, conditional=False)
    )
    return Minibatch(batched, Inputs(reading.data, batched.plan.centring(reading.data)))


@per_model
def batched_for(model: Model, plate: Plate, choices: Choices) -> Batched:
    return Batched(plate, pooled(model, program_for(model, choices).plan))


@per_model
def passes_for(model: Model, batched: Batched, whole: Plan) -> Passes:
    return Passes(batched, whole)


def globals_of(plan: Plan, plate: Plate) -> tuple:
    """What the global blocks hold, for comparing two plans."""
    local, joint = local_blocks(plan, plate), plan.joint
    blocks = [
        (b.name, b.form if isinstance(b, FamilyBlock) and b not in local else None)
        for b in plan.blocks
    ]
    return blocks, joint.outer.shapes, joint.field and joint.field.packing.shapes


def plan_stream(reading: Reading, plate: Plate, choices: Choices) -> Minibatch:
    """Plan from one batch, where there is no fit of all rows to fall back on."""
    found = plan_batch(reading, plate, choices)
    if is_conditional(found.batched.plan):
        found = plan_batch(reading, plate, choices._replace(field=False))
    if reason := obstacle(found.batched.plan, plate):
        raise ValueError(
            f"AutoCVI cannot fit a stream in plate {plate.name!r}: {reason}. "
            "Pass all rows and index them by the plate. Or use proper priors, and give "
            "any local latents conjugate families with families=."
        )
    return found


def read_whole(model: ModelFunction, arguments: Arguments) -> Subsampling:
    """Read a model on all its rows, and check its data."""
    plates, whole = read_subsampling(model, *arguments)
    if whole and is_traced(whole.data):
        raise ValueError(TRACED)
    return Subsampling(plates, whole and screen(recall(settled(whole))))


def refuse_stream(plate: Plate) -> ValueError:
    return ValueError(
        f"Plate {plate.name!r} has {plate.size:,} rows, but the arguments hold one "
        f"batch of {plate.batch:,}. Pass all rows and index them by the plate (`with "
        "numpyro.plate(...) as rows:` and `y[rows]`), or feed the batches to "
        "SVI(model, cvi.AutoCVI(model), cvi.NaturalGradient(), Trace_ELBO()).update."
    )

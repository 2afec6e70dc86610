"""The work of one step, by the site that calls for it.

Counts follow from shapes and from the plan. Their prices are those of one CPU core.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from cvi.blocks.block import Block, Inputs
from cvi.blocks.conditional import FIELD, Field
from cvi.blocks.family import BUDGET, FEWEST_DRAWS, MOST_DRAWS, FamilyBlock
from cvi.blocks.outer import OuterBlock, OuterMember
from cvi.devices.batching import batch_size
from cvi.graph.analyse.cost import cost
from cvi.graph.analyse.duration import PRODUCT, Duration, durations
from cvi.linalg import Structure
from cvi.linalg.rows import Rows
from cvi.linalg.sparse.elimination import REMEMBERED
from cvi.messages.counts import Counts
from cvi.messages.expected import Expected
from cvi.messages.quadrature import Likelihood
from cvi.plan.choose import Plan

GRADIENT = 3  # Evaluations, in a value with its gradient.
TRIALS = 2  # A step that is tested takes an estimate at each of its ends.
# Seconds: for a few passes over one entry of an array, for the special functions of one
# natural parameter, and for the calls of one solve.
ENTRY, PARAMETER, SOLVE = 6e-9, 6e-8, 5e-5
# The seconds of the host's sparse factorisation and solves: for a flop, and a latent.
HOST_FLOP, HOST_LATENT = 2 * PRODUCT, 2e-6
COPIES = 4  # Of a large array, that are alive at once.
LARGE_SIDE, MANY_OUTER = 100, 20  # From which each is worth a remedy.

CUBIC = (
    "A dense matrix costs the cube of its side. For a Gaussian process, a basis as in "
    "numpyro.contrib.hsgp, or a Markov prior, costs far less."
)
LINEAR = (
    "The draws grow with the outer latents. A site with a Normal prior that enters "
    "through a linear predictor needs none."
)


class Charge(NamedTuple):
    site: str
    seconds: float
    numbers: float  # That are held in memory.
    cause: str
    remedy: str = ""


def charges(plan: Plan, inputs: Inputs | None) -> Iterator[Charge]:
    """Of the outer latents and the field, which alone needs the inputs."""
    joint, draws = plan.joint, sum(map(draws_of, plan.joint_blocks))
    batch = min(draws, batch_size(joint.cost.width))
    remedy = LINEAR * (joint.dense.size >= MANY_OUTER)
    own = durations([x.log_prob for x in joint.drawn])
    for factor, duration in zip(joint.drawn, own, strict=True):
        yield at_draws(factor.name, duration, draws, batch, remedy)
    if size := joint.dense.size:
        largest = max(joint.dense.shapes, key=lambda x: math.prod(x[1]))[0]
        cause = f"each step decomposes a covariance matrix of side {size:,}"
        seconds = TRIALS * (SOLVE + 20 * size**3 * PRODUCT)
        yield Charge(largest, seconds, 4 * COPIES * size**2, cause, remedy)
    if joint.field and plan.find_structure and inputs:
        design = jax.eval_shape(plan.find_structure.design, inputs.data)
        yield from of_rows(joint.field, [rows for rows, _ in design], draws, batch)
        yield of_solves(joint.field, inputs.layout[FIELD], draws, batch)


def draws_of(block: Block) -> int:
    """The values of θ at which one step of a block takes the density."""
    if isinstance(block, OuterBlock):
        return TRIALS * 2 * block.size * block.frames
    if isinstance(block, OuterMember):
        return family_draws(block, block.joint.cost.work)
    return 0


def family_draws(block: FamilyBlock, work: float) -> int:
    """Each entry of a label takes every state in turn."""
    states = math.prod(block.form.eta_shape) if block.form.discrete else 1
    draws = int(np.clip(BUDGET / work / states, FEWEST_DRAWS, MOST_DRAWS))
    return draws * states * (TRIALS if block.guarded else 1)


def at_draws(site: str, one: Duration, draws: int, batch: int, remedy: str) -> Charge:
    cause = f"each step takes its density and gradient at {draws:,} draws"
    if one.side >= LARGE_SIDE:
        cause, remedy = f"{cause}, and factorises a matrix of side {one.side:,}", CUBIC
    seconds = draws * GRADIENT * one.seconds
    return Charge(site, seconds, COPIES * batch * one.width, cause, remedy)


def refits(field: Field, draws: int) -> int:
    """The solves of a step at the centre of θ."""
    return TRIALS if field.likelihoods else 0 if draws else 1


def of_rows(
    field: Field, design: list[Rows], draws: int, batch: int
) -> Iterator[Charge]:
    """Each term's residuals or predictors, their products, and their quadrature."""
    centres, count = refits(field, draws), len(field.gaussian)
    factors = [*field.gaussian, *(x.factor for x in field.likelihoods)]
    nodes = [x.log_prob for x in field.gaussian]
    nodes += [x.predictor.node for x in field.likelihoods]
    each = zip(factors, design, durations(nodes), strict=True)
    for index, (factor, rows, one) in enumerate(each):
        likelihood = field.likelihoods[index - count] if index >= count else None
        anew = draws * (likelihood.parametric if likelihood else 0)
        moving = draws * moves_with_outer(field, index)
        yield at_draws(factor.name, one, draws, batch if moving else 1, "")
        width = rows.dense.shape[-1] + rows.value.shape[-1]
        entries = math.prod(rows.shape) * width
        grams = centres + bool(draws) + GRADIENT * moving
        grams += (centres + GRADIENT * anew) * bool(likelihood)  # For the variances.
        seconds = (centres + draws) * entries * ENTRY + centres * one.seconds
        cause = f"each step sums products of the {width:,} latents that each row reads"
        numbers = COPIES * entries * (batch if moving else 1)
        yield Charge(factor.name, seconds + grams * gram(rows), numbers, cause)
        if likelihood:
            yield of_quadrature(field, likelihood, centres + anew)


def moves_with_outer(field: Field, index: int) -> bool:
    """Whether θ may change a term's rows, other than by scaling them."""
    nodes = list(field.terms[index]) if not field.unscaled[index] else []
    if index < len(field.gaussian):
        precision = field.gaussian[index].terms["precision"]
        nodes += [precision] * (precision.size > 1)
    return any(x.unknowns.difference(field.packing.names) for x in nodes)


def gram(rows: Rows) -> float:
    """The seconds of Aᵀ W A, or of A W Aᵀ if that is smaller."""
    count = math.prod(rows.shape)
    dense, sparse = rows.dense.shape[-1], rows.value.shape[-1]
    scattered = sparse * (sparse + dense) * ENTRY / 2
    return count * (dense * min(dense, count) * PRODUCT + scattered)


def of_quadrature(field: Field, likelihood: Likelihood, times: int) -> Charge:
    """What does not depend on the field is computed once for all nodes."""
    predictor, nodes = likelihood.predictor, len(likelihood.rule[0])
    _, whole = durations([predictor.node, predictor.rows])
    _, one = durations([predictor.node, predictor.rows], field.packing.names)
    seconds = GRADIENT * (whole.seconds + (nodes - 1) * one.seconds)
    seconds = times * (seconds + nodes * predictor.node.size * ENTRY)
    cause = f"each step takes its density at {nodes:,} quadrature nodes for each row"
    cause += f", {times:,} times over" * (times > TRIALS)
    numbers = (2 * nodes + COPIES) * predictor.node.size + COPIES * one.width
    return Charge(likelihood.factor.name, seconds, numbers, cause)


def of_solves(field: Field, structure: Structure, draws: int, batch: int) -> Charge:
    """The factorisations, which go to the field's largest site."""
    size, flops, centres = field.packing.size, structure.cost, refits(field, draws)
    # A matrix of side n takes n³ flops, and has n² entries.
    numbers = COPIES * max(batch, 1) * (flops ** (2 / 3) + 5 * size)
    if structure.on_host:  # Its gradient is in its cost, and it remembers its factors.
        draws //= 1 if field.likelihoods else TRIALS
        seconds = (centres + draws) * (flops * HOST_FLOP + size * HOST_LATENT)
        numbers += REMEMBERED
    else:
        calls = min(SOLVE, 5 * size**2 * ENTRY)  # Tiny solves go many to a call.
        seconds = (centres + 2 * draws) * (flops * PRODUCT + calls)
    largest = max(field.packing.shapes, key=lambda x: math.prod(x[1]))[0]
    cause = (
        f"each step solves for the field's {size:,} latents together, in "
        f"{centres + draws:,} factorisation{'s' * (centres + draws > 1)}"
    )
    is_dense = flops >= size**3 and size >= LARGE_SIDE
    return Charge(largest, seconds, numbers, cause, CUBIC * is_dense)


def of_family(block: FamilyBlock, layout: Mapping) -> Iterator[Charge]:
    """One update of a block: its own parameters, and a message from each term."""
    times, size = TRIALS if block.guarded else 1, math.prod(block.form.eta_shape)
    cause = f"each step updates {size:,} parameters for it"
    site = (block.sites or (block.terms[-1].factor.name,))[0]
    yield Charge(site, times * size * PARAMETER, 2 * COPIES * size, cause)
    for term in block.terms:
        if isinstance(term, Counts):
            yield of_counts(term, layout)
        else:
            yield of_drawn(term, block) if term.sampled else of_closed(term, times)


def points_of(term: Expected) -> int:
    """The states and quadrature nodes that each of its rows is summed over."""
    return math.prod(term.forms[x.name].num_points for x in term.summed)


def of_drawn(term: Expected, block: FamilyBlock) -> Charge:
    rows, points = [term.factor.log_prob], points_of(term)
    (one,), draws = durations(rows), family_draws(block, points * cost(rows).work)
    batch = min(draws, batch_size(one.width))
    return at_draws(term.factor.name, one, points * draws, batch, "")


def of_closed(term: Expected, times: int) -> Charge:
    factor, points = term.factor, points_of(term)
    if term.summed:
        entries = points * factor.log_prob.size * math.prod(factor.event_shape)
        cause = f"each step takes its density at {points:,} values for each row"
        return Charge(factor.name, times * entries * ENTRY, entries, cause)
    (one,), forms = durations([factor.log_prob]), term.forms.values()
    # A vector's second moments outnumber its entries.
    each = max((math.prod(x.eta_shape) / math.prod(x.shape) for x in forms), default=1)
    seconds = times * GRADIENT * each * one.seconds
    cause = "each step takes the moments of its rows"
    return Charge(factor.name, seconds, each * one.width, cause)


def of_counts(term: Counts, layout: Mapping) -> Charge:
    """Each outcome that was seen is shared among the topics."""
    listed = layout.get(term.key)
    seen = listed.counts.size if listed else term.factor.value.size
    tables = (x.eta_shape for x in term.forms.values())
    topics = max(
        (math.prod(x[:-1]) for x in tables if x[-1] == term.outcomes), default=1
    )
    is_dense = term.factor.event_shape and not (listed and listed.index is not None)
    price = GRADIENT * PRODUCT if is_dense else ENTRY
    cause = f"each step shares {seen:,} counts among {topics:,} components"
    numbers = seen * (COPIES if is_dense else topics)
    return Charge(term.factor.name, seen * (topics * price + ENTRY), numbers, cause)

"""Add up a step's charges, and name the site that has the largest share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from cvi.blocks.block import Inputs
from cvi.graph.model import Model
from cvi.graph.read.batches import Plate
from cvi.plan.batches import local_blocks, obstacle
from cvi.plan.charges import Charge, charges, of_family
from cvi.plan.choose import Plan
from cvi.plan.table import SLOW_STEP, StepCost, Table

OVERHEAD = 1e-3  # The seconds of any step.
LOCAL_SWEEPS = 15  # That coupled local blocks take to settle in a batch.
# The bytes that compiling takes: without the optimiser, with it, and with a field too.
PLAIN_PROGRAMS, PROGRAMS, FIELD_PROGRAMS = 7e7, 2e8, 3.5e8
OPTIMISED = 1e5  # The work in a density from which its programs usually are.
PART = 2e4  # The bytes of one part's book-keeping.
SUBSAMPLE = "If it takes many steps, subsample_size in plate {!r} may save time."


def describe(
    plan: Plan, inputs: Inputs, plate: Plate | None, notes: tuple[str, ...]
) -> Table:
    """A plan's table with its cost; by batches, if a `plate` is subsampled."""
    own = list(by_batch(plan, inputs, plate) if plate else on_all_rows(plan, inputs))
    held = FIELD_PROGRAMS if plan.joint.field else PROGRAMS
    cost = total(plan.model, own, held if plan.work >= OPTIMISED else PLAIN_PROGRAMS)
    if not (plate or cost.remedy):
        cost = cost._replace(remedy=subsampling(plan, cost.site))
    return plan.table(inputs) + Table((), (), notes, cost=cost)


def cost_apart(whole: Model, part: Plan, count: int) -> StepCost:
    """Of a step in every part, one after another."""
    own = [
        x._replace(
            seconds=count * x.seconds, cause=f"{x.cause}, in each of {count:,} parts"
        )
        for x in charges(part, None)
    ]
    return total(whole, own, PROGRAMS + count * PART)


def on_all_rows(plan: Plan, inputs: Inputs) -> Iterator[Charge]:
    yield from charges(plan, inputs)
    for block in plan.family_blocks:
        yield from of_family(block, inputs.layout)


def by_batch(plan: Plan, inputs: Inputs, plate: Plate) -> Iterator[Charge]:
    """The memory is that of all rows, since the fit ends with a step on them."""
    local, factors = local_blocks(plan, plate), plan.model.factors
    coupled = len(local) > 1 or any(block.bound for block in local)

    def scaled(x: Charge, times: int = 1) -> Charge:
        inside = x.site in factors and plate.holds(factors[x.site])
        share = plate.batch / plate.size if inside else 1
        return x._replace(seconds=times * share * x.seconds)

    yield from map(scaled, charges(plan, inputs))
    for block in plan.family_blocks:
        times = LOCAL_SWEEPS if coupled and block in local else 1
        yield from (scaled(x, times) for x in of_family(block, inputs.layout))


def total(model: Model, own: Sequence[Charge], held: float) -> StepCost:
    """The cause is that of the time, unless a step is quick."""
    seconds = OVERHEAD + sum(x.seconds for x in own)
    data = sum(x.size * getattr(x.aval.dtype, "itemsize", 8) for x in model.data)
    memory = held + 2 * data + 8 * sum(x.numbers for x in own)

    def weight(x: Charge) -> float:
        return x.seconds if seconds >= SLOW_STEP else x.numbers

    by_site = defaultdict(list)
    for x in sorted(own, key=weight, reverse=True):
        by_site[x.site] += [x] * (x.site in model.factors)
    top = max(by_site.values(), key=lambda xs: sum(map(weight, xs)), default=[])
    site, cause = (top[0].site, top[0].cause) if top else ("", "")
    remedy = next((x.remedy for x in top if x.remedy), "")
    return StepCost(float(seconds), float(memory), site, cause, remedy)


def subsampling(plan: Plan, site: str) -> str:
    """Batches pay only where local latents make for many steps on all rows."""
    model = plan.model
    if site not in model.factors or model.summed or model.params or plan.joint.effects:
        return ""
    plates = (Plate(x.name, x.size, 1) for x in model.factors[site].plates)
    usable = (x for x in plates if local_blocks(plan, x) and not obstacle(plan, x))
    longest = max(usable, key=lambda x: x.size, default=None)
    return SUBSAMPLE.format(longest.name) if longest else ""

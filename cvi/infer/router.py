"""Choose the way that a model goes: whole, in parts, or with its labels summed out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from cvi.correct.verdict import names
from cvi.devices.compile import Ahead
from cvi.graph.check.audit import Audit
from cvi.graph.model import Model, per_model
from cvi.graph.read.arguments import Arguments, ModelFunction
from cvi.graph.read.batches import Plate
from cvi.graph.read.reader import Reading
from cvi.infer.apart import Apart
from cvi.infer.clustered import find_clustered
from cvi.infer.combine import joint_table
from cvi.infer.program import frugal
from cvi.infer.relay import Seed
from cvi.infer.route import Route, choose_route, read_whole, refuse_stream
from cvi.infer.summed import label_calls, tabled
from cvi.labels.entries import Unsummable
from cvi.labels.marginal import Summed
from cvi.labels.opened import opened
from cvi.plan.apart import find_parts
from cvi.plan.choose import Choices, Plan
from cvi.plan.forecast import describe
from cvi.plan.mixtures import (
    QUICK,
    TOO_SLOW,
    ascent_for,
    step_work,
    with_closed_forms,
)
from cvi.plan.submodels import find_submodels
from cvi.plan.summed import describe_sums, is_too_large, plan_sums
from cvi.plan.table import Table

Router = Callable[[Choices], "Way"]
UNSUMMED = "{} could not be summed out, since {}, so the fit is by coordinate ascent."
ALONE = "The model is too large to correct, so the fit is by coordinate ascent."
RELAYED = (
    "Coordinate ascent over the labels goes first. It is the fit if the components "
    "hardly overlap and it passes its test; otherwise draws go on from its optima, "
    "and the cost of a step is theirs."
)


class Submodels(NamedTuple):
    """The route of a model whose sub-models are fitted one by one."""

    reading: Reading
    routers: dict[Model, Router]


class Sums(NamedTuple):
    """The route of a model whose labels are summed out."""

    audit: Audit  # Of the whole, as the labels' tables give it.
    summed: Summed
    rest: Router  # Of the continuous model that remains.


class Relay(NamedTuple):
    """The route of a mixture whose optima coordinate ascent finds first."""

    first: Route
    then: Route | Sums


Way = Route | Apart | Submodels | Sums | Relay


@dataclass(frozen=True)
class Call:
    """A model that has been read with its arguments."""

    function: ModelFunction
    arguments: Arguments
    reading: Reading
    plates: tuple[Plate, ...]  # Those that are subsampled.
    ahead: Ahead | None = None
    labelled: Model | None = None  # The whole, if this is what its sums leave.

    def way(self, own: Model, choices: Choices) -> Way:
        """Of the model, or of one of its sub-models."""
        whole, data = self.reading, self.reading.data
        if not (self.plates or choices.named):
            if parts := find_parts(own, data):
                return Apart(whole, parts)
            if own is whole.build() and (each := find_submodels(own, data)):
                return Submodels(whole, {x: partial(self.way, x) for x in each})
        batched = self.route(own, choices) if self.plates else None
        if batched and (batched.minibatch or choices != Choices()):
            return batched
        if choices != Choices():
            return self.route(own, with_closed_forms(own, choices))
        try:
            if summed := plan_sums(own, data):
                sums = self.summing(summed)
                return (
                    sums
                    if summed.has_chains
                    else self.hastened(own, summed.model, sums)
                )
        except Unsummable as reason:
            found = batched or self.route(own, with_closed_forms(own, choices))
            labels = [name for name, x in own.latents.items() if x.discrete]
            note = UNSUMMED.format(names(labels), reason)
            return found._replace(notes=(*found.notes, note), caveat=note)
        if batched or own.summed:
            return batched or approached(self.clustering(self.route(own, choices)))
        found = self.route(own, with_closed_forms(own, choices))
        return self.hastened(own, own, self.clustering(found))

    def hastened(self, own: Model, summed: Model, then: Route | Sums) -> Way:
        """Let coordinate ascent go first, or alone, where steps of θ are costly."""
        if self.plates or not (choices := ascent_for(own, summed)):
            return then
        last = then.rest(Choices()) if isinstance(then, Sums) else then
        if not isinstance(last, Route) or last.program.plan.factorised:
            return then
        first = self.route(own, choices)
        if step_work(summed) > TOO_SLOW or first.program.plan.folded:
            return first._replace(notes=(ALONE,), caveat=ALONE)
        return Relay(first, then)

    def route(self, own: Model, choices: Choices) -> Route:
        reading = replace(self.reading, build=lambda: own)
        choices = choices._replace(folds=True)
        found = choose_route(
            self.function, self.arguments, reading, self.plates, choices
        )
        return found._replace(reading=self.reading, ahead=self.ahead)

    def clustering(self, route: Route) -> Route:
        plan = route.program.plan
        if not is_dense(plan):
            return route
        whole = self.labelled or all_opened(plan.model)
        return route._replace(
            clustered=find_clustered(whole, plan.joint, self.reading.data)
        )

    def summing(self, summed: Summed) -> Sums:
        audit = Audit(self.reading, tabled(self.reading.build(), summed))
        reading = replace(self.reading, build=lambda: summed.model)
        ahead = partial(label_calls, summed, audit)
        rest = replace(
            self, reading=reading, plates=(), ahead=ahead, labelled=summed.whole
        )
        if not is_too_large(summed.model, summed.with_terms):
            return Sums(audit, summed, partial(rest.way, summed.model))
        alone = rest.route(summed.with_terms, Choices(opens=True))
        return Sums(
            audit, summed, lambda _: alone._replace(notes=(ALONE,), caveat=ALONE)
        )


def router(function: ModelFunction, arguments: Arguments) -> Router:
    """Read a model once, to be planned with a field or without."""
    plates, whole = read_whole(function, arguments)
    if not whole:
        raise refuse_stream(plates[0])
    return partial(Call(function, arguments, whole, plates).way, whole.build())


def is_dense(plan: Plan) -> bool:
    """Whether one Gaussian is all of q."""
    joint = plan.joint
    return not (plan.factorised or joint.field or joint.members or plan.model.params)


@per_model
def all_opened(model: Model) -> Model:
    return opened(model, tuple(model.latents))


def approached(route: Route) -> Route:
    """Let single gradients lead a dense θ to its optima, if its steps are costly."""
    plan = route.program.plan
    if not is_dense(plan) or plan.joint.effects or step_work(plan.model) < QUICK:
        return route
    program = frugal(plan.model, route.program)
    return route._replace(program=program, approached=True)


def seeded(relay: Relay, seeds: tuple[Seed, ...], choices: Choices) -> Way:
    """The second leg, from these starts."""

    def sown(route: Way) -> Route:
        assert isinstance(route, Route)
        model = route.program.plan.model
        program = route.program if route.approached else frugal(model, route.program)
        notes = (*route.notes, RELAYED)
        return route._replace(
            program=program, notes=notes, seeds=seeds, approached=False, clustered=None
        )

    if not isinstance(then := relay.then, Sums):
        return sown(then)
    return then._replace(rest=lambda choices: sown(then.rest(choices)))


def after_ascent(relay: Relay, table: Table) -> Table:
    """The table of the second leg, with the first one's method for each factor."""
    first = {row.factor: row for row in table_of(relay.first).factors}
    factors = (
        row._replace(
            method=f"{x.method}, then {row.method}", why=f"{x.why}; then {row.why}"
        )
        if (x := first.get(row.factor)) and x.method != row.method
        else row
        for row in table.factors
    )
    return replace(table, factors=tuple(factors))


def table_of(way: Way) -> Table:
    if isinstance(way, Relay):
        return after_ascent(way, table_of(seeded(way, (), Choices())))
    if isinstance(way, Submodels):
        tables = {x: table_of(plan(Choices())) for x, plan in way.routers.items()}
        return joint_table(way.reading.build(), tables)
    if isinstance(way, Sums):
        return describe_sums(way.summed, table_of(way.rest(Choices())))
    if isinstance(way, Apart):
        return way.parts.table
    plate = way.minibatch.batched.plate if way.minibatch else None
    return describe(way.program.plan, way.inputs, plate, way.notes)

"""Fit q: climb from several starts, scan for a higher optimum, and recentre."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cvi.blocks.angles import TURNS
from cvi.blocks.conditional import FIELD, is_on_host
from cvi.blocks.joint import OUTER
from cvi.blocks.relabel import mixture_labels
from cvi.blocks.starts import AT_RANDOM
from cvi.correct.joint.view import View
from cvi.correct.joint.whole import first_calls
from cvi.devices.compile import precompile
from cvi.engine.mixtures import challenge
from cvi.engine.passes import BatchSearch
from cvi.engine.recentre import recentre
from cvi.engine.search import CLEARLY_WORSE, Search
from cvi.graph.check.audit import Audit
from cvi.graph.check.diagnose import refuse_underivable
from cvi.infer.approach import approach
from cvi.infer.effort import count_starts
from cvi.infer.program import Program
from cvi.infer.progress import Progress
from cvi.infer.relay import sow
from cvi.infer.resume import resume
from cvi.infer.route import Route, passes_for
from cvi.infer.scout import Scan, find_labels, scout, scout_labellings
from cvi.infer.seams import find_turns
from cvi.infer.settings import Settings

# Where no scan of θ would find a higher optimum, starts do all the looking. Sixteen
# miss one that draws a quarter of them once in a hundred fits.
BLIND_ROUNDS = 4
MAX_REORDERINGS = 10  # Each brings at least one more component under its own prior.


def make_search(
    route: Route, rng: np.random.Generator, max_steps: int, step_size: float
) -> Search:
    program, plan = route.program, route.program.plan
    one_step = plan.exact and not plan.model.params and step_size == 1
    runner, kind = program, Search
    if minibatch := route.minibatch:
        runner = passes = passes_for(plan.model, minibatch.batched, plan)
        kind = partial(BatchSearch, passes=passes, batch_inputs=minibatch.inputs)
    # Each estimate is dear, and only pseudo-observations would outdate the last one.
    field = plan.joint.field
    remembered = bool(field and not field.likelihoods and is_on_host(route.inputs))
    settings = route.inputs, rng, max_steps, step_size, one_step
    parts = program.engine.blocks, runner.engine, runner.one_pass
    return kind(*parts, *settings, keeps_draws=remembered)


def warm_up(route: Route, search: Search, audit: Audit) -> None:
    """Before a program's first run, compile its parts side by side."""
    program, plan = route.program, route.program.plan
    joint = plan.joint.sites and not (search.engine.plate or plan.factorised)
    alone = route.caveat and mixture_labels(search.engine.blocks)  # No θ will follow.
    if program.warm or not (joint or plan.rough or alone):
        return
    program.warm, search = True, replace(search, rng=np.random.default_rng(0))
    attempt = AT_RANDOM if alone else 0  # Only the shapes matter.
    q = {x.name: x.start(search.inputs, search.rng, attempt) for x in search.blocks}

    def calls() -> Iterator[tuple[Any, tuple]]:
        yield from search.first_calls(q)
        if joint:
            yield from first_calls(View(program.maps, search.inputs, q))
        for block in plan.family_blocks if alone else ():
            yield block.largest_gap, (q[block.name],) * 2
        if plan.folded:
            yield program.labels, (search.inputs, q)
        if route.clustered:
            yield route.clustered.call(search.inputs, q)
        if route.approached:
            yield program.maps.slope, (search.inputs, q, q[OUTER].mean)
        yield from (
            route.ahead() if route.ahead else [(audit.program, audit.arguments())]
        )

    precompile(calls())


def fit_q(
    route: Route, search: Search, audit: Audit, settings: Settings, progress: Progress
) -> View | None:
    """The best q, or None if no start has an ELBO."""
    program, plan, inputs = route.program, route.program.plan, search.inputs
    factoring = inputs.layout[FIELD].cost / 4 if is_on_host(inputs) else 0
    asked = settings.num_starts
    least, most = count_starts(plan, asked, factoring)
    try:
        progress.compiling(least)
        warm_up(route, search, audit)
        progress.interrupts.check_unless_holding()
        resume(search, settings.resume, optional=not (asked or search.one_step))
        if len(search.climbs) < most or not (asked or search.best.converged):
            start_afresh(route, search, asked, least, most)
        if search.climbs and not (asked or search.engine.plate):
            challenge(search)
    except (NotImplementedError, TypeError, ValueError) as error:
        refuse_underivable(plan.model, search.inputs.data, error)
        raise
    progress.phase("looking for a higher optimum")
    return refine(program, search) if search.climbs else None


def start_afresh(
    route: Route, search: Search, asked: int | None, least: int, most: int
) -> None:
    plan = route.program.plan
    if not asked and (route.approached or route.clustered):
        lead(route, search, least, most)
    elif not sow(route.program, search, route.seeds):
        blind = plan.joint.outer.size and not plan.bounded
        rough = blind or (plan.model.summed and not asked)
        search.run(least, most, BLIND_ROUNDS * least if rough else 0)


def lead(route: Route, search: Search, least: int, most: int) -> None:
    """Begin with what is known of the optima. If others beat that, try many more."""
    leads = route.clustered.starts(search) if route.clustered else []
    if route.approached and approach(route.program, search, leads):
        return
    led = [search.attempt({**search.start(0), OUTER: start}) for start in leads]
    search.run(least, most)
    rough = search.climbs and search.is_rough()
    if rough and not any(x.elbo > search.best.elbo - CLEARLY_WORSE / 2 for x in led):
        search.run(BLIND_ROUNDS * least, most)


def refine(program: Program, search: Search, scan: Scan | None = None) -> View:
    """Scan for a higher optimum, turn angles, find relabellings, and recentre."""
    plan, joint = program.plan, program.plan.joint
    view = View(program.maps, search.inputs, search.best.state.q)
    scout(search, plan, view, scan)
    if turn_angles(program, search):
        view = View(program.maps, search.inputs, search.best.state.q)
        scout(search, plan, view, scan)
    if search.best.state.q is not view.q:
        view = View(program.maps, search.inputs, search.best.state.q)
    relabellings = find_labels(view, search.rng) if joint.sites else ()
    for _ in range(MAX_REORDERINGS if relabellings else 0):
        scout_labellings(search, replace(view, relabellings=relabellings))
        if search.best.state.q is view.q:
            break
        view = View(program.maps, search.inputs, search.best.state.q)
    view = recentred(search, view)
    return view.labelled(relabellings, search.rng) if relabellings else view


def turn_angles(program: Program, search: Search) -> bool:
    """Search anew if an angle's seam cuts its posterior, with the seam moved away."""
    view, before = View(program.maps, search.inputs, search.best.state.q), search.climbs
    if search.engine.plate or not (turns := find_turns(search, view)):
        return False
    turned = replace(search, climbs=[])
    turned.inputs = view.inputs._replace(layout={**view.inputs.layout, TURNS: turns})
    turned.run(len(before), max(len(before), count_starts(program.plan, None)[1]))
    if not turned.climbs or turned.best.elbo < search.best.elbo - CLEARLY_WORSE / 2:
        return False
    vars(search).update(vars(turned))  # With all that it remembers of its starts.
    return True


def recentred(search: Search, view: View) -> View:
    """The view of the best start, with a hierarchy's centring refitted."""
    joint = view.maps.joint
    if not (joint.effects and search.best.converged):
        return view
    centre = view.outer_values(np.zeros((1, joint.outer.size)))
    inputs, climb = recentre(search, joint, {n: x[0] for n, x in centre.items()})
    return replace(view, inputs=inputs, q=climb.state.q)

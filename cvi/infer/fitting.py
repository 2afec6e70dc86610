"""Fit q: climb from several starts, scan for a higher optimum, and recentre."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from cvi.blocks.block import Q
from cvi.blocks.conditional import FIELD
from cvi.correct.joint.view import View
from cvi.correct.joint.whole import first_calls
from cvi.devices.compile import CHEAP, precompile
from cvi.engine.passes import BatchSearch
from cvi.engine.recentre import recentre
from cvi.engine.search import ROUNDS, Search
from cvi.graph.check.audit import Audit
from cvi.graph.check.diagnose import refuse_underivable
from cvi.infer.program import Program, is_on_host
from cvi.infer.route import Route, passes_for
from cvi.infer.scout import Scan, scout
from cvi.plan.choose import Plan

COSTLY = 3e6  # The work in one density above which a start takes seconds.
# Where θ cannot be scanned for a higher optimum, starts do all the looking. Sixteen
# miss one that draws a quarter of them once in a hundred fits.
BLIND_ROUNDS = 4
MOST_ROUNDS = 10  # Of starts, while no two have found the best optimum.


def make_search(
    route: Route, rng: np.random.Generator, max_steps: int, step_size: float
) -> Search:
    program, plan = route.program, route.program.plan
    one_step = plan.exact and not plan.model.params and step_size == 1
    runner, kind = program, Search
    if minibatch := route.minibatch:
        runner = passes = passes_for(plan.model, minibatch.batched, plan)
        kind = partial(BatchSearch, passes=passes, batch_inputs=minibatch.inputs)
    # The host remembers its factors, and only pseudo-observations would change them.
    field = plan.joint.field
    remembered = bool(field and not field.likelihoods and is_on_host(route.inputs))
    settings = route.inputs, rng, max_steps, step_size, one_step
    parts = program.engine.blocks, runner.engine, runner.one_pass
    return kind(*parts, *settings, keeps_draws=remembered)


def count_starts(plan: Plan, asked: int | None, hosted: float = 0) -> tuple[int, int]:
    """How many starts to run, and the most if no two find the best optimum.

    `hosted` is the work that the host adds to each density.
    """
    if asked or plan.unique:
        return asked or 1, asked or 1
    few, work = plan.tame or plan.factorised, plan.work + hosted
    starts = 6 if work < CHEAP else 4 if work < COSTLY * (1 if few else 5) else 2
    # Mean field is seldom trusted, so many starts would not change its verdict.
    return starts, starts * (ROUNDS if plan.factorised else MOST_ROUNDS)


def warm_up(program: Program, search: Search, audit: Audit) -> None:
    """Before a program's first run, compile its parts side by side."""
    plan = program.plan
    if program.warm or search.engine.plate or plan.factorised or not plan.joint.sites:
        return
    program.warm, search = True, replace(search, rng=np.random.default_rng(0))
    q = search.start(0)
    first = search.one_pass, search.arguments(search.engine.begin(q))
    maps = first_calls(View(program.maps, search.inputs, q))
    precompile(*maps, first, (audit.program, audit.arguments()))


def fit_q(
    program: Program,
    search: Search,
    audit: Audit,
    starts: int | None,
    adjust: Callable[[Q], Q],
    check: Callable[[], object],
) -> View | None:
    """The best q, or None if no start has an ELBO; `adjust` may replace the first."""
    plan = program.plan
    try:
        warm_up(program, search, audit)
        check()
        inputs = search.inputs
        hosted = inputs.layout[FIELD].cost / 4 if is_on_host(inputs) else 0
        least, most = count_starts(plan, starts, hosted)
        blind = plan.joint.outer.size and not plan.bounded
        search.run(least, most, adjust, BLIND_ROUNDS * least if blind else 0)
    except (NotImplementedError, TypeError, ValueError) as error:
        refuse_underivable(plan.model, search.inputs.data, error)
        raise
    return refine(program, search) if search.climbs else None


def refine(program: Program, search: Search, scan: Scan | None = None) -> View:
    """Scan for a higher optimum, and recentre."""
    plan, joint = program.plan, program.plan.joint
    view = View(program.maps, search.inputs, search.best.state.q)
    scout(search, plan, view, scan)
    if search.best.state.q is not view.q:
        view = View(program.maps, search.inputs, search.best.state.q)
    if not (joint.effects and search.best.converged):
        return view
    centre = view.outer_values(np.zeros((1, joint.outer.size)))
    inputs, climb = recentre(search, joint, {n: x[0] for n, x in centre.items()})
    return View(program.maps, inputs, climb.state.q)

"""Fit, correct and judge independent parts apart, through the programs of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from threading import Lock
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from cvi.blocks.block import Inputs, Q
from cvi.blocks.gaussian import Gaussian
from cvi.blocks.joint import OUTER
from cvi.blocks.priors import Frame
from cvi.correct.apart import (
    Findings,
    PartCorrector,
    ess_of_parts,
    in_whole,
    judge_parts,
    located,
    resampled,
)
from cvi.correct.error import Report
from cvi.correct.examine import examine
from cvi.correct.joint.maps import Maps
from cvi.correct.joint.view import MAX_BATCH, View
from cvi.correct.joint.whole import first_calls
from cvi.correct.verdict import Course, Modes
from cvi.devices.compile import MANY, jit, precompile
from cvi.devices.threads import on_threads
from cvi.engine.abreast import Abreast, PartSearch, stack, strides, take
from cvi.engine.step import Engine
from cvi.graph.check.audit import Audit
from cvi.graph.check.diagnose import refuse_underivable
from cvi.graph.expression import computes
from cvi.graph.host import compute
from cvi.graph.model import Data, Model, per_model
from cvi.graph.read.reader import Reading
from cvi.infer.combine import joint_history
from cvi.infer.conclude import appraise, has_flat_prior
from cvi.infer.effort import FREE, count_starts
from cvi.infer.fitting import refine
from cvi.infer.program import Program
from cvi.infer.progress import Progress
from cvi.infer.resume import flatten, restore
from cvi.infer.scout import SCOUT_WORK, SCOUTED, Scan
from cvi.infer.settings import Settings
from cvi.plan.apart import Index, Parts
from cvi.plan.choose import constant_factors
from cvi.plan.free import is_linear
from cvi.posterior.part import Draws
from cvi.posterior.particles import DrawnField, Particles
from cvi.posterior.posterior import Posterior
from cvi.results.fit import Fit, Source

# A call has as many slots as make it this much work for each draw, or else so many.
CALL_WORK, MAX_WIDTH = 1e6, 32
SHARED_SCANS = 16  # That are kept, where the parts have several priors.


class Apart(NamedTuple):
    """The route of a model that is all independent parts."""

    reading: Reading
    parts: Parts


class NoStart(Exception):
    """Names a part that has no ELBO at any start."""


def width_of(parts: Parts) -> int:
    """The slots of one call."""
    return int(np.clip(CALL_WORK / parts.plan.work, 1, min(MAX_WIDTH, parts.count)))


@per_model
def program_of(_: Model, parts: Parts) -> Program:
    """Its code is worth optimising if that of all parts together would be."""

    def compile(function: Callable, calls: float) -> Callable:
        return jit(function, calls * parts.count)

    plan, engine = parts.plan, Engine.on_all_rows(parts.plan.blocks)
    # A compiled identity places small arrays many times faster than `device_put`.
    maps = Maps(plan.joint, compile, jit(lambda tree: tree, 0))
    program = jit(partial(strides, engine), MANY * parts.count / width_of(parts))
    return Program(plan, engine, program, maps)


@dataclass
class Job:
    """The course of one part, which has its own random numbers."""

    index: Index
    search: PartSearch
    corrector: PartCorrector
    starts: Sequence[Gaussian]
    scan: Callable[[], Scan]
    findings: Findings | None = None
    elbo: float = -np.inf

    @property
    def q(self) -> Q:
        """As the search left it or, before that, where it would begin."""
        return (
            self.search.best.state.q if self.search.climbs else {OUTER: self.starts[0]}
        )


@dataclass(frozen=True)
class Run:
    parts: Parts
    program: Program
    settings: Settings
    draws: Draws  # Of the whole, into which each part writes its own.
    resumed: bool  # Whether the first start is an earlier fit.

    def search(self, jobs: Sequence[Job]) -> None:
        """Run the starts that every part takes, side by side."""
        first, inputs = jobs[0].search, [job.search.inputs for job in jobs]
        starts = stack([job.starts for job in jobs])
        found = first.abreast.search(inputs, starts, first.max_steps, first.rng)
        for job, climbs in zip(jobs, found, strict=True):
            climbs[0].resumed = self.resumed
            job.search.adopt(climbs)
            if job.search.climbs:
                job.elbo = job.search.best.elbo

    def finish(self, job: Job) -> None:
        """Go on as with any small model: further starts, the scan, the correction."""
        program, search, settings = self.program, job.search, self.settings
        least, most = count_starts(program.plan, settings.num_starts)
        count = len(search.climbs)
        if count < least or (count < most and not search.confirmed()):
            search.run(least, most)
        if not search.climbs:
            raise NoStart(self.parts.name(job.index))
        view = refine(program, search, job.scan())
        outcome, course, (report,), modes = appraise(
            program.plan, search, job.corrector, view, settings.correct
        )
        assert outcome and isinstance(outcome.part, Particles)
        count = self.store(job, outcome.part)
        report = located(report, program.plan.model, search.inputs.data)
        report = resampled(report, outcome.part.weights, count)
        job.findings = Findings(
            course, [in_whole(self.parts, job.index, report)], modes
        )
        job.elbo = search.best.elbo if outcome.elbo is None else outcome.elbo

    def cut_short(self, job: Job) -> None:
        """Give one batch of draws of q as it stands."""
        search = job.search
        view = View(self.program.maps, search.inputs, job.q)
        noise = search.rng.standard_normal((MAX_BATCH, len(view.outer.mean)))
        self.store(
            job, Particles(np.full(MAX_BATCH, 1 / MAX_BATCH), view.outer_values(noise))
        )
        settled = bool(search.climbs) and search.best.converged
        job.findings = Findings(Course(False, False, settled, True), [], Modes())

    def store(self, job: Job, part: Particles) -> int:
        """Resample a part in an order of its own, so that parts are independent.

        Its draws are sorted by how extreme they are, and the middle of each stratum is
        taken: a chance draw from the last would now and then swell a long tail's sd.
        """
        count = len(next(iter(self.draws.values())))
        levels = (np.arange(count) + 0.5) / count
        rows = np.searchsorted(np.cumsum(part.weights)[:-1], levels)
        job.search.rng.shuffle(rows)
        for site, x in part.values.items():
            self.draws[site][:, *self.parts.place(site, job.index)] = x[rows]
        return count


def fit_apart(
    route: Apart,
    settings: Settings,
    source: Source,
    rng: np.random.Generator,
    progress: Progress,
) -> Fit:
    (reading, parts), interrupts = route, progress.interrupts
    progress.compiling(0)
    program, audit = program_of(parts.whole, parts), Audit(reading, reading.build())
    attempts = range(count_starts(program.plan, settings.num_starts)[0])
    starts = [parts.starts(reading.data, rng, attempt) for attempt in attempts]
    if earlier := restore(settings.resume, {OUTER: starts[0]}):
        starts = [earlier[OUTER], *starts[:-1]]
    jobs = make_jobs(route, program, settings, starts, rng, interrupts.check)
    nodes = parts.whole.unknowns
    count = jobs[0].corrector.stored_draws(sum(x.size for x in nodes.values()))
    draws = {site: np.empty((count, *x.shape)) for site, x in nodes.items()}
    run = Run(parts, program, settings, draws, bool(earlier))
    width = jobs[0].search.abreast.width
    groups = [jobs[start : start + width] for start in range(0, len(jobs), width)]
    try:
        warm_up(program, jobs[0], parts, audit)
        # Some threads compute densities while another does a part's book-keeping.
        on_threads(run.search, groups, partial(progress.parts, "fitted"))
        on_threads(run.finish, jobs, partial(progress.parts, "judged"))
    except KeyboardInterrupt:
        if not any(job.search.climbs for job in jobs):
            raise
        for job in filter(lambda job: not job.findings, jobs):
            run.cut_short(job)
    return collect(run, jobs, audit, source, rng, progress.began)


def make_jobs(
    route: Apart,
    program: Program,
    settings: Settings,
    starts: Sequence[Gaussian],
    rng: np.random.Generator,
    check: Callable[[], object],
) -> list[Job]:
    (reading, parts), plan, jobs = route, program.plan, []
    datas = list(parts.data(reading.data))
    shared = [
        x if all(x is y for y in rest) else None
        for x, *rest in zip(*datas, strict=True)
    ]
    width = width_of(parts)
    abreast = Abreast(
        program.engine, program.one_pass, width, shared, settings.step_size
    )
    own = zip(parts.indices, datas, rng.spawn(parts.count), strict=True)

    scans = make_scans(parts, reading.data, rng)

    def heed(*_: object) -> None:
        check()

    for row, (index, data, rng) in enumerate(own):
        inputs = Inputs(data, plan.centring(data))
        steps = settings.max_steps, settings.step_size, False
        search = PartSearch(
            plan.blocks,
            program.engine,
            program.one_pass,
            inputs,
            rng,
            *steps,
            heed,
            abreast=abreast,
        )
        corrector = PartCorrector(
            plan.joint.sites,
            settings.effective_draws,
            rng,
            heed,
            count=parts.count,
            work=plan.work,
        )
        jobs.append(Job(index, search, corrector, take(starts, row), scans[row]))
    return jobs


def make_scans(
    parts: Parts, data: Data, rng: np.random.Generator
) -> list[Callable[[], Scan]]:
    """Parts with one prior share their points, of which each gets at least a batch."""
    plan, frames, seed = parts.plan, parts.frames(data), rng.integers(2**32)
    count = int(np.clip(SCOUT_WORK / plan.work / parts.count, MAX_BATCH, SCOUTED[1]))

    @cached(
        LRUCache(SHARED_SCANS), lambda x: b"".join(map(np.ndarray.tobytes, x)), Lock()
    )
    def scan(frame: Frame) -> Scan:
        return Scan.of(plan.joint, frame, count, np.random.default_rng(seed))

    return [partial(scan, frame) for frame in frames]


def warm_up(program: Program, job: Job, parts: Parts, audit: Audit) -> None:
    """Before a program's first run, compile its parts side by side."""
    if program.warm:
        return
    search = replace(job.search, rng=np.random.default_rng(0))
    slot = search.slot(search.engine.begin(job.q), 1)
    first = program.one_pass, next(search.abreast.calls(slot))
    maps = first_calls(View(program.maps, search.inputs, job.q))
    # Far out, a difference of log Γ's is all rounding, which some part is sure to meet.
    rows = [
        factor.log_prob for factor in parts.whole.factors_of(program.plan.joint.sites)
    ]
    if program.plan.work * parts.count >= FREE and computes(rows, "lgamma"):
        values = {n: np.zeros(x.shape) for n, x in program.plan.model.latents.items()}
        maps.append((program.maps.rounding, (search.inputs, job.q, values)))
    try:
        precompile([first, *maps, (audit.program, audit.arguments())])
    except (NotImplementedError, TypeError, ValueError) as error:
        refuse_underivable(audit.model, audit.reading.data, error)
        raise
    program.warm = True


def collect(
    run: Run,
    jobs: Sequence[Job],
    audit: Audit,
    source: Source,
    rng: np.random.Generator,
    began: float,
) -> Fit:
    parts, whole, plan = run.parts, run.parts.whole, run.program.plan
    count = len(next(iter(run.draws.values())))
    linear = all(map(is_linear, whole.latents.values()))
    kind = DrawnField if linear else Particles
    posterior = Posterior((kind(np.full(count, 1 / count), run.draws),), {})
    found = {job.index: job.findings for job in jobs if job.findings}
    flaws = examine(audit, plan, posterior, None, rng)
    rows = [factor.log_prob for factor in constant_factors(whole)]
    constant = sum(map(np.sum, compute(rows, whole.known(audit.reading.data, {}))))
    climbs = [job.search.best for job in jobs if job.search.climbs]
    unknown = any(x.course.interrupted or x.course.improper for x in found.values())
    log_z, error = evidence([r for x in found.values() for r in x.reports])
    if unknown or has_flat_prior(whole):
        log_z = error = np.nan
    return Fit(
        posterior,
        float(constant + sum(job.elbo for job in jobs)),
        len(climbs) == len(jobs) and all(climb.converged for climb in climbs),
        judge_parts(parts, found, flaws, jobs[0].corrector.needed),
        parts.table,
        joint_history([([constant], [1.0], [0.0]), *(x.course(began) for x in climbs)]),
        source,
        flatten(stack([job.q for job in jobs])),
        float(constant + log_z),
        error,
        ess_of_parts(parts, found),
    )


def evidence(reports: Sequence[Report]) -> tuple[float, float]:
    """The log of an unbiased estimate is low by half its variance, which adds up."""
    variance = sum(report.log_evidence_error**2 for report in reports)
    return sum(report.log_evidence for report in reports) + variance / 2, variance**0.5

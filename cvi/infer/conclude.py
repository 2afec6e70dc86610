"""From the best start to a `Fit`: reweight, judge and collect."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np

from cvi.devices.sharded import fetch
from cvi.engine.assess_blocks import assess
from cvi.engine.edges import field_edge
from cvi.engine.reweight import MAX_ROUNDS, Sample
from cvi.engine.run import CLEARLY_WORSE, Search
from cvi.engine.scout import plateaus
from cvi.engine.undefined import find_undefined
from cvi.engine.weights import Evidence
from cvi.graph.audit import Audit
from cvi.guide import joint, marginals
from cvi.guide.part import Part
from cvi.guide.posterior import Posterior
from cvi.infer.examine import examine, locate
from cvi.infer.program import Program
from cvi.infer.resume import flatten
from cvi.messages.block import PARAMS, Q
from cvi.messages.field import FIELD
from cvi.messages.joint import OUTER
from cvi.plan.choose import Plan
from cvi.plan.table import Table
from cvi.results.fit import Fit, History, Source
from cvi.results.verdict import Course, judge

RECENTRINGS = 3
WORTHWHILE = 0.05  # The gain in ELBO for which a new centring is kept.
RIDGE = 1e8  # A ratio of length to width that only rounding holds in check.
RUNAWAY = 1e12  # An unconstrained sd beyond any proper posterior's.


@dataclass(frozen=True)
class Ending:
    """A search that has ended or was stopped, and what a `Fit` needs besides."""

    program: Program
    search: Search
    audit: Audit
    source: Source
    notes: tuple[str, ...]

    def conclude(self, check: Callable[[], bool]) -> Fit:
        """Reweight and judge; `check` raises an interrupt between batches."""
        plan, search = self.program.plan, self.search
        q, evidence, sample = search.best.state.q, [], None
        parts = self.block_parts()
        if plan.factorised and not plan.factorised.exact:
            evidence.append(
                assess(plan.factorised, search.inputs, fetch(q), search.rng)
            )
        improper = runaway(plan, q)
        if plan.joint.sites:
            sample = reweight(self.program, search, check)
            particles, item = joint.conclude(sample)
            parts.append(particles)
            undefined = find_undefined(sample) or field_edge(sample)
            evidence.append(replace(item, undefined=undefined))
            improper = improper or plateaus(sample)
        return self.fit(parts, sample, course(plan, search, improper), evidence)

    def cut_short(self, seconds: float) -> Fit:
        """Give q as it stands, with the draws of θ that so many seconds allow."""
        plan, search, sample = self.program.plan, self.search, None
        parts, deadline = self.block_parts(), time.monotonic() + seconds
        if plan.joint.sites:
            q, late = search.best.state.q, lambda: time.monotonic() > deadline
            sample = Sample(
                plan.joint, self.program.probe, search.inputs, q, search.rng, late
            )
            sample.extend(sample.gaussian())
            if not (usable := np.isfinite(sample.target(corrected=False))).any():
                raise KeyboardInterrupt
            parts.append(joint.by_outer(sample, usable / usable.sum()))
        return self.fit(
            parts, sample, course(plan, search, ())._replace(interrupted=True), []
        )

    def block_parts(self) -> list[Part]:
        plan, search = self.program.plan, self.search
        if not plan.factorised:
            return []
        q = fetch(search.best.state.q)
        return marginals.parts_of(
            plan.model, plan.factorised, search.inputs, q, search.rng
        )

    def fit(
        self,
        parts: list[Part],
        sample: Sample | None,
        course: Course,
        evidence: list[Evidence],
    ) -> Fit:
        plan, search, best = self.program.plan, self.search, self.search.best
        names = [block.name for block in self.program.blocks]
        shares = dict(zip(names, best.settled_shares, strict=True))
        shares |= {FIELD: 0.0, OUTER: sample.elbo()} if sample else {}
        params = dict((sample or best.state).q.get(PARAMS, {}))
        posterior = Posterior(tuple(parts), jax.device_get(params))
        flaws = examine(self.audit, plan, posterior, search.rng)
        if not best.converged or search.step_size < 1:  # Only a full step is exact.
            flaws = flaws._replace(inexact=())
        evidence = [locate(x, self.audit, posterior, search.rng) for x in evidence]
        return Fit(
            posterior,
            float(sum(shares.values())),
            best.converged,
            judge(course, evidence, flaws),
            plan.table(search.inputs) + Table((), (), self.notes),
            history(search),
            self.source,
            flatten(fetch(best.state.q)),
        )


def reweight(program: Program, search: Search, check: Callable[[], bool]) -> Sample:
    """Sample around the best start, refitted for as long as a new centring helps."""
    joint, best, rng = program.plan.joint, search.best, search.rng
    sample = Sample(joint, program.probe, search.inputs, best.state.q, rng, check)
    for _ in range(RECENTRINGS if joint.effects and best.converged else 0):
        sample.adapt(rounds=1)
        inputs, start = sample.recentre()
        climb = replace(search, inputs=inputs, climbs=[]).attempt(start)
        if not (climb.converged and climb.elbo > best.elbo + WORTHWHILE):
            break
        best, sample = climb, replace(sample, inputs=inputs, q=climb.state.q)
    sample.adapt(MAX_ROUNDS if best.converged else 1)
    return sample


def course(plan: Plan, search: Search, improper: tuple[str, ...]) -> Course:
    best, blocks = search.best, plan.factorised
    # Family blocks get no scan for other modes, so one start is no evidence for them.
    lone = len(search.climbs) == 1 and (not blocks or blocks.unique)
    return Course(
        exact=search.one_step,
        converged=best.converged,
        exhausted=len(best.elbos) >= search.max_steps,
        interrupted=False,
        misled=best.misled,
        improper=improper,
        starts=len(search.climbs),
        rivals=len(search.rivals()),
        losers=sum(c.elbo < best.elbo - CLEARLY_WORSE for c in search.climbs),
        confirmed=lone or search.confirmed(),
    )


def history(search: Search) -> History:
    best = search.best
    return History(
        [np.array(climb.elbos) for climb in search.climbs],
        [np.array(climb.rates) for climb in search.climbs],
        kept=[climb is best for climb in search.climbs].index(True),
    )


def runaway(plan: Plan, q: Q) -> tuple[str, ...]:
    """Name the outer latents that are, or lie along a ridge that is, without bound."""
    if OUTER not in q:
        return ()
    root = np.asarray(q[OUTER].root)
    sd = np.abs(root).max(axis=1)
    axes, lengths, _ = np.linalg.svd(np.nan_to_num(root / sd[:, None]))
    ridge = (lengths[-1] < lengths[0] / RIDGE) & (np.abs(axes[:, -1]) > 0.01)
    flags = plan.joint.outer.unpack(ridge | ~(sd < RUNAWAY))
    return tuple(name for name, flag in flags.items() if flag.any())

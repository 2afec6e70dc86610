"""From the best start to a `Fit`: reweight, judge and collect."""

from dataclasses import replace

import jax
import numpy as np

from cvi.devices.sharded import fetch
from cvi.engine.reweight import MAX_ROUNDS, Sample
from cvi.engine.run import CLEARLY_WORSE, Search
from cvi.engine.scout import plateaus
from cvi.guide import joint, marginals
from cvi.guide.posterior import Posterior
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


def conclude(
    program: Program, search: Search, source: Source, notes: tuple[str, ...]
) -> Fit:
    plan, best, rng = program.plan, search.best, search.rng
    q, parts, evidence = best.state.q, [], []
    improper = runaway(plan, q)
    names = [block.name for block in program.blocks]
    shares = dict(zip(names, best.settled_shares, strict=True))
    if plan.factorised:
        found, item = marginals.conclude(
            plan.model, plan.factorised, search.inputs, fetch(q), rng
        )
        parts += found
        evidence += [item] if item else []
    if plan.joint.sites:
        sample = reweight(program, search)
        particles, item = joint.conclude(sample)
        parts.append(particles)
        evidence.append(item)
        shares |= {FIELD: 0.0, OUTER: sample.elbo()}
        q, improper = sample.q, improper or plateaus(sample)
    return Fit(
        Posterior(tuple(parts), jax.device_get(dict(q.get(PARAMS, {})))),
        float(sum(shares.values())),
        best.converged,
        judge(course(plan, search, improper), evidence),
        plan.table(search.inputs) + Table((), (), notes),
        history(search),
        source,
        flatten(fetch(best.state.q)),
    )


def reweight(program: Program, search: Search) -> Sample:
    """Sample around the best start, refitted for as long as a new centring helps."""
    joint, best, rng = program.plan.joint, search.best, search.rng
    sample = Sample(joint, program.probe, search.inputs, best.state.q, rng)
    for _ in range(RECENTRINGS if joint.effects and best.converged else 0):
        sample.adapt(rounds=1)
        inputs, start = sample.recentre()
        climb = replace(search, inputs=inputs, climbs=[]).climb(start)
        if not (climb.converged and climb.elbo > best.elbo + WORTHWHILE):
            break
        best, sample = climb, Sample(joint, program.probe, inputs, climb.state.q, rng)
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
        interrupted=search.climbs[-1].interrupted,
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

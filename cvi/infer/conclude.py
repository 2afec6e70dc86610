"""From the best start to a `Fit`: reweight, judge and collect."""

import jax
import numpy as np

from cvi.engine.reweight import Sample
from cvi.engine.run import CLEARLY_WORSE, Search
from cvi.guide import joint, marginals
from cvi.guide.posterior import Posterior
from cvi.infer.program import Program
from cvi.messages.block import PARAMS, Q
from cvi.messages.field import FIELD
from cvi.messages.joint import OUTER
from cvi.plan.choose import Plan
from cvi.results.fit import Fit, History, Source
from cvi.results.verdict import Course, judge

RUNAWAY = 1e12  # An unconstrained sd beyond any proper posterior's.


def conclude(program: Program, search: Search, source: Source) -> Fit:
    plan, best, inputs, rng = program.plan, search.best, search.inputs, search.rng
    q, parts, evidence = best.state.q, [], []
    shares = dict(
        zip((b.name for b in program.blocks), best.settled_shares, strict=True)
    )
    if plan.factorised:
        found, item = marginals.conclude(plan.model, plan.factorised, inputs, q, rng)
        parts += found
        evidence += [item] if item else []
    if plan.joint.sites:
        sample = Sample(plan.joint, program.probe, inputs, q, rng)
        sample.adapt()
        particles, item = joint.conclude(sample)
        parts.append(particles)
        evidence.append(item)
        shares |= {FIELD: 0.0, OUTER: sample.elbo()}

    course = Course(
        exact=plan.exact and (search.one_step or search.step_size == 1),
        converged=best.converged,
        interrupted=search.climbs[-1].interrupted,
        runaway=runaway(plan, q),
        starts=len(search.climbs),
        rivals=len(search.rivals()),
        losers=sum(c.elbo < best.elbo - CLEARLY_WORSE for c in search.climbs),
        confirmed=len(search.climbs) == 1 or search.confirmed(),
    )
    history = History(
        [np.array(climb.elbos) for climb in search.climbs],
        [np.array(climb.rates) for climb in search.climbs],
        kept=[climb is best for climb in search.climbs].index(True),
    )
    posterior = Posterior(tuple(parts), jax.device_get(dict(q.get(PARAMS, {}))))
    elbo, diagnostics = float(sum(shares.values())), judge(course, evidence)
    return Fit(
        posterior,
        elbo,
        best.converged,
        diagnostics,
        plan.table(inputs),
        history,
        source,
    )


def runaway(plan: Plan, q: Q) -> tuple[str, ...]:
    if OUTER not in q:
        return ()
    sds = plan.joint.outer.unpack(np.linalg.norm(np.asarray(q[OUTER].root), axis=1))
    return tuple(name for name, sd in sds.items() if not np.all(sd < RUNAWAY))

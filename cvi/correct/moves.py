"""Run chains until their draws are fit for intervals, or a budget of work is spent."""

from dataclasses import replace

import numpy as np

from cvi.correct.chains import CHAINS, Chains
from cvi.correct.error import (
    DISTINCT,
    ENOUGH_ESS,
    MAX_MISSED,
    MAX_RHAT,
    Report,
    Worst,
    chain_error,
    entry,
    kurtosis,
)
from cvi.correct.evidence import bridge
from cvi.correct.metric import Metric
from cvi.correct.record import Record, capacity
from cvi.correct.space import Draws, Points, Space, Watch, join_draws, log_normal
from cvi.correct.undefined import behind_moves
from cvi.correct.weights import Sample

WINDOWS = (12, 24, 40)  # Of the warm-up. Each ends with a new metric.
SETTLE = 20  # The transitions that find the step for a new metric.
FIRST_ROUND = 200  # Transitions: eight chains that mix well then meet the aim at once.
LONG_TAIL = 10.0  # The kurtosis at which 1,000 effective draws leave an sd 5% off.
DOUBLINGS = 1 / 4, 1 / 50  # Below each such share of the budget, its aim doubles.
FEW_STEPS = 2.5  # In a trajectory. Steps so long stick at the far end of such a tail.
HEAVIEST = 100  # The weighted draws that are held against the chains.
CAUTION = 0.6  # By which divergences shorten the step.
BRISK = 5.0  # Draws for each effective one, beyond which trajectories are lengthened.
HOPELESS = 4.0  # Chains that would need so many times what is left of the budget stop.
MAX_CALLS = 300_000  # For each 1,000 effective draws, however cheap a gradient is.


def starts(sample: Sample, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw by weight, without replacement, from the draws on q's own mode."""
    keys = sample.near.logs + rng.gumbel(size=len(sample))
    order = np.argsort(-keys)[: max(np.isfinite(keys).sum(), 1)]
    return sample.points.noise[np.resize(order, count)]


def unvisited(sample: Sample, draws: Draws, log_z: float) -> Worst:
    """The share of the mass that the weights put beyond the range of some draws."""
    logs, found = sample.posterior.logs - log_z - np.log(len(sample)), [Worst(0.0)]
    rows = np.argsort(-logs)[:HEAVIEST]
    for site, x in draws.items():
        low, high = (f(x, axis=0).ravel() for f in (np.min, np.max))
        far = sample.points.values[site][rows].reshape(len(rows), -1)
        with np.errstate(all="ignore"):
            beyond = np.maximum(low - far, far - high) / (high - low)
            terms = np.exp(logs[rows, None].clip(max=50)) * (beyond > 0) * (high > low)
        # A draw or two may lie just outside by chance; not several, nor one far out.
        several = np.sort(terms, axis=0)[:-2].sum(axis=0)
        mass = np.maximum(several, np.sum(terms * (beyond > 0.5), axis=0))
        if mass.size and mass.max() > 0:
            where = entry(site, x.shape[1:], int(mass.argmax()))
            found.append(Worst(float(mass.max() / (1 + mass.max())), where))
    return max(found)


def run_chains(
    space: Space,
    noise: np.ndarray,
    report: Report,
    aim: float,
    budget: float,
    rng: np.random.Generator,
    watch: Watch,
) -> tuple[Draws, Report]:
    """Start a chain at each row of `noise`, and go on to `aim` effective draws."""
    count, step = len(noise), np.full(len(noise), 0.5 / space.size**0.125)
    metric = Metric.standard(space.size, space.heavy)
    chains = Chains(space, space.evaluate(noise), rng, watch, metric, step)
    budget = min(budget, MAX_CALLS * chains.call * aim / DISTINCT)
    for length in WINDOWS:
        if chains.spent < budget / 4:
            chains.tune(chains.adapt(length).take(slice(length * 2, None)))
    rows = int(capacity(space.size) * aim / DISTINCT)
    record, length = Record(count, rows), FIRST_ROUND
    while True:
        chains.step[:] = np.median(chains.step)
        chains.adapt(SETTLE, together=True)
        if not record.made:
            chains.divergences, chains.crossings = 0, []
        left = (budget - chains.spent) / (chains.steps * chains.call)
        length = int(max(min(length, left), SETTLE))
        before, last = chains.divergences, chains.run(length, record)
        divergent = (chains.divergences - before) / (length * count)
        made, draws = record.made, record.draws
        report = measure(chains, record, report)
        goal = aim * for_tails(draws, chains.spent / budget)
        if report.meets(goal) or report.undefined or length + 1 > left:
            break
        length = int(
            made / count * np.clip(1.15 * shortfall(report, goal) - 1, 0.25, 2)
        )
        if divergent > MAX_MISSED / 3 or (goal > aim and chains.steps < FEW_STEPS):
            chains.longest = CAUTION * chains.step[0]
        if report.divergent > 3 * MAX_MISSED:  # Too many to be outnumbered later.
            record, length = Record(count, rows), FIRST_ROUND
        if made / count * (shortfall(report, ENOUGH_ESS) - 1) > HOPELESS * left:
            break
        chains.tune(last)
        chains.stretch = lengthened(chains.stretch, report, made)
    log_z, error = bridged(chains, last)
    if record.trim(space.size, aim):
        draws = record.draws
        report = report.with_ess(lambda ess: np.minimum(ess, record.distinct))
    return draws, replace(report, log_evidence=log_z, log_evidence_error=error)


def for_tails(draws: Draws, spent: float) -> int:
    """The sd of a long tail rests on few draws, so it gets more while that is cheap."""
    times = 2 ** sum(spent < share for share in DOUBLINGS)
    return times if times > 1 and kurtosis(draws) > LONG_TAIL else 1


def shortfall(report: Report, ess: float) -> float:
    """The factor by which chains are too short. R-hat − 1 falls as they grow."""
    assert report.ess and report.rhat
    return max(ess / report.ess.value, (report.rhat.value - 1) / (MAX_RHAT - 1))


def lengthened(old: float, report: Report, made: int) -> float:
    """A chain that diffuses forgets faster by the square of its trajectories' time."""
    assert report.ess
    return float(min(old * np.clip(made / report.ess.value / BRISK, 1, 4) ** 0.5, 3))


def measure(chains: Chains, record: Record, report: Report) -> Report:
    ess, rhat, each = chain_error(record.draws, record.chains)
    made, undefined = record.made, None
    if chains.crossings:
        undefined = behind_moves(chains.space, *join_draws(chains.crossings), made)
    return replace(
        report,
        method="moves",
        ess=ess,
        each=each,
        rhat=rhat,
        divergent=chains.divergences / made,
        distinct=record.distinct,
        bias=None,
        undefined=undefined,
    )


def bridged(chains: Chains, points: Points) -> tuple[float, float]:
    """Bridge to the metric's Gaussian, widened to the draws that came before these."""
    if chains.strayed:  # The evidence is that of one labelling.
        own, count = in_own_labelling(chains.space, points), 1
        if len(own.noise) < 2 * CHAINS:
            return np.nan, np.nan
        chains.tune(own.take(slice(None, None, 2)))
        points = own.take(slice(1, None, 2))
    else:
        count = len(chains.step)
    space, metric = chains.space, chains.metric
    spread = np.broadcast_to(chains.spread, space.size)
    batches = min(len(points.noise), DISTINCT) // space.batch + 1
    ratios = []
    for z in chains.rng.standard_normal((batches, space.batch, space.size)):
        noise = metric.place(spread * z)
        ratios.append(
            space.evaluate(noise).log_density + metric.bend(noise) - log_normal(z)
        )
        chains.watch("evidence", chains.call)
    ours = (
        points.log_density
        + metric.bend(points.noise)
        - log_normal(metric.whiten(points.noise) / spread)
    )
    log_z, error = bridge(ours.reshape(-1, count).T, np.concatenate(ratios))
    return log_z + metric.log_det + float(np.log(spread).sum()), error


def in_own_labelling(space: Space, points: Points) -> Points:
    """Those that have a density, chain after chain."""
    parts = np.split(points.noise, range(space.batch, len(points.noise), space.batch))
    own = np.concatenate([space.evaluate(x).log_density > -np.inf for x in parts])
    order = np.arange(len(own)).reshape(-1, CHAINS).T.ravel()
    return points.take(order[own[order]])

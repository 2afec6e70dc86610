"""Run chains until their draws are fit for intervals, or a budget of work is spent."""

from dataclasses import replace

import numpy as np

from cvi.correct.chains import Chains
from cvi.correct.error import DISTINCT, MAX_MISSED, MAX_RHAT, Report, chain_error
from cvi.correct.evidence import bridge
from cvi.correct.metric import Metric
from cvi.correct.space import Points, Space, Watch, join, log_normal
from cvi.correct.undefined import behind_moves
from cvi.correct.weights import Sample

WINDOWS = (12, 24, 40)  # Of the warm-up. Each ends with a new metric.
SETTLE = 20  # The transitions that find the step for a new metric.
ACCEPTANCES = (0.8, 0.92, 0.97, 0.99)  # Each is tried if the last left divergences.
FIRST_ROUND = 200
MAX_KEPT = 30_000_000  # The numbers in all draws; beyond it they are thinned.


def starts(sample: Sample, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw by weight without replacement, so a mode that the weights saw is tried."""
    keys = sample.posterior.logs + rng.gumbel(size=len(sample))
    order = np.argsort(-keys)[: max(np.isfinite(keys).sum(), 1)]
    return sample.points.noise[np.resize(order, count)]


def move(
    space: Space,
    noise: np.ndarray,
    report: Report,
    aim: float,
    budget: float,
    rng: np.random.Generator,
    watch: Watch,
) -> tuple[Points, Report]:
    """Start a chain at each row of `noise`, and go on to `aim` effective draws."""
    count, step = len(noise), np.full(len(noise), 0.5 / space.size**0.125)
    metric = Metric.standard(space.size)
    chains = Chains(space, space.evaluate(noise), rng, watch, metric, step)
    acceptances = iter(ACCEPTANCES)
    acceptance = next(acceptances)
    for length in WINDOWS:
        if chains.spent < budget / 4:
            chains.tune(chains.run(length, acceptance).take(slice(length * 2, None)))
    rounds, length, stride, made = [], FIRST_ROUND, 1, 0
    while True:
        chains.run(SETTLE, acceptance)
        chains.step = np.minimum(chains.step, np.median(chains.step))
        if not rounds:
            chains.divergences, chains.crossings, made = 0, [], 0
        left = (budget - chains.spent) / (chains.steps * chains.call)
        length = int(max(min(length, left), SETTLE))
        while (made + length * count) * space.size > MAX_KEPT * stride * aim / DISTINCT:
            rounds, stride = [thin(x, 2, count) for x in rounds], 2 * stride
        last = keep(chains, length, stride)
        rounds.append(last._replace(extra=None))
        made, points = made + length * count, join(rounds)
        report = measure(chains, points, made, report)
        if report.meets(aim) or report.undefined or length + 1 > left:
            break
        length = int(made / count * more(report, aim))
        if report.divergent > MAX_MISSED and (stricter := next(acceptances, None)):
            rounds, acceptance, length = [], stricter, 2 * FIRST_ROUND
        chains.tune(last)
    log_z, error = evidence(chains, last)
    return points, replace(report, log_evidence=log_z, log_evidence_error=error)


def keep(chains: Chains, length: int, stride: int) -> Points:
    """Run, and keep every `stride`-th state."""
    if stride == 1:
        return chains.run(length)
    last = slice(-len(chains.step), None)
    return join([chains.run(stride).take(last) for _ in range(-(-length // stride))])


def thin(points: Points, stride: int, count: int) -> Points:
    return points.take(np.arange(len(points.noise)) // count % stride == 0)


def more(report: Report, aim: float) -> float:
    """By what share the chains should grow. R-hat − 1 falls as one over their length."""
    assert report.ess and report.rhat
    lacks = aim / report.ess.value, (report.rhat.value - 1) / (MAX_RHAT - 1)
    return float(np.clip(1.15 * max(lacks) - 1, 0.25, 2))


def measure(chains: Chains, points: Points, made: int, report: Report) -> Report:
    ess, rhat = chain_error(points.values, len(chains.step))
    undefined = None
    if chains.crossings:
        undefined = behind_moves(chains.space, *join(chains.crossings), made)
    return replace(
        report,
        method="moves",
        ess=ess,
        rhat=rhat,
        divergent=chains.divergences / made,
        distinct=len(np.unique(points.noise[:, 0])),
        bias=None,
        undefined=undefined,
    )


def evidence(chains: Chains, points: Points) -> tuple[float, float]:
    """Bridge to the metric's Gaussian, which was fitted before these draws."""
    space, metric, count = chains.space, chains.metric, len(chains.step)
    batches = min(len(points.noise), DISTINCT) // space.batch + 1
    ratios = []
    for z in chains.rng.standard_normal((batches, space.batch, space.size)):
        ratios.append(space.evaluate(metric.place(z)).log_density - log_normal(z))
        chains.watch("evidence", chains.call)
    ours = points.log_density - log_normal(metric.whiten(points.noise))
    log_z, error = bridge(ours.reshape(-1, count).T, np.concatenate(ratios))
    return log_z + metric.log_det, error

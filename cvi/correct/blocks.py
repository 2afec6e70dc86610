"""Test a factorised q by importance weights against the true posterior.

A q that is confidently wrong has flat weights on its own draws, so the proposal widens
some members of q at random. Labels that are independent given the other latents are
summed out exactly, which leaves the weights on far fewer dimensions. Where their
rows are too many to read at every draw, a sketch of them is read instead.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from jax.stages import Wrapped

from cvi.blocks.block import PARAMS, Inputs, Q
from cvi.blocks.family import FamilyBlock
from cvi.blocks.relabel import responsibilities
from cvi.correct.correction import MAX_STORED, Corrector
from cvi.correct.error import (
    ENOUGH_ESS,
    MAX_BIAS,
    MAX_K,
    Report,
    Undefined,
    Worst,
    moment_gap,
)
from cvi.correct.sketch import DRAWS, ROWS, Sketch, Sums
from cvi.correct.space import join_draws
from cvi.correct.undefined import NEGLIGIBLE
from cvi.correct.weights import Weights, shared_ess
from cvi.devices.batching import batch_size, batched
from cvi.devices.sharded import fetch, is_sharded
from cvi.families.host import draw_members
from cvi.graph.analyse.cost import cost
from cvi.graph.analyse.rowwise import Rowwise
from cvi.graph.analyse.selection import find_selection
from cvi.graph.model import Data, Factor, Model, Values, per_model
from cvi.messages.expected import Expected, row_terms
from cvi.plan.factorised import Factorised

TEMPERATURES = np.array([1.0, 1 / 4, 1e-2, 1e-4])  # The powers of q in the proposal.
BUDGET = 1e10  # The work to spend on the draws.
MOST_DRAWS, FEWEST_DRAWS = 4000, 500  # In one round.
MAX_ROUNDS = 16  # Weights that need more are too uneven to trust.
# The largest of many gaps is noise alone at the effective draws that the verdict asks
# for. With so many times as many, that noise is half the limit.
SURE = 4
MAX_MEMBERS = 500  # Weights in more dimensions than this are never sound.
RARE = 0.01  # The least variance of an indicator, so that rare states do not count.
CUT = "The plan cuts dependences, so trust the means more than the sds."


class Weighed(NamedTuple):
    log_p: Array
    log_q: Array
    log_proposal: Array
    indicators: dict[str, Array]  # Their means given each draw, by discrete latent.


def assess(plan: Factorised, inputs: Inputs, q: Q, corrector: Corrector) -> Report:
    sites = tuple(site for b in plan.blocks for site in b.sites)
    test, rng = make_test(plan.model, plan), corrector.rng
    if test.members > MAX_MEMBERS:
        return Report(sites, "test")
    if test.affordable() < FEWEST_DRAWS and not any(map(is_sharded, inputs.data)):
        test = test.sketching
    if test.affordable() < FEWEST_DRAWS:
        return Report(sites, "test")
    tempered, probabilities = jax.device_get(test.prepare(q))
    params, sketches = q.get(PARAMS, {}), {}
    for block, sums in test.sketched.items():
        r = responsibilities(block.form, q[block.name])
        sketch = sketches[block.latent] = Sketch.of(sums, inputs.data, params, r, rng)
        probabilities[block.latent] = r[sketch.watched]
    more = sum(x.work(test.avals) for x in sketches.values())
    if (affordable := test.affordable(more)) < FEWEST_DRAWS:
        return Report(sites, "test")
    count = min(FEWEST_DRAWS if sketches else MOST_DRAWS, affordable) // 100 * 100
    rounds = []
    while True:
        new = {
            b.latent: test.propose(b, tempered[b.latent], count, rng)
            for b in test.drawn
        }
        found = fetch(test.weigh(count, inputs.data, params, tempered, new))
        for name, sketch in sketches.items():
            total, found.indicators[name] = sketch.total(sketch.sample, new)
            found = found._replace(log_p=found.log_p + total)
        rounds.append((new, found))
        corrector.watch("weights", count * (test.cost[0] + more))
        draws, found = join_draws(rounds)
        truth = Weights(found.log_p - found.log_proposal)
        fitted = Weights(found.log_q - found.log_proposal)
        ess = max(truth.ess, shared_ess(truth, fitted))
        gaps = (
            Worst(probability_gap(x, truth.values, probabilities[name]), name)
            for name, x in found.indicators.items()
        )
        continuous = {n: x for n, x in draws.items() if n not in found.indicators}
        gap = max(moment_gap(continuous, truth.values, fitted.values), Worst(0), *gaps)
        # More draws help only where the weights are sound, but too few to be sure.
        sure = ess > ENOUGH_ESS * (1 if gap.value < MAX_BIAS else SURE)
        spent = len(rounds) >= min(MAX_ROUNDS, affordable // count)
        if sure or spent or not truth.pareto_k < MAX_K:
            break
    # An error in the log weights moves no mean by more sds than its own sd.
    offset, slack = sketching_error(list(sketches.values()), draws, truth, rng)
    if not slack < MAX_BIAS:
        return Report(sites, "test")
    share = fitted.values[~(found.log_p < np.inf)].sum()
    cut = sum(math.prod(block.form.batch_shape) for block in plan.blocks) > 1
    return Report(
        sites,
        "test",
        Worst(ess, gap.where or sites[0]),
        truth.pareto_k,
        len(truth.values),
        bias=gap._replace(value=gap.value + slack),
        undefined=Undefined(share, {}) if share >= NEGLIGIBLE else None,
        remedy=CUT if cut else "",
        log_evidence=truth.log_mean + offset,
        log_evidence_error=float(np.hypot(truth.log_mean_error, slack)),
    )


def sketching_error(
    sketches: Sequence[Sketch], draws: Values, truth: Weights, rng: np.random.Generator
) -> tuple[float, float]:
    """The mean and the sd of what sketches lack, at the heaviest draw and some more."""
    if not sketches:
        return 0.0, 0.0
    order = rng.choice(len(truth.values), DRAWS - 1, p=truth.values)
    some = {name: x[[truth.values.argmax(), *order]] for name, x in draws.items()}
    errors = np.sum([sketch.errors(some) for sketch in sketches], axis=0)
    return float(errors.mean()), float(errors.std(ddof=1))


def probability_gap(x: np.ndarray, truth: np.ndarray, fitted: np.ndarray) -> float:
    mean = truth @ np.nan_to_num(x.reshape(len(x), -1))
    sd = np.sqrt(np.maximum(mean * (1 - mean), RARE))
    return float(np.max(np.abs(mean - fitted.ravel()) / sd, initial=0))


@dataclass(frozen=True, eq=False)
class Test:
    """The proposal for a plan, and its compiled weights."""

    plan: Factorised
    labels: Mapping[FamilyBlock, Sequence[Expected]]  # The blocks that are summed out.
    # Those whose factors are left to a sketch of their rows.
    sketched: Mapping[FamilyBlock, Sums] = field(default_factory=dict)

    @cached_property
    def sketching(self) -> "Test":
        """The same, with a sketch for each label that allows one."""
        model, sketched = self.plan.model, {}
        for block in self.labels:
            factors = [term.factor for term in block.terms]
            if rowwise := Rowwise.of(model, model.latents[block.latent], factors):
                sketched[block] = Sums(rowwise, self.values)
        labels = {b: terms for b, terms in self.labels.items() if b not in sketched}
        return Test(self.plan, labels, sketched)

    @property
    def drawn(self) -> list[FamilyBlock]:
        summed = {*self.labels, *self.sketched}
        return [block for block in self.plan.blocks if block not in summed]

    @property
    def factors(self) -> list[Factor]:
        """Those that `weigh` sums."""
        left = [term.factor for block in self.sketched for term in block.terms]
        found = self.plan.model.factors_of([b.latent for b in self.plan.blocks])
        return [factor for factor in found if factor not in left]

    @property
    def avals(self) -> Values:
        """Of one draw."""
        nodes = {
            b.latent: (b.form, self.plan.model.latents[b.latent]) for b in self.drawn
        }
        return {
            n: jax.eval_shape(f.unplace, x.node.aval) for n, (f, x) in nodes.items()
        }

    def values(self, draw: Values) -> Values:
        return {b.latent: b.form.typed(draw[b.latent]) for b in self.drawn}

    @property
    def members(self) -> int:
        return sum(math.prod(block.form.batch_shape) for block in self.drawn)

    @cached_property
    def cost(self) -> tuple[float, int]:
        """The work and the width of one draw."""
        work, width = cost([factor.log_prob for factor in self.factors])
        states = max((block.form.num_points for block in self.labels), default=1)
        return work * states, width * states

    def affordable(self, more: float = 0.0) -> int:
        """The draws within the budget, if sketches add so much work to each."""
        stored = sum(math.prod(b.form.eta_shape) for b in (*self.drawn, *self.labels))
        stored += sum(ROWS * block.form.num_points for block in self.sketched)
        return int(min(BUDGET / (self.cost[0] + more), MAX_STORED / stored))

    @property
    def odds(self) -> np.ndarray:
        """Of each temperature. Coupled labels can hide a mode many changes away."""
        coupled = any(block.form.discrete for block in self.drawn)
        widened = 0.5 if coupled else min(0.3, 1 / max(self.members, 1))
        return np.array([1 - widened, *[widened / 3] * 3])

    @cached_property
    def prepare(self) -> Wrapped:
        """Compute each drawn block's tempered η, and each discrete block's m."""

        def temper(block: FamilyBlock, eta: Array) -> Array:
            tempered = eta * TEMPERATURES.reshape((-1,) + (1,) * eta.ndim)
            inside = block.form.family.contains(tempered)
            return jnp.where(inside[..., None], tempered, eta)

        def prepare(q: Q) -> tuple[dict, dict]:
            discrete = [b for b in (*self.drawn, *self.labels) if b.form.discrete]
            return (
                {b.latent: temper(b, q[b.name]) for b in self.drawn},
                {b.latent: b.form.family.expectation(q[b.name]) for b in discrete},
            )

        return jax.jit(prepare)

    def propose(
        self,
        block: FamilyBlock,
        tempered: np.ndarray,
        count: int,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Draw each member from a random power of q."""
        shape = (count, *block.form.batch_shape, 1)
        choice = rng.choice(len(TEMPERATURES), shape, p=self.odds)
        eta = np.take_along_axis(tempered, choice, 0)
        return draw_members(block.form.family, eta, rng, 1)[0]

    @cached_property
    def weigh(self) -> Wrapped:
        def one(data: Data, params: Values, tempered: Values, draw: Values) -> Weighed:
            values, indicators = {**params, **self.values(draw)}, {}
            log_q = log_proposal = jnp.zeros(())
            for block in self.drawn:
                form, x = block.form, draw[block.latent]
                logs = form.log_density(tempered[block.latent], values[block.latent])
                log_q += logs[0].sum()
                log_proposal += logsumexp(
                    jnp.moveaxis(logs, 0, -1), -1, self.odds
                ).sum()
                if form.discrete:
                    indicators[block.latent] = form.family.statistics(x)
            summed = [term.factor for terms in self.labels.values() for term in terms]
            factors = [factor for factor in self.factors if factor not in summed]
            log_p = jnp.asarray(self.plan.model.log_density(factors, data, values))
            for block, terms in self.labels.items():
                total, indicators[block.latent] = sum_out(block, terms, data, values)
                log_p += total
            return Weighed(log_p, log_q, log_proposal, indicators)

        def weigh(
            count: int, data: Data, params: Values, tempered: Values, draws: Values
        ) -> Weighed:
            xs = np.zeros(count), draws
            return batched(
                lambda x: one(data, params, tempered, x[1]),
                xs,
                batch_size(self.cost[1]),
            )

        return jax.jit(weigh, static_argnums=0)


def sum_out(
    block: FamilyBlock, terms: Sequence[Expected], data: Data, values: Values
) -> tuple[Array, Array]:
    """Sum some factors over a block's states; also return the states' probabilities."""
    family, eta = block.form.family, jnp.zeros(block.form.eta_shape)

    def expected(m: Array) -> Any:
        return sum(term(data, values, {block.latent: (eta, m)}) for term in terms)

    m = family.expectation(eta)
    value, target = jax.value_and_grad(expected)(m)
    total = value - jnp.sum(target * m) + family.log_partition(target).sum()
    return total, family.expectation(target)


@per_model
def make_test(model: Model, plan: Factorised) -> Test:
    """Sum out, largest first, the discrete blocks that line up and share no factor."""
    labels: dict[FamilyBlock, list[Expected]] = {}
    taken: set[Expected] = set()
    for block in sorted(plan.blocks, key=lambda block: -math.prod(block.form.shape)):
        if not block.form.discrete or taken.intersection(block.terms):
            continue
        latent = model.latents[block.latent]
        selections = [find_selection(latent, row_terms(t.factor)) for t in block.terms]
        if all(selections):
            taken.update(block.terms)
            labels[block] = [
                replace(
                    t,
                    summed=(s,),
                    sampled=tuple(n for n in t.forms if n != block.latent),
                )
                for t, s in zip(block.terms, selections, strict=True)
            ]
    return Test(plan, labels)

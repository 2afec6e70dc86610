"""Test a factorised q by importance weights against the true posterior.

A q that is confidently wrong has flat weights on its own draws, so the proposal widens
some members of q at random. Labels that are independent given the other latents are
summed out exactly, which leaves the weights on far fewer dimensions.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from cvi.engine.weights import Evidence, weigh
from cvi.graph.cost import cost
from cvi.graph.selection import find_selection
from cvi.messages.batching import batch_size, batched
from cvi.messages.block import PARAMS, Inputs, Q
from cvi.messages.expected import Expected, row_terms
from cvi.messages.family_block import FamilyBlock
from cvi.plan.factorised import Factorised

TEMPERATURES = np.array([1.0, 1 / 4, 1e-2, 1e-4])  # The powers of q in the proposal.
BUDGET = 3e10  # The work to spend on the draws.
MOST_DRAWS, FEWEST_DRAWS = 4000, 500
MAX_MEMBERS = 2000  # Weights in more dimensions than this cannot be sound.


def assess(
    plan: Factorised, inputs: Inputs, q: Q, rng: np.random.Generator
) -> Evidence:
    sites = tuple(site for b in plan.blocks for site in b.sites or (b.latent,))
    count, probe = compile_probe(plan)
    if not count:
        return Evidence(sites, math.inf, 0.0, reweighted=False, cut=True)
    bits = rng.integers(2**32, size=2, dtype=np.uint32)
    log_p, log_q, log_proposal, found = jax.device_get(probe(inputs, q, bits))
    truth, fitted = weigh(log_p - log_proposal), weigh(log_q - log_proposal)
    bias = max(gap(x, truth.values, fitted.values) for x in found)
    cut = len(sites) > 1 or math.prod(plan.blocks[0].form.batch_shape) > 1
    return Evidence(sites, truth.pareto_k, truth.ess, False, bias, cut)


def gap(found: tuple[np.ndarray, Any], truth: np.ndarray, fitted: np.ndarray) -> float:
    """The largest change that the weights make to a mean or an sd, in posterior sds."""
    x, probabilities = found
    x = np.nan_to_num(x.reshape(len(truth), -1).astype(float))
    mean = truth @ x
    if probabilities is not None:
        # A state that is rare under both is too rare to matter.
        sd = np.sqrt(np.clip(mean * (1 - mean), 0.01, None))
        return float(np.max(np.abs(mean - probabilities.ravel()) / sd))
    centre = fitted @ x
    sd, spread = np.sqrt(truth @ (x - mean) ** 2), np.sqrt(fitted @ (x - centre) ** 2)
    error = np.maximum(np.abs(mean - centre), np.abs(sd - spread))
    return float(np.max(error / np.maximum(sd, 1e-300)))


def summed_out(plan: Factorised) -> dict[FamilyBlock, list[Expected]]:
    """Discrete blocks that share no factor, each with its terms at known other latents."""
    found: dict[FamilyBlock, list[Expected]] = {}
    taken: set[str] = set()
    for block in sorted(plan.blocks, key=lambda block: -math.prod(block.form.shape)):
        latent, names = (
            plan.model.latents[block.latent],
            {t.factor.name for t in block.terms},
        )
        if not block.form.discrete or names & taken:
            continue
        selections = [find_selection(latent, row_terms(t.factor)) for t in block.terms]
        if all(selections):
            taken |= names
            found[block] = [
                Expected(
                    t.model,
                    t.factor,
                    t.forms,
                    (s,),
                    tuple(n for n in t.forms if n != s.name),
                )
                for t, s in zip(block.terms, selections, strict=True)
                if s
            ]
    return found


@lru_cache(maxsize=8)
def compile_probe(plan: Factorised) -> tuple[int, Any]:
    """The number of draws that is affordable, and a function that weighs them."""
    labels = summed_out(plan)
    drawn = [block for block in plan.blocks if block not in labels]
    covered = [term.factor for terms in labels.values() for term in terms]
    factors = [term.factor for term in plan.terms if term.factor not in covered]
    members = sum(math.prod(block.form.batch_shape) for block in drawn)
    work, width = cost([term.factor.log_prob for term in plan.terms])
    states = max((block.form.num_points for block in labels), default=1)
    stored = sum(
        math.prod(block.form.shape) * block.form.num_points for block in labels
    )
    count = (
        int(min(MOST_DRAWS, BUDGET / (work * states), 2e7 / max(stored, 1)))
        // 100
        * 100
    )
    if count < FEWEST_DRAWS or members > MAX_MEMBERS:
        return 0, None
    # Coupled labels can hide a mode that only a change in many members reaches.
    coupled = any(block.form.discrete for block in drawn)
    widened = 0.5 if coupled else min(0.3, 1 / max(members, 1))
    odds = np.array([1 - widened, *[widened / 3] * 3])

    def log_joint(
        inputs: Inputs, q: Q, draw: Mapping[str, Array]
    ) -> tuple[Array, list]:
        values = {**q.get(PARAMS, {}), **draw}
        total, found = plan.model.log_density(factors, inputs.data, values), []
        for block, terms in labels.items():
            family, eta = block.form.family, jnp.zeros(block.form.eta_shape)

            def expected(
                m: Array, eta: Array = eta, block: Any = block, terms: list = terms
            ) -> Any:
                return sum(
                    t(inputs.data, values, {block.latent: (eta, m)}) for t in terms
                )

            m = family.expectation(eta)
            value, target = jax.value_and_grad(expected)(m)
            total += value - jnp.sum(target * m) + family.log_partition(target).sum()
            found.append(family.expectation(target))
        return jnp.asarray(total), found

    def probe(inputs: Inputs, q: Q, bits: Array) -> tuple:
        keys = jax.random.split(
            jax.random.wrap_key_data(bits, impl="threefry2x32"), len(drawn) + 1
        )
        draws, log_q, log_proposal, found = {}, jnp.zeros(count), jnp.zeros(count), []
        for key, block in zip(keys, drawn, strict=False):
            x, own, mixed = propose(block, q[block.name], key, odds, count)
            draws[block.latent], log_q, log_proposal = (
                x,
                log_q + own,
                log_proposal + mixed,
            )
            family = block.form.family
            if block.form.discrete:
                found.append((family.statistics(x), family.expectation(q[block.name])))
            else:
                found.append((x, None))
        batch = batch_size(width * states)
        log_p, means = batched(
            lambda x: log_joint(inputs, q, x[1]), (log_q, draws), batch
        )
        for block, x in zip(labels, means, strict=True):
            found.append((x, block.form.family.expectation(q[block.name])))
        return log_p, log_q, log_proposal, found

    return count, jax.jit(probe)


def propose(
    block: FamilyBlock, eta: Array, key: Array, odds: np.ndarray, count: int
) -> tuple[Array, Array, Array]:
    """Draw each member from a random power of q; also return log q and log proposal."""
    form, family = block.form, block.form.family
    tempered = TEMPERATURES.reshape((-1,) + (1,) * eta.ndim) * eta
    tempered = jnp.where(family.contains(tempered)[..., None], tempered, eta)
    choice_key, key = jax.random.split(key)
    uniform = jax.random.uniform(choice_key, (count, *eta.shape[:-1], 1))
    choice = jnp.sum(uniform[..., None] > np.cumsum(odds)[:-1], -1)
    x = family.sample(key, jnp.take_along_axis(tempered, choice, 0))
    logs = jnp.sum(tempered[:, None] * family.statistics(x), -1)
    logs -= family.log_partition(tempered)[:, None]
    mixed = logsumexp(logs + np.log(odds).reshape((-1,) + (1,) * (logs.ndim - 1)), 0)
    total = lambda x: x.reshape(count, -1).sum(1)  # noqa: E731
    return jax.vmap(form.place)(x), total(logs[0]), total(mixed)

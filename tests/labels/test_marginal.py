"""Sums over labels, and draws of them, against enumeration of NumPyro's own density."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan
from scipy.special import logsumexp, softmax

from cvi.graph.check.diagnose import random_point
from cvi.graph.read.reader import read
from cvi.labels.entries import Unsummable
from cvi.labels.marginal import sum_out
from models.labels import KINDS, centres, enumerated, moves
from tests.tiers import tiered

DRAWS = 20_000


def summed_out(model, *args):
    reading = read(model, args, {})
    return sum_out(reading.build(), reading.data), reading.data


def density_of(summed, data):
    """Of the unconstrained θ, less the Jacobian; and θ itself."""

    def density(free):
        model = summed.model
        theta = model.constrain(free, data, {})[0]
        return model.log_density(list(model.factors.values()), data, theta), theta

    return density


def assert_matches_enumeration(model):
    (summed, data), rng = summed_out(model), np.random.default_rng(0)
    entries, free = summed.entries, random_point(summed.model, rng)[0]
    pairs = list(zip(entries.sites, entries.states, strict=True))
    labels, densities = enumerated(model, {x.name: (x.shape, k) for x, k in pairs})
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), free)

    @jax.jit
    def both(step, uniforms):
        def moved(step):
            point = jax.tree.map(lambda x, d: x + step * d, free, direction)
            return density_of(summed, data)(point)

        (value, theta), slope = jax.value_and_grad(moved, has_aux=True)(step)
        draws = jax.vmap(lambda u: summed.draw(data, theta, u))(uniforms)
        return value, slope, draws, densities(theta)

    uniforms = rng.random((DRAWS, entries.size))
    value, slope, draws, logs = jax.device_get(both(0.0, uniforms))
    assert value == pytest.approx(logsumexp(logs), abs=1e-9)
    ahead, behind = (logsumexp(both(x, uniforms)[3]) for x in (1e-5, -1e-5))
    assert slope == pytest.approx((ahead - behind) / 2e-5, abs=1e-5)

    def indicators(states):
        return (states[..., None] == np.arange(entries.count.max())).reshape(
            len(states), -1
        ) * 1.0

    every = np.hstack(
        [labels[x.name].reshape(len(logs), -1) - k.start for x, k in pairs]
    )
    truth, found = indicators(every), indicators(draws)
    # The probability of every pair of states, within five standard errors.
    np.testing.assert_allclose(
        found.T @ found / DRAWS, truth.T * softmax(logs) @ truth, atol=2.5 / DRAWS**0.5
    )


QUICK = ["structural_zeros", "labels_of_groups_and_rows", "chains_of_several_classes"]


@pytest.mark.parametrize("name", tiered(KINDS, quick=QUICK))
def test_the_sum_its_gradient_and_the_draws_match_enumeration(x64, name):
    assert_matches_enumeration(KINDS[name])


@st.composite
def linked_labels(draw):
    """Two sites, and factors on random shifts and groupings of them."""
    length, counts = draw(st.integers(2, 4)), draw(st.tuples(*[st.integers(1, 3)] * 2))
    index = st.one_of(
        st.integers(0, 2).map(lambda lag: np.maximum(np.arange(length) - lag, 0)),
        st.lists(st.integers(0, length - 1), min_size=length, max_size=length).map(
            np.array
        ),
    )
    reads = st.lists(st.tuples(st.integers(0, 1), index), min_size=1, max_size=3)
    terms = draw(st.lists(reads, min_size=1, max_size=3))

    def model():
        rng, scale = np.random.default_rng(0), sample("scale", dist.Normal())
        sites = [
            jnp.asarray(sample(name, dist.Categorical(logits=jnp.zeros((length, k)))))
            for name, k in zip("ab", counts, strict=True)
        ]
        for place, term in enumerate(terms):
            table = jnp.asarray(
                rng.normal(size=(length, *(counts[s] for s, _ in term)))
            )
            chosen = (sites[site][rows] for site, rows in term)
            factor(f"term {place}", scale * table[(np.arange(length), *chosen)])

    return model


@pytest.mark.slow
@settings(max_examples=15)
@given(linked_labels())
def test_any_small_graph_of_labels_is_summed_exactly(model):
    with jax.enable_x64(True):
        assert_matches_enumeration(model)


def hidden_markov(y, odds=None):
    odds, centre = moves(3, 3) if odds is None else jnp.asarray(odds), centres(3)

    def step(state, y):
        with plate("subject", y.shape[0]):
            state = sample("state", dist.Categorical(odds[state]))
            sample("y", dist.Normal(centre[state], 0.3), obs=y)
        return state, None

    scan(step, np.zeros(y.shape[1], int), y)


def forward_backward(y, odds, centre):
    """By SciPy on logarithms: the evidence, and each state's probabilities."""
    seen = np.asarray(dist.Normal(centre, 0.3).log_prob(y[..., None]))
    with np.errstate(divide="ignore"):
        links = np.log(odds)
    ahead, behind = np.zeros_like(seen), np.zeros_like(seen)
    ahead[0] = links[0] + seen[0]
    for t in range(1, len(y)):
        ahead[t] = logsumexp(ahead[t - 1, ..., None] + links, axis=1) + seen[t]
        behind[-1 - t] = logsumexp(links + (seen + behind)[-t, :, None], axis=2)
    return logsumexp(ahead[-1], axis=1).sum(), softmax(ahead + behind, axis=2)


@pytest.mark.parametrize(
    "odds, scaled",
    [
        ([[0.8, 0.1, 0.1], [0.2, 0.7, 0.1], [0.3, 0.3, 0.4]], True),
        # The first state is left far behind, and is then the only way to the last rows.
        ([[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]], False),
    ],
)
def test_a_long_chain_is_summed_on_probabilities_only_where_that_is_exact(
    x64, odds, scaled
):
    rng, odds = np.random.default_rng(0), np.array(odds)
    y = rng.normal(np.repeat([-1, 1, -1], [30, 50, 120])[:, None], 0.3, (200, 11))
    summed, data = summed_out(hidden_markov, y, odds)
    assert [x.scaled for x in summed.order.sums] == [scaled]
    centre, rows = np.array([-1.0, 0.2, 1]), summed.model.factors["y (summed)"]

    @jax.jit
    def ours(centre, uniforms):
        def density(centre):
            return summed.model.log_density([rows], data, {"centre": centre})

        draws = jax.vmap(lambda u: summed.draw(data, {"centre": centre}, u))(uniforms)
        return *jax.value_and_grad(density)(centre), draws

    value, slope, draws = ours(centre, rng.random((1000, y.size)))
    evidence, odds = forward_backward(y, odds, centre)
    assert value == pytest.approx(evidence, rel=1e-12)
    np.testing.assert_allclose(
        slope, np.sum(odds * (y[..., None] - centre), (0, 1)) / 0.09
    )
    found = np.mean(np.asarray(draws)[..., None] == np.arange(3), axis=0)
    np.testing.assert_allclose(found, odds.reshape(-1, 3), atol=0.08)


def test_the_scaled_gradient_of_the_moves_is_that_on_logarithms(x64):
    y = np.random.default_rng(0).normal(size=(300, 8))
    summed, data = summed_out(hidden_markov, y)
    [own], free = (
        summed.order.sums,
        random_point(summed.model, np.random.default_rng(1))[0],
    )
    order = summed.order._replace(sums=(own._replace(scaled=False),))
    plain = type(summed)(
        summed.whole, summed.entries, summed.slots, summed.tables, order
    )
    found, truth = (
        jax.jit(jax.grad(density_of(x, data), has_aux=True))(free)[0]
        for x in (summed, plain)
    )
    assert own.scaled
    np.testing.assert_allclose(found["moves"], truth["moves"], rtol=1e-8)


def test_moves_that_are_the_same_at_every_step_are_computed_once(x64):
    summed, _ = summed_out(hidden_markov, np.zeros((50, 4)))
    assert [x.shape for x in summed.tables] == [(3, 3, 1, 1), (3, 50, 4)]


def test_new_groups_are_not_served_the_old_sums(x64):
    def model(group):
        z = jnp.asarray(sample("z", dist.Bernoulli(0.5).expand([2])))
        sample("y", dist.Normal(z[group]), obs=np.ones(3))

    reading = read(model, (np.array([0, 0, 1]),), {})
    whole, datas = (
        reading.build(),
        [read(model, (np.array(x),), {}).data for x in ([0, 0, 1], [1, 0, 1])],
    )
    first, again, other = (sum_out(whole, x) for x in (reading.data, *datas))
    assert first is again and first is not other


def coupled():
    z = sample("z", dist.Bernoulli(0.5).expand([30]))
    sample("y", dist.Normal(z.sum()), obs=12.0)


def lattice():
    z = sample("z", dist.Bernoulli(0.5).expand([30, 30]))
    factor("down", 1.0 * (z[1:] == z[:-1]))
    factor("across", 1.0 * (z[:, 1:] == z[:, :-1]))


def bounding():
    sample("x", dist.Uniform(0, 1.0 + sample("z", dist.Bernoulli(0.5))))


@pytest.mark.parametrize(
    "model, reason",
    [
        (coupled, "reads 30 of them"),
        (lattice, "too many"),
        (bounding, "support of 'x'"),
    ],
)
def test_a_sum_that_is_out_of_reach_says_why(x64, model, reason):
    with pytest.raises(Unsummable, match=reason):
        summed_out(model)

"""Small models with every kind of discrete latent, few enough to be enumerated."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density

Model = Callable[[], None]
KINDS: dict[str, Model] = {}
Y = np.array([-1.3, -0.2, 1.4, 0.9, -0.7, 0.4])
GROUP = np.array([2, 0, 0, 1, 2, 2])
COUNTS = np.array([0, 0, 3, 0, 1, 0])


def kind(model: Model) -> Model:
    KINDS[model.__name__] = model
    return model


def centres(count: int = 2) -> Array:
    prior = dist.Normal(np.linspace(-1, 1, count), 0.3)
    return jnp.asarray(sample("centre", prior.to_event(1)))


def moves(*shape: int, name: str = "moves") -> Array:
    prior = dist.Dirichlet(2.0 + np.arange(np.prod(shape)).reshape(shape) % 5)
    return jnp.asarray(sample(name, prior.to_event()))


@kind
def mixture() -> None:
    weights, centre = moves(3), centres(3)
    with plate("row", 6):
        sample("y", dist.Normal(centre[sample("z", dist.Categorical(weights))]), obs=Y)


@kind
def two_labels_in_a_row() -> None:
    centre, odds = centres(), moves(2, 3)
    with plate("row", 4):
        a = sample("a", dist.Bernoulli(0.3))
        b = sample("b", dist.Categorical(odds[a]))
        sample("y", dist.Normal(centre[a], 1 + b), obs=Y[:4])


@kind
def features_in_a_row() -> None:
    centre = centres(3)
    z = sample("z", dist.Bernoulli(0.4).expand([3, 3]).to_event(1))
    sample("y", dist.Normal(z @ centre), obs=Y[:3])


@kind
def label_of_a_group() -> None:
    centre, z = centres(), sample("z", dist.Bernoulli(0.4).expand([4]))
    sample("y", dist.Normal(centre[jnp.asarray(z)[GROUP]]), obs=Y)


@kind
def group_looked_up_last() -> None:
    centre, z = centres(), sample("z", dist.Bernoulli(0.4).expand([4]))
    sample("y", dist.Normal(centre[z][GROUP]), obs=Y)


@kind
def labels_of_groups_and_rows() -> None:
    centre, odds = centres(), moves(2, 2)
    a = jnp.asarray(sample("a", dist.Bernoulli(0.4).expand([3])))
    b = sample("b", dist.Categorical(odds[a[GROUP]]))
    sample("y", dist.Normal(centre[b], 1 + a[GROUP]), obs=Y)


@kind
def occupancy() -> None:
    share, chance = (sample(x, dist.Beta(2, 2)) for x in ("share", "chance"))
    with plate("site", 3, dim=-2):
        there = sample("there", dist.Bernoulli(share))
        with plate("visit", 2, dim=-1):
            seen = dist.Binomial(3, there * chance)
            sample("seen", seen, obs=COUNTS.reshape(3, 2))


@kind
def structural_zeros() -> None:
    rate = sample("rate", dist.Gamma(2, 1))
    with plate("row", 6):
        sample("y", dist.Poisson(rate * sample("z", dist.Bernoulli(0.6))), obs=COUNTS)


@kind
def change_point() -> None:
    centre, change = centres(), sample("change", dist.DiscreteUniform(1, 5))
    sample("y", dist.Normal(jnp.where(np.arange(6) < change, *centre)), obs=Y)


@kind
def change_point_beside_rows() -> None:
    centre, change = centres(), sample("change", dist.DiscreteUniform(1, 5))
    wild = sample("wild", dist.Bernoulli(0.2).expand([6]))
    loc = centre[(np.arange(6) >= change).astype(int)]
    sample("y", dist.Normal(loc, 1 + 3 * wild), obs=Y)


@kind
def unequal_ranges() -> None:
    chance = sample("chance", dist.Beta(2, 2))
    present = sample("present", dist.Binomial(np.array([1, 2, 4]), 0.6))
    sample("y", dist.Binomial(present, chance), obs=jnp.asarray(COUNTS[:3]))


@kind
def some_labels_known() -> None:
    centre, odds = centres(), moves(2)
    with plate("row", 6):
        z = jnp.where(COUNTS > 0, GROUP % 2, sample("z", dist.Categorical(odds)))
        sample("y", dist.Normal(centre[z]), obs=Y)


@kind
def label_in_a_prior() -> None:
    z = sample("z", dist.Bernoulli(0.5).expand([3]))
    effect = jnp.asarray(sample("effect", dist.Normal(2.0 * z - 1, 1)))
    sample("y", dist.StudentT(5, effect[GROUP]), obs=Y)


@kind
def summed_by_hand() -> None:
    centre, z = centres(), sample("z", dist.Bernoulli(0.4).expand([6]))
    factor("y", jnp.sum(dist.Normal(centre[z]).log_prob(Y)))


def emitting(odds: Callable[[Any], Array], centre: Array) -> Callable:
    def step(state: Any, y: Array) -> tuple[Any, None]:
        state = sample("state", dist.Categorical(odds(state)))
        sample("y", dist.Normal(centre[state]), obs=y)
        return state, None

    return step


@kind
def chain() -> None:
    scan(emitting(moves(3, 3).__getitem__, centres(3)), 1, Y)


@kind
def reversed_chain() -> None:
    scan(emitting(moves(2, 2).__getitem__, centres()), 1, Y, reverse=True)


@kind
def chain_from_a_label() -> None:
    first = sample("first", dist.Categorical(np.array([0.2, 0.8])))
    scan(emitting(moves(2, 2).__getitem__, centres()), first, Y)


@kind
def chain_from_no_state() -> None:
    odds = moves(3, 2)
    scan(emitting(lambda state: odds[state + 1], centres()), -1, Y)


@kind
def chain_that_never_returns() -> None:
    stay = sample("stay", dist.Beta(4, 1))
    odds = jnp.array([[stay, 1 - stay], [0.0, 1.0]])
    scan(emitting(odds.__getitem__, centres()), 0, Y)


@kind
def chains_in_a_plate() -> None:
    step = emitting(moves(2, 2).__getitem__, centres())

    def each(state: Array, now: tuple) -> tuple[Array, None]:
        with plate("subject", 2), handlers.mask(mask=now[1]):
            return step(state, now[0])

    scan(each, np.array([0, 1]), (Y.reshape(3, 2), np.arange(6).reshape(3, 2) < 5))


@kind
def chains_of_several_classes() -> None:
    odds = moves(2, 2, 2)
    with plate("subject", 2):
        own = sample("class", dist.Bernoulli(0.4))
    step = emitting(lambda state: odds[own, state], centres())

    def each(state: Array, y: Array) -> tuple[Array, None]:
        with plate("subject", 2):
            return step(state, y)

    scan(each, np.zeros(2, int), Y.reshape(3, 2))


@kind
def two_chains_with_one_output() -> None:
    odds, centre = (moves(2, 2), moves(2, 2, 2, name="other")), centres()

    def step(states: tuple, y: Array) -> tuple[tuple, None]:
        a = sample("a", dist.Categorical(odds[0][states[0]]))
        b = sample("b", dist.Categorical(odds[1][states]))
        sample("y", dist.Normal(centre[a], 1 + b), obs=y)
        return (a, b), None

    scan(step, (0, 1), Y[:5])


@kind
def chain_of_second_order() -> None:
    odds, centre = moves(2, 2, 2), centres()

    def step(states: tuple, y: Array) -> tuple[tuple, None]:
        return (states[1], emitting(odds.__getitem__, centre)(states, y)[0]), None

    scan(step, (0, 1), Y)


@kind
def chain_that_carries_a_mean() -> None:
    centre = centres()

    def step(before: Array, y: Array) -> tuple[Array, None]:
        now = centre[sample("state", dist.Bernoulli(logits=before))]
        sample("y", dist.Normal(now - before / 2), obs=y)
        return now, None

    scan(step, 0.3, Y)


@kind
def chain_with_outliers() -> None:
    odds, centre = moves(2, 2), centres()

    def step(state: Array, y: Array) -> tuple[Array, None]:
        state = sample("state", dist.Categorical(odds[state]))
        wild = sample("wild", dist.Bernoulli(0.1 + 0.3 * state))
        sample("y", dist.Normal(centre[state], 1 + 3 * wild), obs=y)
        return state, None

    scan(step, 0, Y[:5])


@kind
def chain_by_a_factor() -> None:
    odds, centre = moves(2, 2), centres()
    z = sample("z", dist.Bernoulli(0.5).expand([2, 3]))
    factor("links", jnp.log(odds)[z[:, :-1], z[:, 1:]].sum())
    sample("y", dist.Normal(centre[z]), obs=Y.reshape(2, 3))


@kind
def chain_in_a_python_loop() -> None:
    odds, centre, state = moves(2, 2), centres(), 0
    for t in range(4):
        state = sample(f"state {t}", dist.Categorical(odds[state]))
        sample(f"y {t}", dist.Normal(centre[state]), obs=Y[t])


@kind
def survival() -> None:
    """Cormack-Jolly-Seber."""
    stay, chance = (sample(x, dist.Beta(2, 2)) for x in ("stay", "chance"))

    def step(alive: Array, seen: Array) -> tuple[Array, None]:
        with plate("animal", 2):
            alive = sample("alive", dist.Bernoulli(stay * alive))
            sample("seen", dist.Bernoulli(chance * alive), obs=seen)
        return alive, None

    scan(step, np.ones(2, int), np.array([[0, 1], [1, 0], [0, 0], [0, 0]]))


def enumerated(
    model: Model, shapes: Mapping[str, tuple[tuple[int, ...], range]]
) -> tuple[dict[str, np.ndarray], Callable[[dict], Array]]:
    """Every joint state of some labels, and NumPyro's own density at each, given θ."""
    sizes = [int(np.prod(shape)) for shape, _ in shapes.values()]
    ranges = [
        x for (_, x), n in zip(shapes.values(), sizes, strict=True) for _ in range(n)
    ]
    parts = np.split(np.array([*itertools.product(*ranges)]), np.cumsum(sizes), axis=1)
    labels = {
        name: x.reshape(len(x), *shapes[name][0])
        for name, x in zip(shapes, parts, strict=False)
    }

    def densities(theta: dict) -> Array:
        def one(own: dict) -> Array:
            return log_density(handlers.seed(model, 0), (), {}, theta | own)[0]

        return jax.vmap(one)(labels)

    return labels, densities

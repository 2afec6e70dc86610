"""The sets that parameters and observations lie in, and two ways into each of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Draw = Callable[[np.random.Generator, tuple[int, ...]], Any]
TRIALS = 3  # Of every multinomial.


class Domain(NamedTuple):
    draw: Draw  # Data of a given shape.
    links: tuple[str, ...] = ()  # Code that maps real values into the domain.
    event: int = 0  # The trailing axes that the domain ties together.
    fill: str = ""  # A member, if moving elements about stays in the domain.
    within: tuple[str, ...] = ()  # The domains that contain it, beside the reals.


def uniform(low: float, high: float) -> Draw:
    return lambda rng, shape: np.round(rng.uniform(low, high, shape), 2)


def normalised(draw: Draw, order: int) -> Draw:
    def scaled(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
        x = draw(rng, shape)
        return x / np.linalg.norm(x, order, axis=-1, keepdims=True)

    return scaled


def triangle(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    return np.tril(uniform(-0.5, 0.5)(rng, shape)) + np.eye(shape[-1])


def gram(draw: Draw) -> Draw:
    return lambda rng, shape: (root := draw(rng, shape)) @ root.mT


def rising(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    return np.round(np.cumsum(rng.uniform(0.2, 1, shape), -1), 2)


def centred(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    x = real(rng, shape)
    return x - x.mean(-1, keepdims=True)


def tally(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    return rng.multinomial(TRIALS, np.ones(shape[-1]) / shape[-1], shape[:-1])


real, unit_rows = uniform(-1.5, 1.5), normalised(triangle, 2)

DOMAINS = {
    "real": Domain(real, ("{}",), fill="0.5"),
    "positive": Domain(
        uniform(0.5, 2.5),
        ("jnp.exp({} / 4)", "softplus({})", "(0.5 + {} ** 2)"),
        fill="1.5",
    ),
    "unit": Domain(uniform(0.1, 0.9), ("sigmoid({})",), 0, "0.5", ("positive",)),
    # An inner value lies between any low and any high one, so in most supports.
    "low": Domain(uniform(0.1, 0.4), ("(sigmoid({}) / 2)",), 0, "0.2", ("unit",)),
    "inner": Domain(uniform(0.55, 0.95)),
    "high": Domain(uniform(1.1, 3), ("(1 + softplus({}))",), 0, "2.0", ("positive",)),
    "negative": Domain(uniform(-2, -0.5)),
    "flag": Domain(lambda rng, shape: rng.integers(2, size=shape), fill="0"),
    "label": Domain(lambda rng, shape: rng.integers(12, size=shape), fill="0"),
    "count": Domain(lambda rng, shape: rng.integers(3, size=shape), fill="1"),
    "few": Domain(lambda rng, shape: rng.integers(1, 3, shape), fill="1"),
    "trials": Domain(lambda rng, shape: rng.integers(2, 5, shape)),
    "mask": Domain(lambda rng, shape: np.asarray(rng.uniform(size=shape) < 0.6)),
    "simplex": Domain(normalised(uniform(0.2, 1), 1), ("softmax({})",), 1),
    "ordered": Domain(rising, ("jnp.cumsum(softplus({}), -1)",), 1),
    "sphere": Domain(normalised(uniform(0.2, 1), 2), event=1),
    "centred": Domain(centred, event=1),
    "tally": Domain(tally, event=1),
    "pair": Domain(lambda rng, shape: rising(rng, (*shape[:-1], 2)), event=1),
    "triangle": Domain(triangle, ("triangle({})",), 2),
    "unit_rows": Domain(unit_rows, ("unit_rows({})",), 2, within=("triangle",)),
    "covariance": Domain(gram(triangle), ("covariance({})",), 2),
    "correlation": Domain(
        gram(unit_rows), ("correlation({})",), 2, within=("covariance",)
    ),
}
DISCRETE = ("flag", "label", "count", "few")

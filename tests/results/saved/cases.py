"""The models behind the saved fits, and the script that wrote them.

A file here is what a user holds, so it is never written again. A new format version
gets a new folder, written by the code that introduces it:

    PYTHONPATH=<that checkout> python tests/results/saved/cases.py <version> <case> ...

Folder 1 is from commit 9e37466. Beside each fit lie the draws that its writer gave.
To keep the files small, a mixture is cut down to some of its components.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import cvi
from cvi import families

FOLDER = Path(__file__).parent


def wave(*shape):
    """Data that are the same under every version of NumPy."""
    return np.sin(np.arange(np.prod(shape)) ** 2.0).reshape(shape)


def conjugate(y):
    chance = numpyro.sample("beta", dist.Beta(2, 3))
    numpyro.sample("hit", dist.Bernoulli(chance), obs=1)
    rate = numpyro.sample("gamma", dist.Gamma(2, 3))
    numpyro.sample("count", dist.Poisson(rate), obs=4)
    variance = numpyro.sample("inverse_gamma", dist.InverseGamma(3, 2))
    numpyro.sample("y", dist.Normal(0, jnp.sqrt(variance)), obs=y)
    shares = numpyro.sample("dirichlet", dist.Dirichlet(np.array([1.0, 2, 3])))
    numpyro.sample("label", dist.Categorical(shares), obs=1)
    numpyro.sample("bernoulli", dist.Bernoulli(0.3).expand([4]))
    numpyro.sample("categorical", dist.Categorical(np.array([0.2, 0.3, 0.5])))


def shapes():
    matrix = np.array([[2.0, 0.5], [0.5, 1.0]])
    numpyro.sample("normal", dist.Normal(1, 2).expand([2]))
    numpyro.sample("vector", dist.MultivariateNormal(np.array([1.0, -1]), matrix))
    numpyro.sample("wishart", dist.Wishart(5.0, matrix))
    numpyro.sample("inverse_wishart", dist.InverseWishart(6.0, matrix))
    numpyro.sample("angle", dist.VonMises(1.0, 3.0))
    numpyro.sample(
        "direction", families.VonMisesFisherDistribution(np.array([0.6, 0, 0.8]), 4.0)
    )


def bounded(y):
    centre = numpyro.sample("centre", dist.Uniform(-2, 3))
    scale = numpyro.sample("scale", dist.HalfNormal(2))
    drop = numpyro.sample("drop", dist.TruncatedNormal(-1, 0.2, high=0))
    numpyro.sample("y", dist.Normal(centre + drop, scale), obs=y)


@dataclass(frozen=True)
class Pareto(families.Family):
    lower: float = 1.0

    @property
    def support(self):
        return dist.constraints.greater_than(self.lower)

    def statistics(self, x):
        return jnp.log(x / self.lower)[..., None]

    def log_partition(self, eta):
        return np.log(self.lower) - jnp.log(-eta[..., 0] - 1)

    def contains(self, eta):
        return eta[..., 0] < -1

    def distribution(self, eta):
        return dist.Pareto(self.lower, -eta[..., 0] - 1)

    def initial(self):
        return np.array([-3.0])


def own_family(y):
    limit = numpyro.sample("limit", dist.Pareto(2.0, 3.0))
    numpyro.sample("y", dist.Uniform(-limit, limit), obs=y)


def dense(frame):
    slope = numpyro.sample("slope", dist.Normal())
    numpyro.deterministic("double", 2 * slope)
    season = numpyro.sample("season", dist.ZeroSumNormal(1.0, (len(frame),)))
    with numpyro.plate("rows", len(frame)):
        noise = numpyro.sample("noise", dist.Normal())
        mean = slope * frame["x"].to_numpy() + season + noise
        numpyro.sample("y", dist.Normal(mean), obs=frame["y"].to_numpy())


def blocks(y):
    centre = numpyro.sample("centre", dist.Normal())
    effect = numpyro.sample("effect", dist.Normal(centre).expand(y.shape))
    numpyro.sample("y", dist.Normal(effect), obs=y)


def band(y):
    level = numpyro.sample("level", dist.GaussianRandomWalk(0.5, len(y)))
    numpyro.sample("y", dist.Normal(level), obs=y)


def summed(y):
    steps = numpyro.sample("steps", dist.Normal().expand(y.shape))
    numpyro.sample("y", dist.Normal(jnp.cumsum(steps)), obs=y)


def dual(x, y):
    w = numpyro.sample("w", dist.Normal().expand(x.shape[1:]))
    numpyro.sample("y", dist.Normal(x @ w), obs=y)


def params(y):
    offset = numpyro.param("offset", {"b": 0.0, "a": [np.zeros(2)]})
    scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
    centre = numpyro.sample("centre", dist.Normal(offset["b"]))
    numpyro.sample("y", dist.Normal(centre + 3, scale), obs=y)
    numpyro.sample("z", dist.Normal(offset["a"][0]), obs=np.array([1.0, 2.0]))


def counts(group, y):
    tau = numpyro.sample("tau", dist.LogNormal(0, 0.3))
    effect = numpyro.sample("effect", dist.Normal(0, tau).expand([2]))
    exposure = numpyro.sample("exposure", dist.Gamma(60, 20))
    numpyro.sample("y", dist.Poisson(exposure * jnp.exp(effect[group])), obs=y)


def spread(y):
    tau = numpyro.sample("tau", dist.HalfNormal())
    effect = numpyro.sample("effect", dist.Normal(0, tau).expand(y.shape))
    numpyro.sample("y", dist.Normal(effect, 0.01), obs=y)


def skewed(y):
    rate = numpyro.sample("log_rate", dist.Normal(0, 3))
    numpyro.sample("y", dist.Poisson(jnp.exp(rate)), obs=y)


class Offset(NamedTuple):
    second: float
    first: float


def trend(year, y):
    w = numpyro.sample("w", dist.Normal(0, 1e9).expand([3]))
    offset = numpyro.param("offset", Offset(0.0, 0.0))
    numpyro.sample("y", dist.Normal(jnp.vander(year, 3) @ w, 0.1), obs=y)
    numpyro.sample("z", dist.Normal(jnp.stack(offset)), obs=np.array([2.0, 1.0]))


def surface(y):
    height = numpyro.sample("height", dist.Normal().expand(y.shape))
    numpyro.sample("down", dist.Normal(jnp.diff(height, axis=0)), obs=0.0)
    numpyro.sample("across", dist.Normal(jnp.diff(height, axis=1)), obs=0.0)
    numpyro.sample("centring", dist.Normal(height.mean(), 0.001), obs=0.0)
    numpyro.sample("y", dist.Normal(height), obs=y)


def labelled(y):
    share = numpyro.sample("share", dist.Beta(2, 2))
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", dist.Bernoulli(share))
        numpyro.sample("y", dist.Normal(z), obs=y)


class Case(NamedTuple):
    model: Callable
    arguments: tuple
    options: dict | None = None

    def fit(self, **options):
        options = {**(self.options or {}), **options}
        method = cvi.CVI(self.model, progress_bar=False, **options)
        return method.run(jax.random.key(0), *self.arguments)

    def load(self, path):
        return cvi.load(path, self.model, families=[Pareto])


GIVEN = {
    "normal": families.Normal,
    "vector": families.MultivariateNormal,
    "wishart": families.Wishart,
    "inverse_wishart": families.InverseWishart,
    "angle": families.VonMises,
    "direction": families.VonMisesFisher,
}
YEARS = np.arange(2018.0, 2023)
CASES = {
    "conjugate": Case(conjugate, (wave(5),)),
    "shapes": Case(shapes, (), {"families": GIVEN}),
    "bounded": Case(bounded, (wave(20),), {"blocks": [("centre", "drop"), ("scale",)]}),
    "own_family": Case(own_family, (wave(5),), {"families": {"limit": Pareto(2.0)}}),
    "dense": Case(dense, (pd.DataFrame({"x": [1.0, 2, 3], "y": [2.0, 3, 7]}),)),
    "blocks": Case(blocks, (wave(200),)),
    "band": Case(band, (wave(300),)),
    "summed": Case(summed, (wave(60),)),
    "dual": Case(dual, (wave(2, 100), wave(2))),
    "params": Case(params, (wave(8),)),
    "counts": Case(counts, (np.arange(6) % 2, np.array([9, 2, 12, 1, 8, 3]))),
    "spread": Case(spread, (wave(2),)),
    "large": Case(spread, (np.ones(3001),)),
    "projected": Case(spread, (wave(2),), {"families": {"tau": families.Gamma}}),
    "skewed": Case(skewed, (np.zeros(3, int),)),
    "trend": Case(trend, (YEARS, (YEARS - 2020) ** 2)),
    "labelled": Case(labelled, (wave(6),)),
    "surface": Case(surface, (wave(64, 64),)),
}


def draws(fit):
    """Five draws of each site, and about fifty entries of a large one."""
    flat = {n: x.reshape(5, -1) for n, x in fit.sample(jax.random.key(7), 5).items()}
    return {name: x[:, :: 1 + x.shape[1] // 50] for name, x in flat.items()}


def cut_down(part):
    if hasattr(part, "whole"):
        return replace(part, whole=cut_down(part.whole))
    if len(getattr(part, "weights", ())) < 100:
        return part
    more = ("nodes", "blend") if hasattr(part, "nodes") else ("mean", "precision")
    names = "weights", "values", *more
    kept = jax.tree.map(lambda x: x[::40], {n: getattr(part, n) for n in names})
    return replace(part, **kept | {"weights": kept["weights"] / kept["weights"].sum()})


def write(case, path):
    assert not path.exists(), f"{path} is frozen."
    fit = case.fit()
    parts = tuple(map(cut_down, fit._posterior.parts))
    replace(fit, _posterior=replace(fit._posterior, parts=parts)).save(path)
    np.savez_compressed(path.with_suffix(".draws.npz"), **draws(case.load(path)))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        write(CASES[name], FOLDER / sys.argv[1] / f"{name}.npz")

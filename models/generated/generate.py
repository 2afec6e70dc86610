"""From a seed to a legal NumPyro model, written as source that can be read and run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from models.generated import contexts, prelude, sites
from models.generated.domains import DISCRETE
from models.generated.recipes import CONSTRAINTS, VARIANTS, Recipe, distributions
from models.generated.writer import Writer

Statement = Callable[[Writer], None]
RECIPES = distributions()


def common(*names: str) -> list[Recipe]:
    return [recipe for name in names if (recipe := RECIPES[name])]


# The distributions that the plan has rules for, in about their order of use.
PRIORS = common(
    *["Normal"] * 8,
    *["CategoricalProbs", "BernoulliProbs", "Gamma"] * 2,
    *["Beta", "Dirichlet", "HalfNormal", "InverseGamma", "LogNormal", "Uniform"],
    *["BernoulliLogits", "GaussianRandomWalk", "MultivariateNormal"],
)
LIKELIHOODS = common(
    *["Normal"] * 6,
    *["Poisson", "BernoulliLogits"] * 2,
    *["BernoulliProbs", "CategoricalProbs", "Exponential", "MultivariateNormal"],
)
EXTRAS = (
    *[sites.reparameterised] * 3,
    sites.factor,
    sites.lifted,
    sites.unconditioned,
)


def focuses() -> list[tuple[Statement, bool]]:
    """The sites that seeds take in turn, and whether each may be put in a context."""
    found: list[tuple[Statement, bool]] = []
    for recipe in (*filter(None, RECIPES.values()), *VARIANTS):
        roles = [sites.latent, sites.observed]
        if "Censored" in recipe.code or "is_sparse" in recipe.code:
            roles = [sites.observed] * 2
        found += [(partial(role, recipe=recipe), True) for role in roles]
    for recipe in CONSTRAINTS.values():
        free = recipe.domain not in (*DISCRETE, "tally", "sphere")
        for route in ("flat", "pushed", "param")[: 3 if free else 1]:
            write = partial(sites.constrained, recipe=recipe, route=route)
            found.append((write, route != "param"))
    # Any short run of seeds gets a mixture.
    return [found[i] for i in np.random.default_rng(0).permutation(len(found))]


FOCUSES = focuses()


@dataclass(frozen=True)
class Case:
    """A model with its data."""

    seed: int
    code: str
    data: dict[str, np.ndarray]  # The keyword arguments.
    constants: dict[str, np.ndarray]  # The arrays that the model captures.
    withheld: tuple[str, ...] = ()  # The observations to leave out of a prediction.

    def model(self, **replaced: Any) -> Callable[..., None]:
        """Define the model, with some names of the prelude replaced."""
        names = {name: getattr(prelude, name) for name in prelude.__all__}
        names |= {name: x.copy() for name, x in self.constants.items()} | replaced
        exec(compile(self.code, f"<seed {self.seed}>", "exec"), names)
        return names["model"]

    def __str__(self) -> str:
        """A script that defines `model` and `data`."""
        lines = [f"from {prelude.__name__} import *"]
        lines += [f"{k} = np.array({x.tolist()})" for k, x in self.constants.items()]
        lines += ["data = dict("]
        lines += [f"    {k}=np.array({x.tolist()})," for k, x in self.data.items()]
        return "\n".join([*lines, ")", self.code])


def generate(seed: int) -> Case:
    """Write some priors, then the seed's own site, then a likelihood."""
    rng = np.random.default_rng(seed)
    n = int(rng.choice([3, 2, 4], p=[0.8, 0.1, 0.1]))
    w = Writer(rng, n, steps=int(rng.choice([n, 1, 5], p=[0.8, 0.05, 0.15])))
    focus, movable = FOCUSES[seed % len(FOCUSES)]

    def prior() -> None:
        sites.latent(w, w.choose(PRIORS))

    def likelihood() -> None:
        sites.observed(w, w.choose(LIKELIHOODS))

    def middle() -> None:
        if w.chance(0.2) and not w.scope.rows:
            w.choose(EXTRAS)(w)
        focus(w)
        if w.chance(0.3 + 0.5 * bool(w.scope.rows)):
            likelihood()

    def last() -> None:
        if w.scope.scans < 2 and w.chance(0.5):  # NumPyro cannot nest a latent deeper.
            prior()
        likelihood()

    contexts.surround(w, prior, scans=0)
    if movable:
        contexts.surround(w, middle, scans=1)
    else:
        middle()
    contexts.surround(w, last, scans=1 + w.chance(0.4))
    w.emit(f"deterministic('end', {w.real(int(w.chance(0.5)), 1)})")
    code = "\n".join([f"def model({', '.join(w.arguments)}):", *w.lines])
    withheld = tuple(w.outcomes) if w.chance(0.5) else ()
    return Case(seed, code, w.arguments, w.constants, withheld)

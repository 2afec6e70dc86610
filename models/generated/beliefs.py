"""Random members of a block's family, and points that average over them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from cvi import families
from cvi.families.host import draw_members
from cvi.messages.beliefs import Form
from models.generated.truth import Values

POINTS = 4096
STANDARD_ERRORS = 6
RARE_EVENTS = 0.01  # What the draws may miss altogether.
SIGNS = {  # Of the natural parameter that goes with a logarithm.
    families.Gamma: 1,
    families.InverseGamma: -1,
    families.Wishart: 1,
    families.InverseWishart: -1,
}


def random_member(form: Form, rng: np.random.Generator) -> np.ndarray:
    """Natural parameters that differ between elements, and give light tails."""
    kind, noise = type(form.family), rng.uniform(-1, 1, form.eta_shape)
    if kind in (families.Beta, families.Dirichlet):
        return 5 + 3 * noise
    if kind in (families.Gamma, families.InverseGamma):
        return (12 + 4 * noise) * [SIGNS[kind], -1]
    eta = 6 * form.family.initial() + noise / 2
    if kind in (families.Normal, families.MultivariateNormal):
        size = getattr(form.family, "size", 1)
        eta[..., :size] = 6 * noise[..., :size]
    elif kind in SIGNS:
        eta[..., -1] = SIGNS[kind] * (12 + 2 * noise[..., -1])
    else:
        eta = 2 * noise
    return eta


def draw(form: Form, eta: np.ndarray, rng: np.random.Generator, n: int) -> np.ndarray:
    x = draw_members(form.family, eta, rng, n)
    return x if form.axis == -1 else np.moveaxis(x, -1, form.axis + 1)


class Points(NamedTuple):
    values: Values
    weights: np.ndarray
    exact: bool

    def slack(self, terms: np.ndarray) -> float:
        if self.exact:
            return 0.0
        return STANDARD_ERRORS * terms.std() / math.sqrt(POINTS) + RARE_EVENTS


def log_probabilities(form: Form, eta: np.ndarray) -> np.ndarray:
    """A row for each element of a discrete latent."""
    logits = eta.reshape(-1, eta.shape[-1])
    place = 0 if type(form.family) is families.Bernoulli else eta.shape[-1]
    return log_softmax(np.insert(logits, place, 0, axis=1), axis=1)


def points_of(
    forms: Mapping[str, Form], etas: Values, rng: np.random.Generator
) -> Points:
    """Every joint state of a few discrete elements, or else draws."""
    count = math.prod(x.num_points ** math.prod(x.shape) for x in forms.values())
    if count > POINTS or not all(form.discrete for form in forms.values()):
        draws = {name: draw(x, etas[name], rng, POINTS) for name, x in forms.items()}
        return Points(draws, np.full(POINTS, 1 / POINTS), exact=False)
    rest, values, log_weights = np.arange(count), {}, 0.0
    for name, form in forms.items():
        digits = []
        for row in log_probabilities(form, etas[name]):
            rest, digit = np.divmod(rest, len(row))
            digits.append(digit)
            log_weights += row[digit]
        values[name] = np.stack(digits, 1).reshape(count, *form.shape)
    return Points(values, np.exp(log_weights), exact=True)

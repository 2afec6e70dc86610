"""Our reading of a generated model, beside the truth that it must agree with."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cvi.graph.model import Data, Model
from models.generated.generate import Case
from models.generated.truth import Truth, Values


class Mismatch(AssertionError):
    """We and NumPyro both give an answer, and the two differ."""


def require_close(what: str, ours: Any, truth: Any, slack: Any = 0.0) -> None:
    same = np.shape(ours) == np.shape(truth)
    if not (same and np.allclose(ours, truth, rtol=1e-7, atol=1e-8 + slack)):
        raise Mismatch(f"{what} is {np.asarray(ours)} in place of {np.asarray(truth)}")


def require_all_close(what: str, ours: Values, truth: Values) -> None:
    if ours.keys() != truth.keys():
        raise Mismatch(f"{what} covers {sorted(ours)} in place of {sorted(truth)}")
    for name in truth:
        require_close(f"{what} of {name!r}", ours[name], truth[name])


@dataclass(frozen=True)
class Subject:
    case: Case
    truth: Truth
    model: Model
    data: Data

    def in_our_order(self, values: Values) -> Values:
        """A latent's node holds the steps of a scan in the order of execution."""
        backwards = self.truth.backwards
        return {k: x[::-1] if backwards[k] else x for k, x in values.items()}

    @property
    def latents(self) -> Values:
        return self.in_our_order(self.truth.latents)

    @property
    def values(self) -> Values:
        return self.latents | self.truth.params

"""The logistic regressions of Khan and Lin's CVI paper (AISTATS 2017, supplement).

A folder holds `<name>.npz` for each LIBSVM set, with `x_train`, `y_train`, `x_test` and
`y_test`: the paper's half splits, with an intercept as column 0 and labels 0 and 1.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy.special import expit

INTERCEPT_PRECISION = 1e-4


def logistic(x: Array, scale: Array, y: Array) -> None:
    """Logistic regression with a prior scale for each weight."""
    w = numpyro.sample("w", dist.Normal(0, scale).to_event(1))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


@dataclass(frozen=True)
class Row:
    """One data set of the paper's table."""

    name: str
    precision: float  # Of the prior on every weight but the intercept.
    optimum: float  # The best full Gaussian's ELBO, from an independent NumPy fit.
    log_loss: float  # That Gaussian's on the test set, in bits.

    def load(self, folder: Path) -> dict[str, np.ndarray]:
        """Return the model's keyword arguments."""
        with np.load(Path(folder) / f"{self.name}.npz") as file:
            x, y = file["x_train"], file["y_train"]
        precision = np.r_[INTERCEPT_PRECISION, np.full(x.shape[1] - 1, self.precision)]
        return {"x": x, "scale": precision**-0.5, "y": y}

    def test_log_loss(self, folder: Path, w: np.ndarray) -> float:
        """The test log-loss of the probability averaged over draws, in bits."""
        with np.load(Path(folder) / f"{self.name}.npz") as file:
            signed = np.where(file["y_test"] > 0, 1.0, -1.0)[:, None] * file["x_test"]
        chunks = np.array_split(signed, 1 + len(signed) // 1000)
        p = np.concatenate([expit(x @ w.T).mean(axis=1) for x in chunks])
        return float(-np.log2(p).mean())


PAPER = {
    row.name: row
    for row in (
        Row("a1a", 2.8072, -594.726, 0.488),
        Row("a7a", 5, -5419.249, 0.466),
        Row("australian", 1e-5, -195.206, 0.476),
        Row("breast_cancer", 1, -38.613, 0.138),
        Row("colon_cancer", 596.362332, -22.854, 0.694),
    )
}

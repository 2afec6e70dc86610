"""The evidence from chains, by bridge sampling (Meng and Wong, 1996)."""

import numpy as np
from numpyro.diagnostics import effective_sample_size
from scipy.optimize import brentq
from scipy.special import expit


def bridge(posterior: np.ndarray, proposal: np.ndarray) -> tuple[float, float]:
    """Estimate log Z, with the standard error of Frühwirth-Schnatter (2004).

    Both hold log p − log g, for a normalised g: at draws of the posterior, as an array
    of (chains, draws), and at independent draws of g.
    """
    proposal = np.where(proposal < np.inf, proposal, -np.inf)
    if not np.isfinite(proposal).any():
        return np.nan, np.nan
    odds = np.log(posterior.size / proposal.size)

    def strays(log_z: float) -> tuple[np.ndarray, np.ndarray]:
        """The chance that each draw came from the other side."""
        return expit(log_z - odds - posterior), expit(proposal + odds - log_z)

    def balance(log_z: float) -> float:
        return np.subtract(*map(np.sum, strays(log_z)))

    ends = np.r_[posterior.min(), posterior.max(), proposal.max()]
    log_z = float(brentq(balance, ends.min() - 50, ends.max() + 50))
    ours, theirs = strays(log_z)
    if theirs.sum() < 1:  # Without overlap, log Z is only known to lie in the gap.
        return log_z, float(1 + abs(posterior.min() - proposal.max()) / 2)
    ess = np.clip(np.nan_to_num(effective_sample_size(ours), nan=1), 1, ours.size)
    variance = ours.var() / ours.mean() ** 2 / ess
    return log_z, float(np.sqrt(variance + theirs.var() / theirs.sum() / theirs.mean()))

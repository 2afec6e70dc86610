"""Find outer latents whose posterior has no integral."""

import numpy as np
from numpyro.distributions import ImproperUniform

from cvi.correct.joint.view import View
from cvi.correct.joint.whole import heights
from cvi.engine.search import CLEARLY_WORSE
from cvi.plan.choose import Plan
from cvi.plan.free import is_linear

RIDGE = 1e8  # A ratio of length to width that only rounding holds in check.
RUNAWAY = 1e12  # An unconstrained sd beyond any proper posterior's.
LOGS = 100, -100, 300, -300  # Beyond any proper posterior, but short of overflow.


def find_improper(plan: Plan, view: View) -> tuple[str, ...]:
    if not plan.joint.outer.size:
        return ()
    return runaway(view) or (plateaus(view) if plan.bounded else ())


def runaway(view: View) -> tuple[str, ...]:
    """Name the outer latents that are, or lie along a ridge that is, without bound."""
    root = np.asarray(view.outer.root)
    sd = np.abs(root).max(axis=1)
    axes, lengths, _ = np.linalg.svd(np.nan_to_num(root / sd[:, None]))
    ridge = (lengths[-1] < lengths[0] / RIDGE) & (np.abs(axes[:, -1]) > 0.01)
    flags = view.maps.joint.outer.unpack(ridge | ~(sd < RUNAWAY))
    return tuple(name for name, flag in flags.items() if flag.any())


def plateaus(view: View) -> tuple[str, ...]:
    """Name outer latents with a flat prior along which the density stops falling."""
    joint, gaussian = view.maps.joint, view.outer
    model, places = joint.model, joint.outer.unpack(np.arange(joint.outer.size))
    axes = [
        (name, index)
        for name, indices in places.items()
        if model.factors[name].kind is ImproperUniform
        for index in indices.ravel()
    ]
    if not axes:
        return ()
    along = np.eye(joint.outer.size)[[index for _, index in axes]]
    steps = along * np.abs(gaussian.root).max(axis=1)
    theta = [gaussian.mean + r * steps for r in (0, 1e3, -1e3, 1e6, -1e6)]
    theta += [gaussian.mean * (1 - along) + x * along for x in LOGS]
    found = heights(view, np.concatenate(theta)).reshape(len(theta), -1)
    top, (near, far, high, higher) = found[0], found[1:].reshape(4, 2, -1)
    # A density must fall faster than 1 / x to have an integral.
    level = np.isfinite(far) & (far > near - np.log(1e3))
    # On a log scale those points overflow, and so would hide a plateau.
    with np.errstate(invalid="ignore"):
        flat = (np.abs(higher - high) < 1) & (high > top - CLEARLY_WORSE)
    level |= flat & [not is_linear(model.latents[name]) for name, _ in axes]
    flagged = zip(axes, level.any(axis=0), strict=True)
    return tuple(dict.fromkeys(name for (name, _), flag in flagged if flag))

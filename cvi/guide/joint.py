"""Turn probes of the outer latents into a posterior, and say how sound it is."""

import jax
import numpy as np
from numpyro.distributions import constraints

from cvi.engine.reweight import Sample
from cvi.engine.weights import SOUND_K, Evidence, Weights
from cvi.guide.particles import Particles, unpack
from cvi.messages.joint import Joint
from cvi.plan.field import base_support

USABLE_ESS = 50  # With fewer effective draws, q itself is the better guess.
JOINT_ESS = 400  # What weights on (θ, x) need before they replace the Gaussian field.


def conclude(sample: Sample) -> tuple[Particles, Evidence]:
    joint, on_theta, on_both = sample.joint, sample.weights(), sample.joint_weights()
    if on_both and not joint.outer.size and on_both.even:
        evidence = Evidence(
            joint.sites, on_both.pareto_k, on_both.ess, False, needed_ess=0
        )
        return as_gaussians(sample, on_theta.values, corrected=False), evidence
    if on_both and on_both.pareto_k < SOUND_K and on_both.ess > JOINT_ESS:
        evidence = Evidence(joint.sites, on_both.pareto_k, on_both.ess, reweighted=True)
        return as_draws(sample, on_both.values, corrected=False), evidence

    usable = on_theta.ess > min(USABLE_ESS, len(on_theta.values) / 4)
    weights = on_theta if usable else sample.unweighted()
    reweighted = usable and bool(joint.outer.size)
    bias = field_bias(sample, weights)
    k, ess = on_theta.pareto_k, on_theta.ess
    needed = min(Evidence.needed_ess, sample.effort.points / 2)
    evidence = Evidence(joint.sites, k, ess, reweighted, bias, needed_ess=needed)
    values = weights.values * np.isfinite(sample.gather(lambda p: p.bound))
    if joint.field and sample.batches[0].precision is None:
        values = np.repeat(values, sample.effort.draws)
        return as_draws(sample, values, corrected=True), evidence
    return as_gaussians(sample, values, corrected=True), evidence


def field_bias(sample: Sample, weights: Weights) -> float:
    """Estimate the error that the tilt's corrections leave, in posterior sds."""
    if not sample.batches[0].tilt:
        return 0.0
    tilt = sample.gather(lambda p: p.tilt._replace(shift=None))
    typical = lambda x: float(weights.values @ np.nan_to_num(x, posinf=1.0))  # noqa: E731
    moved = 0.0
    if sample.joint.outer.size:
        mean = weights.values @ sample.theta
        sd = np.sqrt(weights.values @ (sample.theta - mean) ** 2)
        moved = np.max(
            np.abs(sample.weights(corrected=False).values @ sample.theta - mean) / sd
        )
    print(
        "DEBUG", typical(tilt.sd_error), typical(tilt.mean_error), moved
    ) if __import__("os").environ.get("DBG") else None
    return max(typical(tilt.sd_error), typical(tilt.mean_error) / 2, float(moved) / 3)


def layout(joint: Joint) -> tuple:
    shapes = joint.field.packing.shapes if joint.field else ()
    supports = [base_support(joint.model.latents[name]) for name, _ in shapes]
    axes = [s.event_dim if isinstance(s, constraints.zero_sum) else 0 for s in supports]
    return tuple((*pair, count) for pair, count in zip(shapes, axes, strict=True))


def shift(sample: Sample, corrected: bool) -> np.ndarray:
    if corrected and sample.batches[0].tilt:
        return np.nan_to_num(sample.gather(lambda p: p.tilt.shift))
    return np.zeros((1, 1))


def as_gaussians(sample: Sample, weights: np.ndarray, corrected: bool) -> Particles:
    values, mean, precision = sample.gather(lambda p: (p.values, p.mean, p.precision))
    if sample.joint.field:
        mean = mean + shift(sample, corrected)
    if not sample.joint.outer.size:
        weights = np.eye(len(weights))[0]  # Every probe is the same.
    return prune(Particles(weights, values, mean, precision, layout(sample.joint)))


def as_draws(sample: Sample, weights: np.ndarray, corrected: bool) -> Particles:
    values, draws = sample.gather(lambda p: (p.values, p.draws))
    draws = (draws + shift(sample, corrected)[:, None]).reshape(len(weights), -1)
    values = {
        name: np.repeat(x, sample.effort.draws, axis=0) for name, x in values.items()
    }
    return prune(
        Particles(weights, values | jax.device_get(unpack(layout(sample.joint), draws)))
    )


def prune(particles: Particles) -> Particles:
    """Drop the components that would never be drawn, and normalise."""
    keep = particles.weights > 1e-8 * particles.weights.max()
    kept = jax.tree.map(lambda x: x[keep], particles)
    kept.weights[:] /= kept.weights.sum()
    return kept

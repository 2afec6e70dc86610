"""Turn probes of the outer latents into a posterior, and say how sound it is."""

from dataclasses import replace

import jax
import numpy as np
from numpyro.distributions import constraints

from cvi.engine.reweight import WANTED_ESS, Sample
from cvi.engine.weights import SOUND_K, Evidence
from cvi.guide.particles import Particles, unpack
from cvi.messages.field import FIELD
from cvi.messages.joint import Joint
from cvi.plan.field import base_support

USABLE_ESS = 50  # With fewer effective draws, q itself is the better guess.
JOINT_ESS = 400  # What weights on (θ, x) need before they replace the Gaussian field.


def conclude(sample: Sample) -> tuple[Particles, Evidence]:
    """Weigh draws of (θ, x) where that is sound, and otherwise θ alone."""
    joint, on_both = sample.joint, sample.joint_weights()
    if on_both and not joint.outer.size and on_both.even:
        evidence = Evidence(
            joint.sites, on_both.pareto_k, on_both.ess, False, needed_ess=0
        )
        return as_gaussians(sample, np.ones(1), corrected=False), evidence
    if not (on_both and on_both.pareto_k < SOUND_K and on_both.ess > JOINT_ESS):
        return weigh_outer(sample.with_tilt())
    if on_both.ess < WANTED_ESS:
        # The worst of many latents is off by about three standard errors.
        particles, evidence = weigh_outer(sample.with_tilt())
        if evidence.pareto_k < SOUND_K and evidence.bias < 2 / np.sqrt(on_both.ess):
            return particles, evidence
    by_theta = on_both.values.reshape(len(sample.theta), -1).sum(axis=1)
    heavy = sample.unsure_sds(by_theta)
    evidence = Evidence(joint.sites, on_both.pareto_k, on_both.ess, True, heavy=heavy)
    return as_draws(sample, on_both.values, corrected=False), evidence


def weigh_outer(sample: Sample) -> tuple[Particles, Evidence]:
    joint, weights = sample.joint, sample.weights()
    usable = weights.ess > min(USABLE_ESS, len(weights.values) / 4)
    values = (weights if usable else sample.unweighted()).values
    values = values * np.isfinite(sample.gather(lambda p: p.bound))
    evidence = Evidence(
        joint.sites,
        weights.pareto_k,
        weights.ess if joint.outer.size else np.inf,
        reweighted=usable and bool(joint.outer.size),
        bias=field_bias(sample, values),
        needed_ess=min(Evidence.needed_ess, sample.effort.points / 2),
        heavy=sample.unsure_sds(values),
    )
    return by_outer(sample, values), evidence


def by_outer(sample: Sample, weights: np.ndarray) -> Particles:
    """Weigh θ alone; the field is Gaussian, or drawn where that would be too large."""
    if sample.joint.field and sample.batches[0].precision is None:
        return as_draws(sample, np.repeat(weights, sample.effort.draws), corrected=True)
    return as_gaussians(sample, weights, corrected=True)


def field_bias(sample: Sample, weights: np.ndarray) -> float:
    """Estimate the error that the tilt's corrections leave, in posterior sds."""
    if not sample.batches[0].tilt:
        return 0.0
    errors = sample.gather(lambda p: (p.tilt.sd_error, p.tilt.mean_error))
    sd_error, mean_error = np.nan_to_num(errors, posinf=1.0) @ weights
    mean = weights @ sample.theta
    sd = np.sqrt(weights @ (sample.theta - mean) ** 2)
    moved = np.abs(sample.weights(corrected=False).values @ sample.theta - mean) / sd
    # Where each group has one latent, the tilt is that group's own integral.
    doubt = 1 / 20 if sample.inputs.layout[FIELD].has_scalar_groups else 1 / 3
    return float(max(sd_error, mean_error / 2, doubt * np.max(moved, initial=0.0)))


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
        weights = np.eye(len(sample.theta))[0]  # Every probe is the same.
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
    """Drop the components that would never be drawn, and normalise.

    The rest are sorted by how extreme they are, so that resampling stratifies tails.
    """
    keep = np.flatnonzero(particles.weights > 1e-8 * particles.weights.max())
    weights = particles.weights[keep] / particles.weights[keep].sum()
    extremes = np.zeros(len(keep))
    for x in particles.values.values():
        with np.errstate(all="ignore"):
            x = x[keep].reshape(len(keep), -1)
            squares = (x - weights @ x) ** 2
            scores = np.nan_to_num(squares / (weights @ squares))
        extremes = np.maximum(extremes, scores.max(axis=1, initial=0))
    order = np.argsort(extremes, kind="stable")
    kept = jax.tree.map(lambda x: x[keep[order]], particles)
    return replace(kept, weights=weights[order])

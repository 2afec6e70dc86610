"""Correct a large field: weigh θ alone, and tilt the Gaussians group by group."""

from dataclasses import replace

import jax
import numpy as np

from cvi.blocks.conditional import FIELD
from cvi.correct import grid as grids
from cvi.correct.axes import sd_errors
from cvi.correct.correction import Corrector
from cvi.correct.error import Report, Worst, entry, moment_gap
from cvi.correct.joint.frozen import Frozen
from cvi.correct.joint.outcome import Outcome, as_draws, as_gaussian, layout, stratified
from cvi.correct.joint.probe import Probe, Tilt
from cvi.correct.joint.view import View
from cvi.correct.space import Points, Space, join_draws
from cvi.correct.weights import Sample
from cvi.posterior.interpolated import Interpolated
from cvi.posterior.particles import Particles, correlate, field_sites

MAX_SHARED = 200  # A site with more entries than this is taken for a set of groups.
MAX_NODES = 3000  # Each stores a factorised precision.
DRAWS = 4  # From the interpolant, for each effective draw that is wanted.
# Halving a cubic spline's spacing divides its error by 16; this much is relied on.
REFINEMENT = 4
MAX_BLENDED = 20_000  # Nodes times latents in a draw, up to which a blend is cubic.


def correct_collapsed(view: View, corrector: Corrector, corrected: bool) -> Outcome:
    if view.maps.joint.outer.size:
        found = on_grid(view, corrector, corrected) or by_draws(
            view, corrector, corrected
        )
    else:
        found = tilted(view, corrector)
    biases = filter(None, [found.report.bias, shared_bias(view, corrector.rng)])
    return found._replace(report=replace(found.report, bias=max(biases, default=None)))


def shared_bias(view: View, rng: np.random.Generator) -> Worst | None:
    """The tilt sees one group at a time, and so not a coefficient that many share."""
    joint, field = view.maps.joint, view.maps.joint.field
    if not (field and field.likelihoods):
        return None
    places = field.packing.unpack(joint.outer.size + np.arange(field.packing.size))
    few = {site: x for site, x in places.items() if 0 < x.size <= MAX_SHARED}
    noise = np.r_[np.zeros(joint.outer.size), rng.standard_normal(field.packing.size)]
    space, found = at_centre(view).whole() if few else view.whole(), []
    for site, axes in few.items():
        parts = np.array_split(axes.ravel(), -(-axes.size // 16))
        errors = np.concatenate([sd_errors(space, x, noise) for x in parts])
        where = entry(site, axes.shape, int(errors.argmax()))
        found.append(Worst(float(errors.max()), where))
    return max(found, default=None)


def at_centre(view: View) -> View:
    """With the field's Gaussian at the centre of θ, so that no point factorises it."""
    joint = view.maps.joint
    if not joint.outer.size or (joint.field and joint.field.states):
        return view
    probe = view.collapsed().evaluate(np.zeros((1, joint.outer.size))).extra
    gaussian = jax.tree.map(lambda x: x[0], (probe.mean, probe.precision))
    return replace(view, frozen=Frozen(*gaussian))


def tilted(view: View, corrector: Corrector) -> Outcome:
    """One Gaussian, without θ."""
    points = view.collapsed().evaluate(np.zeros((1, 0)))
    report = Report(
        corrector.sites,
        "tilt",
        Worst(np.inf),
        log_evidence=float(points.log_density[0]),
        log_evidence_error=0.0,
    )
    probe = points.extra
    arrays = jax.tree.map(lambda x: x[0], (mean_of(probe, True), probe.precision))
    report = with_tilt(view, report, probe.tilt, np.ones(1), Worst(0.0))
    return Outcome(as_gaussian(view.maps.joint, *arrays), report, None)


def on_grid(view: View, corrector: Corrector, corrected: bool) -> Outcome | None:
    """None if no affordable grid holds the posterior of θ."""
    space = view.collapsed()
    if space.size > grids.MAX_SIZE or view.maps.joint.labels:
        return None
    # A recurrence would add up the errors of blending its innovations between nodes.
    if (field := view.maps.joint.field) and field.states:
        return None
    spacing, basis = 1.0 if space.size > 1 else 0.5, grids.axes_for(view.outer.root)
    grid = grids.Grid(space, corrector.watch, spacing, basis)
    most = min(MAX_NODES, corrector.budget / space.work)
    if np.prod(grid.shape) > most:
        return None
    while grid.cover(most):
        logs = grid.table(lambda x: x.log_density)
        sample = grid.sample(logs, corrector.rng, int(DRAWS * corrector.aim))
        values = view.outer_values(sample.points.noise)
        sample = replace(sample, points=sample.points._replace(values=values))
        rough = reweighed(sample, grid.interpolate(logs, sample.points.noise, thin=2))
        error = moment_gap(
            sample.points.values, *(x.posterior.values for x in (sample, rough))
        )
        if error.value / REFINEMENT < corrector.aim**-0.5:
            break
        if logs.size * 2**space.size > most:
            return None
        grid.spacing /= 2
    else:
        return None
    bounds = grid.table(lambda x: x.extra.bound) + view.outer.log_det
    plain = reweighed(sample, grid.interpolate(bounds, sample.points.noise))
    weights = (sample.posterior if corrected else sample.fitted).values
    part, tilt, by_node = blended(view, grid, sample.points, weights, corrected)
    report = (
        corrector.report(space, sample) if corrected else corrector.test(space, sample)
    )
    drift = abs(rough.posterior.log_mean - report.log_evidence) / REFINEMENT
    error = float(np.hypot(report.log_evidence_error, drift))
    report = replace(report, log_evidence_error=error)
    report = with_tilt(
        view, report, tilt, by_node, tilt_shift(sample, plain), corrected
    )
    return Outcome(part, report, plain.elbo(), witness(view))


def blended(
    view: View, grid: grids.Grid, points: Points, weights: np.ndarray, corrected: bool
) -> tuple[Interpolated, Tilt | None, np.ndarray]:
    """Also give the tilt at each node that is used, and that node's weight."""
    joint, rows = view.maps.joint, stratified(points.values, weights)
    assert joint.field
    points, weights = points.take(rows), weights[rows] / weights[rows].sum()
    cubic = 4**joint.outer.size * joint.field.packing.size <= MAX_BLENDED
    nodes, blend = grid.stencil(points.noise, 4 if cubic else 2)
    # Next to a node without a density, the nearest node with one stands alone.
    sound = np.isfinite(grid.table(lambda x: x.log_density).ravel())[nodes]
    nearest = np.where(sound, blend, -np.inf).argmax(axis=1)[:, None]
    whole = sound.all(axis=1, keepdims=True)
    blend = np.where(whole, blend, np.arange(blend.shape[1]) == nearest)
    nodes = np.where(whole, nodes, np.take_along_axis(nodes, nearest, axis=1))
    weights = weights * sound.any(axis=1) / (weights @ sound.any(axis=1))
    used, nodes = np.unique(nodes, return_inverse=True)
    found = grid.points()
    probe = join_draws([found[node].extra for node in used])
    gaussians = mean_of(probe, corrected), probe.precision
    part = Interpolated(weights, points.values, nodes, blend, *gaussians, layout(joint))
    shares = np.take_along_axis(nodes, nearest, axis=1)[:, 0]
    return part, probe.tilt, np.bincount(shares, weights, len(used))


def by_draws(view: View, corrector: Corrector, corrected: bool) -> Outcome:
    space = with_field_draws(view, corrector.rng, corrected)
    sample, report = corrector.weigh(space, corrector.first_draws(space))
    if not report.meets(corrector.needed):
        sample = corrector.salvage(space, sample)
        report = corrector.report(space, sample)
    bounds, tilt = sample.points.extra
    plain = reweighed(sample, bounds + view.outer.log_det)
    report = report if corrected else corrector.test(space, sample)
    weights = corrector.weights(sample, report)
    report = with_tilt(
        view, report, tilt, weights, tilt_shift(sample, plain), corrected
    )
    part = as_draws(view.maps.joint, sample.points.values, weights)
    return Outcome(part, report, plain.elbo(), witness(view))


def with_field_draws(view: View, rng: np.random.Generator, corrected: bool) -> Space:
    """θ alone, with one draw of the field at each in place of its Gaussian."""
    space, joint = view.collapsed(), view.maps.joint

    def evaluate(noise: np.ndarray) -> Points:
        points = space.evaluate(noise)
        probe, mean = points.extra, mean_of(points.extra, corrected)
        offsets = correlate(probe.precision, rng.standard_normal(mean.shape)[:, None])
        drawn = field_sites(layout(joint), mean + np.asarray(offsets)[:, 0])
        tilt = probe.tilt and probe.tilt._replace(shift=None)
        values = points.values | jax.device_get(drawn)
        return Points(noise, points.log_density, values, (probe.bound, tilt))

    assert joint.field
    return replace(space, evaluate=evaluate, width=joint.field.packing.size)


def witness(view: View) -> Particles | None:
    """A Gaussian field at the centre of θ. No weights test it, so the audit must."""
    joint = view.maps.joint
    if not joint.field or joint.field.likelihoods:
        return None
    probe = view.collapsed().evaluate(np.zeros((1, joint.outer.size))).extra
    return Particles(
        np.ones(1), probe.values, probe.mean, probe.precision, layout(joint)
    )


def mean_of(probe: Probe, corrected: bool) -> np.ndarray:
    tilt = probe.tilt if corrected else None
    return np.asarray(probe.mean) + (np.nan_to_num(tilt.shift) if tilt else 0)


def reweighed(sample: Sample, log_density: np.ndarray) -> Sample:
    return replace(sample, points=sample.points._replace(log_density=log_density))


def tilt_shift(sample: Sample, plain: Sample) -> Worst:
    """How far the tilt moves θ."""
    values = {n: x for n, x in sample.points.values.items() if x[0].size <= 1000}
    return moment_gap(values, sample.posterior.values, plain.posterior.values)


def with_tilt(
    view: View,
    report: Report,
    tilt: Tilt | None,
    weights: np.ndarray,
    tilt_shift: Worst,
    corrected: bool = True,
) -> Report:
    """Add the error that the tilt leaves. It corrects means, but not sds."""
    if not tilt:
        return report
    errors = np.nan_to_num(
        [tilt.sd_error, tilt.mean_error, np.abs(tilt.gap)], nan=1.0, posinf=1.0
    )
    sd_error, mean_error, gap = errors @ weights
    # Where each group has one latent, the tilt is that group's own integral.
    doubt = 1 / 20 if view.inputs.layout[FIELD].has_scalar_groups else 1 / 3
    field = view.maps.joint.field
    assert field
    largest = max(field.packing.shapes, key=lambda pair: np.prod(pair[1]))[0]
    bias = max(
        Worst(float(max(sd_error, mean_error / (1 + corrected))), largest),
        tilt_shift._replace(value=doubt * tilt_shift.value),
        report.bias or Worst(0.0),
    )
    error = float(np.hypot(report.log_evidence_error, doubt * gap))
    return replace(report, bias=bias, log_evidence_error=error)

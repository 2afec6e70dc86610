"""Choose how θ and its field are corrected: together or, if large, θ alone."""

from dataclasses import replace

import numpy as np
from jax.stages import Wrapped

from cvi.blocks.labels import VISITS
from cvi.correct.correction import AIM, MAX_STORED, Corrector
from cvi.correct.error import DISTINCT, ENOUGH_ESS, Report
from cvi.correct.exchange import mixed_latents
from cvi.correct.joint.collapsed import correct_collapsed, on_grid
from cvi.correct.joint.fenced import is_fenced_in, weigh_fenced
from cvi.correct.joint.outcome import Outcome, as_draws, as_gaussian, has_closed_form
from cvi.correct.joint.probe import HostProbe
from cvi.correct.joint.view import GRADIENT, View
from cvi.correct.moves import unvisited
from cvi.correct.space import Space
from cvi.correct.weights import Sample
from cvi.devices.sharded import fetch
from cvi.posterior.interpolated import Interpolated

MAX_DRAWN = 3000  # A larger field is held as Gaussians, where that is accurate enough.
MAX_WORK = 3e6  # So is one that takes more than this for each draw.


def is_costly(view: View) -> bool:
    field = view.maps.joint.field
    return bool(field and (field.packing.size > MAX_DRAWN or view.work > MAX_WORK))


def is_large(view: View) -> bool:
    """Whether the field is costly, and can be integrated out at each θ."""
    plain = view.maps.joint.plain and not view.hops
    return is_costly(view) and plain and view.lossless


def is_closed(view: View) -> bool:
    """Whether q is one Gaussian, which may stand for the posterior."""
    return has_closed_form(view.maps.joint) and view.lossless and not view.hops


def first_space(view: View) -> Space:
    """The space that a fit evaluates first."""
    return view.collapsed() if is_large(view) and len(view.outer.mean) else view.whole()


def first_calls(view: View) -> list[tuple[Wrapped, tuple]]:
    """The programs that this fit is sure to need, with arguments of the right types."""
    calls, latents = first_maps(view), view.maps.joint.model.latents
    if mixed_latents(view.maps.joint) and not is_large(view):
        values = {x: np.zeros(latents[x].shape) for x in view.maps.joint.sites}
        calls.append((view.maps.sums, (view.inputs, view.q, values)))
    return calls


def first_maps(view: View) -> list[tuple[Wrapped, tuple]]:
    maps, space, leading = view.maps, first_space(view), (view.inputs, view.q)
    points = np.zeros((space.batch, space.size))
    if (
        is_costly(view)
        and (prefers_frozen(view) or not view.lossless)
        and len(view.outer.mean)
    ):
        return [(maps.stake, (*leading, view.outer.mean, view.probes, view.probes[0]))]
    if maps.joint.outer.size and is_large(view) and isinstance(maps.probe, HostProbe):
        return [maps.probe.call(*leading, points[0])]
    if maps.joint.outer.size:
        program = maps.probe if is_large(view) else maps.evaluate
        return [(program, (*leading, None, points))]
    calls = [(maps.centre, leading)]
    if maps.joint.field and not maps.joint.field.solved:
        fixed = maps.centre.trace(*calls[0][1]).out_info
        calls.append((maps.evaluate, (*leading, fixed, points)))
    return calls


def heights(view: View, theta: np.ndarray) -> np.ndarray:
    """The log density of each θ: by the field's bound, or else at the field's mean."""
    space = first_space(view)
    if is_large(view):
        parts = np.split(theta, range(space.batch, len(theta), space.batch))
        found = (view.call(view.maps.probe, x, space.batch).bound for x in parts)
        return np.concatenate(list(found))
    points = np.pad(theta, [(0, 0), (0, space.size - theta.shape[1])])
    return view.call(view.maps.evaluate, points, space.batch)[0]


def correct_joint(view: View, corrector: Corrector) -> Outcome:
    """Take the cheapest way that meets the aim."""
    joint, size, sample = view.maps.joint, view.whole().size, None
    drawable = size - joint.outer.size <= MAX_DRAWN
    # Labels make the density jump, where chains would stick unseen.
    can_move = not joint.labels and corrector.can_move(size, GRADIENT * view.maps.work)
    if is_closed(view):
        sample = corrector.first_draws(view.whole())
        found = as_fitted(view, corrector, sample)
        if found.report.is_within(corrector.aim):
            return found
    if (
        is_large(view)
        and (joint.outer.size or not drawable)
        and not is_quicker_frozen(view, corrector)
    ):
        found = correct_collapsed(view, corrector, corrected=True)
        if found.report.meets(corrector.needed) or not (drawable or can_move):
            return found
    if is_fenced_in(view) and (found := weigh_fenced(view, corrector)):
        return found
    weighing = view.freezing[0] if is_costly(view) and not joint.labels else view
    space = weighing.whole()
    sample = sample or corrector.first_draws(space)
    sample = corrector.extend(space, sample, VISITS * joint.states)
    sample, report = corrector.weigh(space, sample)
    if not report.meets(corrector.aim):
        if found := by_outer_alone(view, corrector, sample):
            return found
        if can_move:
            affordable = corrector.can_move(size, GRADIENT * view.work)
            chosen = view.for_chains(affordable).with_gradients()
            draws, moved = corrector.move(chosen, sample, report)
            # Chains cannot cross to a second mode, but weights may have enough of it.
            if not (moved.partial and sample.posterior.ess > ENOUGH_ESS):
                part = as_draws(joint, draws, np.ones(len(draws[joint.sites[0]])))
                return Outcome(
                    part, moved, None if has_closed_form(joint) else sample.elbo()
                )
            if not report.meets(corrector.needed):
                report = replace(report, missed=moved.missed)
        else:
            # Whatever the verdict, these draws are all that the fit will hold.
            sample = corrector.extend(
                space, sample, min(DISTINCT, corrector.most_draws(space))
            )
            sample = corrector.salvage(space, sample)
            report = corrector.report(space, sample)
    part = as_draws(joint, sample.points.values, corrector.weights(sample, report))
    return Outcome(part, report, None if has_closed_form(joint) else sample.elbo())


def prefers_frozen(view: View) -> bool:
    """Whether weights through a frozen map may do, in place of a large grid."""
    joint = view.maps.joint
    gaussian = joint.field and joint.field.solved and not joint.labels
    return bool(gaussian and joint.outer.size > 2)


def is_quicker_frozen(view: View, corrector: Corrector) -> bool:
    """Whether they will do, or else have to, since θ alone costs too much."""
    size = view.whole().size
    if not prefers_frozen(view):
        return False
    if corrector.most_draws(view.collapsed()) < corrector.needed:
        return corrector.can_move(size, GRADIENT * view.maps.work)
    return 2 * AIM * size <= MAX_STORED and view.freezing[1] < 1


def by_outer_alone(view: View, corrector: Corrector, sample: Sample) -> Outcome | None:
    """A grid loses nothing on a Gaussian field, if it holds all that `sample` saw."""
    field = view.maps.joint.field
    if not (field and field.solved) or is_large(view) or not view.lossless:
        return None
    if view.pivots:  # A grid would not keep to one labelling.
        return None
    found = on_grid(view, corrector, corrected=True)
    if not (found and isinstance(found.part, Interpolated)):
        return None
    missed = unvisited(sample, found.part.values, found.report.log_evidence)
    return found if replace(found.report, missed=missed).meets(corrector.aim) else None


def leave_joint(view: View, corrector: Corrector) -> Outcome:
    """Return q itself, and let its weights judge it."""
    joint, space = view.maps.joint, view.whole()
    if joint.outer.size and is_large(view):
        return correct_collapsed(view, corrector, corrected=False)
    sample = corrector.first_draws(space)
    if is_closed(view):
        found = as_fitted(view, corrector, sample)
        if found.report.meets(ENOUGH_ESS):
            return found
    wanted = min(4 * corrector.aim, corrector.most_draws(space))
    return as_fitted(view, corrector, corrector.extend(space, sample, wanted))


def as_fitted(view: View, corrector: Corrector, sample: Sample) -> Outcome:
    joint, report = view.maps.joint, corrector.test(view.whole(), sample)
    if is_closed(view):
        return Outcome(as_gaussian(joint, *fetch(view.centre[:2])), report, None)
    part = as_draws(joint, sample.points.values, sample.fitted.values)
    assert report.ess
    ess = report.ess._replace(value=min(report.ess.value, sample.fitted.ess))
    return Outcome(part, replace(report, ess=ess), sample.elbo())


def solved(view: View) -> Outcome:
    """A Gaussian field alone, which is its own posterior."""
    joint = view.maps.joint
    report = Report(joint.sites, "exact")
    return Outcome(as_gaussian(joint, *fetch(view.centre[:2])), report, None)

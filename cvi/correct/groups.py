"""Scan each group of a field for other modes, and have the correction keep them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cvi.correct import modes
from cvi.correct.correction import Corrector
from cvi.correct.error import Undefined, entry
from cvi.correct.joint.hops import ABSENT, Hops
from cvi.correct.joint.outcome import Outcome
from cvi.correct.joint.profile import Profile
from cvi.correct.joint.view import GRADIENT, View
from cvi.correct.joint.whole import correct_joint
from cvi.correct.space import Draws
from cvi.correct.undefined import NEGLIGIBLE
from cvi.devices.sharded import fetch
from cvi.posterior.part import Part

DRAWS, MAX_STORED = 2000, 10_000_000  # Of the fit, to find a share of 1%; and 80 MB.
FAINT = 1e-6  # The least share of a mode that is kept. At another θ it may have more.


class Corrected(NamedTuple):
    view: View
    outcome: Outcome
    lacking: tuple[str, ...] = ()  # Entries of the field with a mode that draws lack.
    hopping: tuple[str, ...] = ()  # Those with several modes, which they keep.


class Groups(NamedTuple):
    """The profiles of a field's latents, at the centre of q."""

    view: View
    centre: Profile
    peaks: modes.Peaks

    @property
    def places(self) -> dict[str, np.ndarray]:
        """In the field, of the sites that it holds entry by entry."""
        joint, field = self.view.maps.joint, self.view.maps.joint.field
        assert field
        return {
            site: place
            for site, place in field.packing.unpack(
                np.arange(field.packing.size)
            ).items()
            if joint.model.latents[site].shape == place.shape
            and not (field.states and field.states.replaces(site))
        }

    @property
    def mattering(self) -> np.ndarray:
        """By other peak and latent."""
        offset, _, share, _ = self.peaks
        return modes.matters(share, np.abs(offset - offset[0]) / self.centre.sd)[1:]

    def names(self, peaks: np.ndarray) -> tuple[str, ...]:
        """Of the entries that have any of some peaks."""
        chosen = np.logical_or.reduce(peaks)
        return tuple(
            entry(site, place.shape, i)
            for site, place in self.places.items()
            for i in np.flatnonzero(chosen[place])
        )

    def lacking(self, draws: Draws) -> tuple[str, ...]:
        """Draws of a constrained latent are on another scale, and so show nothing."""
        field, found = self.view.maps.joint.field, self.mattering
        for site, place in self.places.items():
            if field and site not in field.curved:
                own, x = place.ravel(), draws[site].reshape(-1, place.size)
                mine = modes.Peaks(*(y[..., own] for y in self.peaks))
                found[:, own] = modes.lacking_peaks(self.centre.mean[own], mine, x)
        return self.names(found)

    def hops(self) -> Hops:
        (offset, width, share, _), view = self.peaks, self.view
        kept = (share > FAINT) & np.isfinite(self.centre.sd)
        used, kept[0] = kept & kept[1:].any(axis=0), True
        used[0], rows = used.any(axis=0), kept.any(axis=1)
        peaks = np.where(used, offset, 0)[rows], np.where(used, width, 1)[rows]
        pins = view.maps.pin_modes(view.inputs, view.q, view.outer.mean, *peaks)
        masses = np.where(kept, np.log(np.maximum(share, FAINT)), ABSENT)
        return Hops(fetch(pins), masses[rows])


def correct_groups(view: View, corrector: Corrector) -> Corrected:
    """Correct q; and once more with hops, if some group's other mode calls for them."""
    outcome, groups = correct_joint(view, corrector), scan_groups(view)
    found, field = (
        survey_groups(view, groups, outcome, corrector.rng),
        view.maps.joint.field,
    )
    if not (groups and field) or field.states:
        return found
    with np.errstate(all="ignore"):
        hopping = groups.names(groups.mattering)
        beyond = groups.names(groups.mattering[modes.MOST_PEAKS - 2 :])
    wanted = found.lacking or not outcome.report.meets(corrector.needed)
    affordable = corrector.can_move(view.whole().size, GRADIENT * view.maps.work)
    if not (hopping and wanted and affordable):
        return found
    view = replace(view, hops=groups.hops())
    outcome = correct_joint(view, replace(corrector, spent=0))
    return Corrected(view, with_undefined(groups, outcome), beyond, hopping)


def survey_groups(
    view: View, groups: Groups | None, outcome: Outcome, rng: np.random.Generator
) -> Corrected:
    """Name the entries with a mode that the draws lack."""
    if not groups:
        return Corrected(view, outcome)
    with np.errstate(all="ignore"):
        lacking = groups.lacking(draws_of(view, outcome.part, rng))
    return Corrected(view, with_undefined(groups, outcome), lacking)


def scan_groups(view: View) -> Groups | None:
    """None if every likelihood is log-concave, or the field has no groups."""
    if not ((field := view.maps.joint.field) and fragile_factors(view)):
        return None

    def profile(offsets: np.ndarray) -> Profile:
        arguments = view.inputs, view.q, view.outer.mean, np.nan_to_num(offsets)
        return fetch(view.maps.profile(*arguments))

    def heights(offsets: np.ndarray) -> np.ndarray:
        parts = np.split(offsets, len(offsets) // modes.ZOOM)
        return np.concatenate([profile(part).heights for part in parts])

    first = profile(np.zeros((modes.ZOOM, field.packing.size)))
    if not np.isfinite(first.sd).any():
        return None
    with np.errstate(all="ignore"):
        peaks = modes.scan(heights, first.sd, first.prior_centre, first.prior_sd)
    return Groups(view, first, peaks)


def fragile_factors(view: View) -> tuple[str, ...]:
    likelihoods = field.likelihoods if (field := view.maps.joint.field) else ()
    return tuple(x.factor.name for x in likelihoods if not x.predictor.log_concave)


def with_undefined(groups: Groups, outcome: Outcome) -> Outcome:
    """Report a NaN beside some group's mode."""
    share, report = groups.peaks.undefined.max(), outcome.report
    if share < NEGLIGIBLE or report.undefined:
        return outcome
    undefined = Undefined(float(share), {}, fragile_factors(groups.view))
    return outcome._replace(report=replace(report, undefined=undefined))


def draws_of(view: View, part: Part, rng: np.random.Generator) -> Draws:
    count = int(np.clip(MAX_STORED // view.whole().size, 100, DRAWS))
    return part.sample(rng, count)

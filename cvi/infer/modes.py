"""Keep every mode of the posterior or, where q is left as it is, name the others."""

from dataclasses import replace

from cvi.correct.correction import Corrector
from cvi.correct.groups import correct_groups, scan_groups, survey_groups
from cvi.correct.joint.outcome import Outcome
from cvi.correct.joint.view import View
from cvi.correct.joint.whole import is_costly, leave_joint
from cvi.correct.mirrors import survey_mirrors
from cvi.correct.mixture import correct_modes
from cvi.correct.survey import survey_starts
from cvi.correct.verdict import Modes
from cvi.engine.search import Search
from cvi.graph.check.audit import Audit
from cvi.infer.explore import list_modes
from cvi.plan.choose import Plan


def keep_modes(
    plan: Plan, search: Search, corrector: Corrector, view: View, audit: Audit | None
) -> tuple[Outcome, Modes]:
    """Correct the best mode. If anything then shows another, make a mixture."""
    found, best, rng = correct_groups(view, corrector), search.best, search.rng
    outcome, flipped, mirrored = survey_mirrors(audit, view, found.outcome, rng, True)
    modes, cut = survey_starts(plan, search, corrector, found.view, outcome)
    modes = modes._replace(flipped=flipped, mirrored=mirrored)
    stray = outcome.report.partial or (outcome.report.heavy and not is_costly(view))
    if (modes.rivals > cut or mirrored or stray) and can_mix(plan, search):
        corrector = replace(corrector, spent=0)
        listed = list_modes(plan, search, corrector, found.view, bool(mirrored))
        news = not listed or len(listed) > 1 or search.apart(search.best, best)
        if listed and news and (mixture := correct_modes(listed, corrector)):
            found, shares = mixture
            outcome, _, mirrored = survey_mirrors(audit, view, found.outcome, rng)
            confirmed = len(listed) > 1 or search.confirmed()
            modes = Modes(
                rivals=cut, confirmed=confirmed, mirrored=mirrored, shares=shares
            )
        elif news:
            modes = modes._replace(rivals=max(modes.rivals, 1))
    modes = modes._replace(groups=found.lacking, hopping=found.hopping)
    return outcome, modes._replace(starts=len(search.climbs))


def can_mix(plan: Plan, search: Search) -> bool:
    """Modes would differ in their params, and a batch's ELBO is too rough a guide."""
    return not (plan.joint.labels or plan.model.params or search.engine.plate)


def flag_modes(
    plan: Plan, search: Search, corrector: Corrector, view: View, audit: Audit | None
) -> tuple[Outcome, Modes]:
    """Give q itself, and the modes that it lacks."""
    outcome, rng = leave_joint(view, corrector), search.rng
    _, outcome, groups, _ = survey_groups(view, scan_groups(view), outcome, rng)
    modes, _ = survey_starts(plan, search, corrector, view, outcome)
    mirrored = survey_mirrors(audit, view, outcome, rng).lacking
    return outcome, modes._replace(groups=groups, mirrored=mirrored)

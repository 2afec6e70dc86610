"""The verdict on a fit: how far to trust it, why, and what to do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cvi.engine.weights import SOUND_K, Evidence

VERDICTS = ("exact", "good", "doubtful", "bad")
HOPELESS_K = 1.0
ENOUGH_ESS, ABUNDANT_ESS = 100, 4000
TOLERATED_BIAS, GROSS_BIAS = 0.15, 0.5
USE_NUTS = "Check it with NUTS, which `Fit.to_nuts` starts from this fit."


@dataclass(frozen=True)
class Diagnostics:
    """`verdict` is "exact", "good", "doubtful" or "bad".

    `pareto_k` and `ess` describe the importance weights that tested or corrected the
    fit; an exact fit has none, and reports 0 and infinity.
    """

    verdict: str
    reason: str
    remedy: str
    pareto_k: float
    ess: float

    def __str__(self) -> str:
        return f"Verdict: {self.verdict}. {self.reason} {self.remedy}".strip()


class Course(NamedTuple):
    """How the optimisation went."""

    exact: bool
    converged: bool
    exhausted: bool  # Whether it took every step that it was allowed.
    interrupted: bool
    misled: bool  # Whether batches settled where all rows do not.
    improper: tuple[str, ...]  # Latents whose spread has no bound.
    starts: int
    rivals: int  # Starts that found another optimum of comparable ELBO.
    losers: int  # Starts that found a much lower one.
    confirmed: bool  # Whether the kept optimum is unique or was found twice.


class Flaws(NamedTuple):
    """What NumPyro's own density shows at a few of the fit's draws, by site."""

    outside: tuple[str, ...] = ()  # Latents drawn outside their supports.
    impossible: tuple[str, ...] = ()  # Sites with no finite density.
    inexact: tuple[str, ...] = ()  # Latents that should be exact, and are not.


class Finding(NamedTuple):
    verdict: str
    reason: str
    remedy: str = ""


def judge(course: Course, evidence: Sequence[Evidence], flaws: Flaws) -> Diagnostics:
    k = max((item.pareto_k for item in evidence), default=0.0)
    ess = min((item.ess for item in evidence), default=float("inf"))
    findings = [
        *of_course(course),
        *(of_undefined(item) for item in evidence if item.undefined),
        *of_flaws(flaws),
        *(finding for item in evidence for finding in of_weights(item)),
    ]
    if findings:
        worst = max(findings, key=lambda finding: VERDICTS.index(finding.verdict))
        reason = " ".join(finding.reason for finding in findings)
        return Diagnostics(worst.verdict, reason, worst.remedy, k, ess)
    if course.exact:
        reason = "The model is conjugate, so this is its posterior."
        return Diagnostics("exact", reason, "", 0.0, float("inf"))
    reason = (
        "The fit converged, and its importance weights against the true posterior are "
        f"sound (Pareto k {k:.2f}, {ess:.0f} effective draws)."
    )
    if ess == float("inf"):
        reason = (
            "The fit converged, and it is close to the true likelihood in every row."
        )
    if course.losers:
        reason += f" {course.losers} of {course.starts} starts ended far lower."
    return Diagnostics("good", reason, "", k, ess)


def of_course(course: Course) -> Iterator[Finding]:
    if course.improper:
        yield Finding(
            "bad",
            f"The spread of {names(course.improper)} is without bound, so the "
            "posterior is probably improper.",
            "Give them a proper prior, or remove what the data cannot identify.",
        )
    elif course.misled:
        yield Finding(
            "bad",
            "The fit by batches disagrees with a step on all rows.",
            "Compute statistics such as a mean or a minimum from all rows rather than "
            "from a batch, or drop subsample_size.",
        )
    elif course.interrupted:
        stage = "was corrected and checked" if course.converged else "converged"
        yield Finding(
            "doubtful" if course.converged else "bad",
            f"The fit was interrupted before it {stage}.",
            "Go on from here with CVI(model, init=fit).",
        )
    elif not course.converged and course.exhausted:
        yield Finding(
            "bad",
            "The fit ran out of steps before it converged.",
            "Raise max_steps, or go on from here with CVI(model, init=fit).",
        )
    elif not course.converged:
        yield Finding(
            "bad",
            "The fit stalled: no step along its gradient raised the ELBO.",
            "Look for jumps in the model's density, and smooth them or sum them out.",
        )
    elif course.rivals:
        yield Finding(
            "doubtful",
            f"{course.rivals} of {course.starts} starts found another optimum that is "
            "nearly as good: the posterior has several modes, and this fit covers one.",
            "Identify the model by an ordering or sign constraint, or by its priors.",
        )
    elif not course.confirmed:
        yield Finding(
            "doubtful",
            f"Only one of {course.starts} starts found this optimum, so there may be "
            "a better one.",
            "Raise num_starts.",
        )


def of_undefined(evidence: Evidence) -> Finding:
    sites = evidence.undefined.sites if evidence.undefined else ()
    return Finding(
        "doubtful",
        f"The density of {names(sites) or 'the model'} turns NaN where the posterior "
        f"of {names(evidence.sites)} still has mass, and the fit leaves that part out.",
        "Compute it on the log scale, as with logits= or log_sigmoid, or constrain the "
        "latents to where it is defined.",
    )


def of_flaws(flaws: Flaws) -> Iterator[Finding]:
    if flaws.outside:
        yield Finding(
            "bad",
            f"Some draws of {names(flaws.outside)} lie outside their support.",
            "If they round to a bound, give them a tighter prior or rescale them.",
        )
    elif flaws.impossible:
        yield Finding(
            "doubtful",
            f"At some draws the density of {names(flaws.impossible)} is zero or NaN.",
            "Constrain the latents to where it is positive. " + USE_NUTS,
        )
    if flaws.inexact:
        yield Finding(
            "bad",
            f"The closed form for {names(flaws.inexact)} does not match the model's "
            "density, probably because rounding has lost its digits.",
            "Centre and scale the covariates and the observations.",
        )


def of_weights(evidence: Evidence) -> Iterator[Finding]:
    k, ess, bias, sites = evidence.pareto_k, evidence.ess, evidence.bias, evidence.sites
    if not ess:
        yield Finding(
            "doubtful",
            f"The plan cuts dependences among {names(sites)}, which are too many to "
            "check, so the spread is probably too narrow.",
            "Trust the means more than the sds. " + USE_NUTS,
        )
        return
    # Among so many effective draws, k describes a few outliers of little weight.
    abundant = ess > ABUNDANT_ESS and k < float("inf") and evidence.reweighted
    if not (abundant or (k < SOUND_K and evidence.enough)):
        cut = ", whose dependences the plan cuts," if evidence.cut else ""
        # Mean field over many latents fails this test even where its means are right.
        hopeless = not k < HOPELESS_K and ess < ENOUGH_ESS and not evidence.cut
        yield Finding(
            "bad" if hopeless else "doubtful",
            f"The importance weights on {names(sites)}{cut} are unsound (Pareto k "
            f"{k:.2f}, {ess:.0f} effective draws), so the spread may be too narrow.",
            USE_NUTS,
        )
    elif not bias < TOLERATED_BIAS:
        cause = (
            "the plan cuts dependences that matter"
            if evidence.cut
            else "too few rows inform each latent for a Gaussian field to fit"
        )
        yield Finding(
            "doubtful" if bias < GROSS_BIAS else "bad",
            f"The fit of {names(sites)} may be biased by {bias:.2f} sd: {cause}.",
            USE_NUTS,
        )
    elif evidence.heavy:
        yield Finding(
            "doubtful",
            f"The sd of {names(evidence.heavy)} rests on a few draws in a heavy tail, "
            "so it may be too small.",
            "Rely on quantiles rather than moments. " + USE_NUTS,
        )


def names(sites: Sequence[str]) -> str:
    return ", ".join(map(repr, sites[:6])) + " and others" * (len(sites) > 6)

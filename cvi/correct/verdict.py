"""The verdict, on three grounds: the reading, the error, and other modes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from cvi.correct.error import DISTINCT, ENOUGH_ESS, MAX_MISSED, Report

Verdict = Literal["exact", "good", "doubtful", "bad"]
VERDICTS = get_args(Verdict)  # From the best to the worst.
USE_NUTS = "Check it with NUTS, which `Fit.to_nuts` starts from this fit."
GO_ON = "Go on from here with CVI(model, init=fit)."
IDENTIFY = "Identify the model by an ordering or sign constraint, or by its priors."
REWRITE = "Tighten the priors or reparameterise the model. " + USE_NUTS


@dataclass(frozen=True)
class Diagnostics:
    """`verdict` is "exact", "good", "doubtful" or "bad".

    `ess` counts the worst latent's effective draws, in bulk or tails. `pareto_k` is the
    tail shape of the importance weights, even if chains then took their place. A fit
    that rests on no draws has 0 and infinity, and an untested one infinity and 0.
    """

    verdict: Verdict
    reason: str
    remedy: str
    pareto_k: float
    ess: float

    def __str__(self) -> str:
        return f"Verdict: {self.verdict}. {self.reason} {self.remedy}".strip()


class Course(NamedTuple):
    """How the search ended."""

    exact: bool
    rising: bool  # Whether it ran out of steps while its ELBO still rose.
    settled: bool  # Whether it converged or, failing that, chains do not rely on it.
    interrupted: bool = False
    misled: bool = False  # Whether batches settled where all rows do not.
    improper: tuple[str, ...] = ()  # Latents whose spread has no bound.


class Flaws(NamedTuple):
    """What NumPyro's own density shows at a few of the fit's draws, by site."""

    outside: tuple[str, ...] = ()  # Latents drawn outside their supports.
    impossible: tuple[str, ...] = ()  # Sites with no finite density.
    inexact: tuple[str, ...] = ()  # Latents that should be exact, and are not.


class Modes(NamedTuple):
    starts: int = 1
    rivals: int = 0  # Starts that ended at a mode which the draws lack.
    confirmed: bool = True  # Whether the optimum is unique, or was found twice.
    groups: tuple[str, ...] = ()  # Entries of the field that have such a mode.
    mirrored: tuple[str, ...] = ()  # Latents whose signs can change together.
    relabelled: tuple[str, ...] = ()  # Latents of which the fit keeps one labelling.
    shares: tuple[float, ...] = ()  # Of the modes in a mixture.
    hopping: tuple[str, ...] = ()  # Entries of the field whose several modes are kept.
    flipped: tuple[str, ...] = ()  # Latents that are kept with both signs.


class Finding(NamedTuple):
    verdict: Verdict
    reason: str
    remedy: str = ""


def severity(found: Diagnostics | Finding) -> int:
    return VERDICTS.index(found.verdict)


def judge(
    course: Course, flaws: Flaws, reports: Sequence[Report], modes: Modes, ess: float
) -> Diagnostics:
    """`ess` is the number of effective draws that every latent must have."""
    tested = [x for x in reports if x.method != "exact"]
    if tested and not any(x.ess for x in tested):  # `of_error` says that optima abound.
        modes = modes._replace(confirmed=True)
    findings = [
        *of_course(course),
        *of_reading(flaws, tested),
        *of_modes(modes),
        *(of_error(x, ess) for x in tested if not (x.meets(ess) or x.undefined)),
    ]
    k = max((x.pareto_k or 0.0 if x.ess else float("inf") for x in tested), default=0.0)
    least = min((x.ess.value if x.ess else 0.0 for x in tested), default=float("inf"))
    if course.interrupted:
        k, least = float("inf"), 0.0
    if findings:
        worst = max(findings, key=severity)
        reason = " ".join(finding.reason for finding in findings)
        reason = " ".join([reason, *kept(modes)])
        return Diagnostics(worst.verdict, reason, worst.remedy, k, least)
    if course.exact or not tested:
        reason = "The model is conjugate, so this is its posterior."
        if not course.exact:
            reason = "The fit converged, and its latents are conjugate."
        return Diagnostics("exact" if course.exact else "good", reason, "", k, least)
    reason = " ".join([*map(measured, tested), *kept(modes)])
    return Diagnostics("good", reason, "", k, least)


def kept(modes: Modes) -> Iterator[str]:
    """What the fit has made of several modes."""
    if len(modes.shares) > 1:
        shares = ", ".join(f"{x:.2g}" for x in sorted(modes.shares, reverse=True))
        yield f"The fit is a mixture of {len(modes.shares)} modes, of weights {shares}."
    if modes.flipped:
        yield f"The signs of {names(modes.flipped)} can change, and the fit keeps both."
    if modes.hopping:
        yield f"The fit keeps more than one mode of {names(modes.hopping)}."
    if modes.relabelled:
        yield (
            f"Relabelling the components in {names(modes.relabelled)} gives the same "
            "mixture, so the fit keeps one labelling."
        )


def amended(found: Diagnostics, findings: Iterable[Finding]) -> Diagnostics:
    """Add what was found after the verdict."""
    for finding in findings:
        worst = max(found, finding, key=severity)
        reason = f"{found.reason} {finding.reason}"
        found = replace(
            found, verdict=worst.verdict, reason=reason, remedy=worst.remedy
        )
    return found


def measured(report: Report) -> str:
    """What was done and found, with the worst latents by name."""
    facts = []
    if report.ess and report.ess.where:
        facts.append(f"{report.ess.value:,.0f} effective draws of {report.ess.where!r}")
    if report.rhat:
        facts.append(f"R-hat {report.rhat.value:.3f} for {report.rhat.where!r}")
    if report.divergent:
        facts.append(f"{report.divergent:.2%} divergent")
    if report.pareto_k is not None and report.method != "moves":
        facts.append(f"Pareto k {report.pareto_k:.2g}")
    if report.bias and report.bias.where:
        facts.append(f"a bias of {report.bias.value:.2g} sd in {report.bias.where!r}")
    how = {
        "test": "Importance weights tested",
        "weights": "Importance weights corrected",
        "tilt": "Quadrature by group corrected",
        "moves": "Hamiltonian chains corrected",
    }[report.method]
    return f"{how} the fit. At worst: {', '.join(facts)}."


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
        stage = "was corrected and checked" if course.settled else "converged"
        verdict = "doubtful" if course.settled else "bad"
        yield Finding(verdict, f"The fit was interrupted before it {stage}.", GO_ON)
    elif course.rising:
        reason = "The fit ran out of steps before it converged."
        remedy = "Raise max_steps, or go on from here with CVI(model, init=fit)."
        yield Finding("bad", reason, remedy)
    elif not course.settled:
        yield Finding(
            "bad",
            "The fit stalled: its steps no longer raise the ELBO.",
            "Look for jumps in the model's density, and smooth them or sum them out.",
        )


def of_reading(flaws: Flaws, reports: Sequence[Report]) -> Iterator[Finding]:
    for report in reports:
        if report.undefined:
            yield Finding(
                "doubtful",
                f"The density of {names(report.undefined.sites) or 'the model'} turns "
                f"NaN where the posterior of {names(report.sites)} still has mass, and "
                "the fit leaves that part out.",
                "Compute it on the log scale, as with logits= or log_sigmoid, or "
                "constrain the latents to where it is defined.",
            )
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


def of_modes(modes: Modes) -> Iterator[Finding]:
    if modes.rivals:
        yield Finding(
            "doubtful",
            f"{modes.rivals} of {modes.starts} starts found another optimum that "
            "matters: the posterior has several modes, and this fit covers one.",
            IDENTIFY,
        )
    elif not modes.confirmed:
        reason = f"Only one of {modes.starts} starts found this optimum, so there may "
        yield Finding("doubtful", reason + "be a better one.", "Raise num_starts.")
    if modes.mirrored:
        yield Finding(
            "doubtful",
            f"The posterior is as high with the signs of {names(modes.mirrored)} "
            "changed: it has several modes, and this fit covers one.",
            IDENTIFY,
        )
    if modes.groups:
        yield Finding(
            "doubtful",
            f"The posterior of {names(modes.groups)} has a second mode, which this fit "
            "leaves out.",
            "Look for rows that conflict within those groups, or tighten their prior.",
        )


def of_error(report: Report, ess: float) -> Finding:
    """For a report that does not meet its limits."""
    if not report.ess:
        return Finding(
            "doubtful",
            "The model is too large to correct or check, and the plan cuts dependences "
            f"among {names(report.sites)}. Predictions and means are usually sound, "
            "the means for one labelling of any topics or components. The sds and "
            "intervals are too narrow: do not trust them. Such a model has many local "
            "optima, and this is one.",
            "Judge the fit on held-out data. For intervals, fit a subset that is small "
            "enough to correct, or run NUTS from `Fit.to_nuts`.",
        )
    fault, remedy = f"That is fewer than {ess:,.0f} effective draws.", USE_NUTS
    if report.missed and report.partial:
        fault = (
            f"Weights find mass at values of {report.missed.where!r} that the chains "
            "never reach, so there may be several modes."
        )
        remedy = IDENTIFY
    elif report.unmixed:
        fault, remedy = "The chains still disagree.", REWRITE
    elif report.divergent >= MAX_MISSED:
        fault, remedy = "The chains cannot enter part of the posterior.", REWRITE
    elif report.heavy:
        fault = "The weights are unsound, so the spread may be too narrow."
    elif report.biased:
        fault = "The fit is biased."
    elif ENOUGH_ESS <= report.ess.value < ess:
        remedy = (
            "The draws will do for 95% intervals. Lower effective_draws to accept them."
        )
    elif report.ess.value >= ess:
        fault = f"Its draws have fewer than {DISTINCT:,} distinct values."
    if report.method == "test":
        remedy = f"{report.remedy} {USE_NUTS}".strip()
    # Mean field over many latents fails its test even where its means are right.
    hopeless = report.method != "test" and report.ess.value < ENOUGH_ESS / 20
    return Finding(
        "bad" if hopeless else "doubtful", f"{measured(report)} {fault}", remedy
    )


def names(sites: Sequence[str]) -> str:
    return ", ".join(map(repr, sites[:6])) + " and others" * (len(sites) > 6)

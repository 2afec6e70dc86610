"""Follow the way that the router chose, from the starts to a `Fit`."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cvi.correct.correction import Corrector
from cvi.correct.joint.view import View
from cvi.graph.check.audit import Audit
from cvi.graph.check.diagnose import diagnose
from cvi.infer.apart import Apart, NoStart, fit_apart
from cvi.infer.combine import combine, resuming
from cvi.infer.conclude import Ending
from cvi.infer.fitting import fit_q, make_search
from cvi.infer.mesh import MakeSource
from cvi.infer.progress import Progress
from cvi.infer.relay import overlaps, seeds_of
from cvi.infer.route import Route
from cvi.infer.router import Relay, Router, Submodels, Sums, after_ascent, seeded
from cvi.infer.settings import Settings
from cvi.infer.summed import with_labels
from cvi.plan.choose import Choices
from cvi.results.fit import Fit

LEAST_WAIT = 0.25  # Seconds for the draws of an interrupted fit, however quick a step.
UNCHOSEN = Choices()
NO_START = (
    "No start gave {} a finite ELBO and gradient. Check that the priors are proper, "
    "that the model's density does not overflow to NaN where they put their mass, "
    "and that the data rule out no part of the support of a family in families=."
)


@dataclass(frozen=True)
class Run:
    settings: Settings
    source: MakeSource
    rng: np.random.Generator
    progress: Progress

    def follow(self, plan: Router, choices: Choices = UNCHOSEN) -> Fit:
        route = plan(choices)
        if isinstance(route, Submodels):
            return self.fit_each(route)
        if isinstance(route, Sums):
            return self.fit_summed(route)
        if isinstance(route, Relay):
            return self.fit_relay(route)
        if isinstance(route, Apart):
            return self.fit_apart(route)
        # If no start has an ELBO, there is no fit to judge.
        return self.fit(route) or self.follow(plan, route.program.plan.narrower())

    def fit(self, route: Route) -> Fit | None:
        """None if the model has a density, but no start of its field has an ELBO."""
        plan, ending = route.program.plan, self.begin(route)
        try:
            if view := self.climb(route, ending):
                return self.conclude(ending, view)
        except KeyboardInterrupt as interrupt:
            return self.cut_short(ending, interrupt)
        fault, share = diagnose(plan.model, route.inputs.data, self.rng)
        if plan.joint.field and (share < 1 or plan.joint.labels):
            return None
        raise ValueError(fault or NO_START.format(list(plan.model.latents)))

    def begin(self, route: Route) -> Ending:
        reading, program, plan = route.reading, route.program, route.program.plan
        settings, progress = self.settings, self.progress
        search = make_search(route, self.rng, settings.max_steps, settings.step_size)
        search.report, audit = progress.step, Audit(reading, reading.build())
        corrector = Corrector(
            plan.joint.sites, settings.effective_draws, self.rng, progress.watch
        )
        origin = self.source(plan.model, route.inputs.data)
        remarks = route.notes, corrector, route.caveat
        return Ending(program, search, audit, origin, progress.began, *remarks)

    def climb(self, route: Route, ending: Ending) -> View | None:
        self.progress.interrupts.patient = False
        return fit_q(route, ending.search, ending.audit, self.settings, self.progress)

    def conclude(self, ending: Ending, view: View) -> Fit:
        self.progress.phase("correcting" if self.settings.correct else "judging")
        return ending.conclude(view, self.settings.correct)

    def cut_short(self, ending: Ending, interrupt: KeyboardInterrupt) -> Fit:
        if not ending.search.climbs:
            raise interrupt
        return ending.cut_short(max(self.progress.interrupts.interval, LEAST_WAIT))

    def fit_relay(self, route: Relay) -> Fit:
        ending = self.begin(route.first)
        try:
            view = self.climb(route.first, ending)
            if view and not overlaps(ending.search):
                fit = self.conclude(ending, view)
                if fit.diagnostics.verdict == "good":
                    return fit
            seeds = seeds_of(ending.program.plan, ending.search)
            fit = self.follow(partial(seeded, route, seeds))
        except KeyboardInterrupt as interrupt:
            return self.cut_short(ending, interrupt)
        return replace(fit, plan=after_ascent(route, fit.plan))

    def fit_each(self, route: Submodels) -> Fit:
        whole, fits = route.reading.build(), {}
        for model, plan in route.routers.items():
            own = self.settings._replace(resume=resuming(self.settings.resume, model))
            fits[model] = replace(self, settings=own).follow(plan)
            self.progress.interrupts.holding = True
        return combine(whole, fits, self.source(whole, route.reading.data))

    def fit_summed(self, route: Sums) -> Fit:
        audit, summed, rest = route
        fit = self.follow(rest)
        self.progress.interrupts.holding = True
        self.progress.phase("drawing the discrete latents")
        origin = self.source(summed.whole, audit.reading.data)
        wanted = self.settings.effective_draws
        return with_labels(fit, summed, audit, origin, wanted, self.rng)

    def fit_apart(self, route: Apart) -> Fit:
        whole, data = route.parts.whole, route.reading.data
        origin = self.source(whole, data)
        try:
            return fit_apart(route, self.settings, origin, self.rng, self.progress)
        except NoStart as part:
            fault = diagnose(whole, data, self.rng)[0]
            fault = fault or NO_START.format(list(whole.latents))
            raise ValueError(f"{fault} It first shows in {part}.") from None

"""The main entry point."""

import warnings
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from cvi.blocks.joint import OUTER
from cvi.correct.correction import Corrector
from cvi.correct.joint.view import View
from cvi.devices.scope import working
from cvi.devices.sharded import line
from cvi.graph.check.audit import Audit
from cvi.graph.check.diagnose import diagnose
from cvi.graph.check.screen import screen
from cvi.graph.read.arguments import Arguments, ModelFunction
from cvi.graph.read.batches import refuse_escapes, subsampled_plates
from cvi.infer.apart import Apart, NoStart, Settings, fit_apart
from cvi.infer.combine import combine, resuming
from cvi.infer.conclude import Ending
from cvi.infer.fitting import fit_q, make_search
from cvi.infer.interrupts import Interrupts
from cvi.infer.mesh import MakeSource, read_on_mesh
from cvi.infer.progress import Progress
from cvi.infer.relay import overlaps, seeds_of
from cvi.infer.resume import restore
from cvi.infer.route import Route, choose_route
from cvi.infer.router import (
    Relay,
    Router,
    Submodels,
    Sums,
    after_ascent,
    router,
    seeded,
    table_of,
)
from cvi.infer.summed import with_labels
from cvi.plan.choose import Choices, Groups
from cvi.plan.forms import Families
from cvi.plan.table import Table
from cvi.posterior.posterior import generator
from cvi.results.fit import Fit, Source

LEAST_WAIT = 0.25  # Seconds for the draws of an interrupted fit, however quick a step.


@dataclass(frozen=True)
class CVI:
    """Fit a NumPyro model by conjugate-computation variational inference.

    Args:
        model: An unmodified NumPyro model.
        families: Exponential families to use for some latents, by site name.
        blocks: Groups of latents to fit as independent blocks.
        step_size: The largest step, in (0, 1]. Steps shrink below it as they need to.
        max_steps: The most steps that each start may take; with batches, passes.
        num_starts: The number of starts. By default one where the optimum is unique,
            otherwise several, and more if they disagree.
        correct: Whether to correct q against the model's density. If not, the fit is q
            itself, and importance weights only judge it.
        effective_draws: Correct until every continuous latent has so many, in bulk and
            in tails. By default it aims at 1,000, and the verdict asks for 400.
        init: An earlier fit of this model, from which the first start goes on.
        mesh: A `jax.sharding.Mesh` over all of whose devices to shard the rows. If it
            spans processes, each passes only its own rows.
        rows: The arguments that hold a process's own rows. By default, the arrays that
            differ between the processes of the mesh.
        progress_bar: Whether to show progress.
    """

    model: ModelFunction
    _: KW_ONLY
    families: Families | None = None
    blocks: Groups = None
    step_size: float | None = None
    max_steps: int = 1000
    num_starts: int | None = None
    correct: bool = True
    effective_draws: int | None = None
    init: Fit | None = None
    mesh: Mesh | None = None
    rows: Collection[str] | None = None
    progress_bar: bool = True

    def __post_init__(self) -> None:
        if self.step_size is not None and not 0 < self.step_size <= 1:
            raise ValueError(f"step_size must be in (0, 1], not {self.step_size}.")
        if not isinstance(self.init, Fit | None):
            raise TypeError(f"init takes a Fit, as from cvi.load, not {self.init!r}.")
        for name in ("max_steps", "num_starts", "effective_draws"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")
        if not isinstance(self.mesh, Mesh | None):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, not {self.mesh!r}.")
        if self.rows is not None and (self.mesh is None or isinstance(self.rows, str)):
            raise ValueError("rows= needs mesh=, and takes names such as ('x', 'y').")

    def run(self, rng_key: Array, *args: Any, **kwargs: Any) -> Fit:
        """Fit the model called with `*args` and `**kwargs`, in float64.

        Ctrl-C returns the fit so far, or raises `KeyboardInterrupt` if there is none.
        """
        rng, choices = generator(rng_key), Choices.of(self.families, self.blocks)
        with working(), Interrupts() as interrupts:
            plan, source = self._read((args, kwargs), rng)
            with Progress(interrupts, self.progress_bar) as progress:
                fit = self._follow(plan, choices, source, rng, progress)
        if fit.diagnostics.verdict in ("doubtful", "bad"):
            warnings.warn(str(fit.diagnostics), stacklevel=2)
        return fit

    def _read(
        self, arguments: Arguments, rng: np.random.Generator
    ) -> tuple[Router, MakeSource]:
        model = self.model
        if self.mesh is None:
            return router(model, arguments), partial(Source, model, arguments)
        settings: list[Any] = [rng.bit_generator.state, family_names(self.families)]
        settings += [self.blocks, self.step_size, self.max_steps, self.num_starts]
        settings += [self.correct, self.effective_draws]
        settings += jax.tree.leaves(self.init and self.init._resume)
        reading, source = read_on_mesh(
            model, arguments, line(self.mesh), self.rows, settings
        )
        # On a mesh no plate is subsampled.
        refuse_escapes(model, *arguments, subsampled_plates(model, *arguments))
        return partial(choose_route, model, arguments, screen(reading), ()), source

    def _follow(
        self,
        plan: Router,
        choices: Choices,
        source: MakeSource,
        rng: np.random.Generator,
        progress: Progress,
    ) -> Fit:
        route = plan(choices)
        if isinstance(route, Submodels):
            return self._fit_each(route, source, rng, progress)
        if isinstance(route, Sums):
            return self._fit_summed(route, source, rng, progress)
        if isinstance(route, Relay):
            return self._fit_relay(route, source, rng, progress)
        if isinstance(route, Apart):
            return self._fit_apart(route, source, rng, progress)
        # If no start has an ELBO, there is no fit to judge.
        return self._fit(route, source, rng, progress) or self._follow(
            plan, route.program.plan.narrower(), source, rng, progress
        )

    def _fit(
        self,
        route: Route,
        source: MakeSource,
        rng: np.random.Generator,
        progress: Progress,
    ) -> Fit | None:
        """None if the model has a density, but no start of its field has an ELBO."""
        plan, ending = route.program.plan, self._begin(route, source, rng, progress)
        try:
            if view := self._climb(route, ending, progress):
                return ending.conclude(view, self.correct)
        except KeyboardInterrupt as interrupt:
            return cut_short(ending, progress, interrupt)
        fault, share = diagnose(plan.model, route.inputs.data, rng)
        if plan.joint.field and (share < 1 or plan.joint.labels):
            return None
        raise ValueError(fault or NO_START.format(list(plan.model.latents)))

    def _begin(
        self,
        route: Route,
        source: MakeSource,
        rng: np.random.Generator,
        progress: Progress,
    ) -> Ending:
        reading, program, plan = route.reading, route.program, route.program.plan
        search = make_search(route, rng, self.max_steps, float(self.step_size or 1))
        search.report, audit = progress.step, Audit(reading, reading.build())
        corrector = Corrector(
            plan.joint.sites, self.effective_draws, rng, progress.watch
        )
        origin = source(plan.model, route.inputs.data)
        remarks = route.notes, corrector, route.caveat
        return Ending(program, search, audit, origin, *remarks)

    def _climb(self, route: Route, ending: Ending, progress: Progress) -> View | None:
        resume = partial(restore, self.init._resume) if self.init else None
        progress.interrupts.patient = False
        check = progress.interrupts.check_unless_holding
        return fit_q(route, ending.search, ending.audit, self.num_starts, resume, check)

    def _fit_relay(
        self,
        route: Relay,
        source: MakeSource,
        rng: np.random.Generator,
        progress: Progress,
    ) -> Fit:
        if self.init and f"{OUTER}/0" in self.init._resume:  # It is past the first leg.
            return self._follow(lambda _: route.then, Choices(), source, rng, progress)
        ending = self._begin(route.first, source, rng, progress)
        try:
            view = self._climb(route.first, ending, progress)
            if view and not overlaps(ending.search):
                fit = ending.conclude(view, self.correct)
                if fit.diagnostics.verdict == "good":
                    return fit
            then = partial(seeded, route, seeds_of(ending.program.plan, ending.search))
            fit = self._follow(then, Choices(), source, rng, progress)
        except KeyboardInterrupt as interrupt:
            return cut_short(ending, progress, interrupt)
        return replace(fit, plan=after_ascent(route, fit.plan))

    def _fit_each(
        self,
        route: Submodels,
        source: MakeSource,
        rng: np.random.Generator,
        progress: Progress,
    ) -> Fit:
        whole, fits = route.reading.build(), {}
        for model, plan in route.routers.items():
            own = replace(self, init=self.init and resuming(self.init, model))
            fits[model] = own._follow(plan, Choices(), source, rng, progress)
            progress.interrupts.holding = True
        return combine(whole, fits, source(whole, route.reading.data))

    def _fit_summed(
        self,
        route: Sums,
        source: MakeSource,
        rng: np.random.Generator,
        progress: Progress,
    ) -> Fit:
        audit, summed, rest = route
        fit = self._follow(rest, Choices(), source, rng, progress)
        progress.interrupts.holding = True
        origin = source(summed.whole, audit.reading.data)
        return with_labels(fit, summed, audit, origin, self.effective_draws, rng)

    def _fit_apart(
        self,
        route: Apart,
        source: MakeSource,
        rng: np.random.Generator,
        progress: Progress,
    ) -> Fit:
        whole, data = route.parts.whole, route.reading.data
        resume = self.init._resume if self.init else {}
        steps = self.max_steps, float(self.step_size or 1), self.num_starts
        settings = Settings(*steps, self.correct, self.effective_draws, resume)
        try:
            return fit_apart(route, settings, source(whole, data), rng, progress)
        except NoStart as part:
            fault = diagnose(whole, data, rng)[0]
            fault = fault or NO_START.format(list(whole.latents))
            raise ValueError(f"{fault} It first shows in {part}.") from None


NO_START = (
    "No start gave {} a finite ELBO and gradient. Check that the priors are proper, "
    "that the model's density does not overflow to NaN where they put their mass, "
    "and that the data rule out no part of the support of a family in families=."
)


def cut_short(ending: Ending, progress: Progress, interrupt: KeyboardInterrupt) -> Fit:
    if not ending.search.climbs:
        raise interrupt
    return ending.cut_short(max(progress.interrupts.interval, LEAST_WAIT))


def explain(model: ModelFunction, *args: Any, **kwargs: Any) -> Table:
    """Return the plan that `CVI(model).run` would follow, as a printable table."""
    with working():
        return table_of(router(model, (args, kwargs))(Choices()))


def family_names(families: Families | None) -> list[tuple[str, str]]:
    """A description of `families=` that is the same in every process."""
    return sorted(
        (site, getattr(family, "__name__", type(family).__name__))
        for site, family in (families or {}).items()
    )

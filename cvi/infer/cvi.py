"""The main entry point."""

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from cvi.correct.correction import Corrector
from cvi.correct.error import ENOUGH_ESS
from cvi.correct.joint.maps import View
from cvi.correct.joint.whole import first_space, heights, is_large
from cvi.devices.compile import CHEAP
from cvi.devices.scope import working
from cvi.devices.sharded import line
from cvi.engine.passes import BatchSearch
from cvi.engine.run import ROUNDS, Search
from cvi.engine.scout import scout
from cvi.graph.check.audit import Audit
from cvi.graph.check.diagnose import diagnose, refuse_underivable
from cvi.graph.check.screen import screen
from cvi.graph.read.arguments import Arguments
from cvi.graph.read.batches import read_subsampling, refuse_escapes, subsampled_plates
from cvi.infer.conclude import Ending
from cvi.infer.interrupts import Interrupts
from cvi.infer.mesh import MakeSource, read_on_mesh
from cvi.infer.minibatch import (
    Choices,
    Route,
    choose_route,
    compile_passes,
    refuse_stream,
)
from cvi.infer.program import Program, warm_up
from cvi.infer.progress import Progress
from cvi.infer.resume import restore
from cvi.plan.choose import Groups
from cvi.plan.table import Table
from cvi.posterior.posterior import generator
from cvi.results.fit import Fit, Source

LEAST_WAIT = 0.25  # Seconds for the draws of an interrupted fit, however quick a step.
COSTLY = 3e6  # The work in one density above which starts are few.
MOST_ROUNDS = 10  # Of starts, while no two have found the best optimum.
SCOUT_WORK, SCOUTED = 2e8, (8, 2048)  # For a scan of θ, and the range of its points.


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

    model: Callable[..., Any]
    _: KW_ONLY
    families: Mapping[str, Any] | None = None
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
        rng = generator(rng_key)
        with working(), Interrupts() as interrupts:
            route, source = self._read((args, kwargs), rng)
            with Progress(interrupts, self.progress_bar) as progress:
                fit = self._fit(route(True), source, rng, progress)
                # Only where no start has an ELBO, so that there is no fit to judge.
                fit = fit or self._fit(route(False), source, rng, progress)
        assert fit
        if fit.diagnostics.verdict in ("doubtful", "bad"):
            warnings.warn(str(fit.diagnostics), stacklevel=2)
        return fit

    def _read(
        self, arguments: Arguments, rng: np.random.Generator
    ) -> tuple[Callable[[bool], Route], MakeSource]:
        model, choices = self.model, (self.families or {}, self.blocks)
        if self.mesh is None:
            return router(model, arguments, choices), partial(Source, model, arguments)
        settings: list[Any] = [rng.bit_generator.state, family_names(self.families)]
        settings += [self.blocks, self.step_size, self.max_steps, self.num_starts]
        settings += [self.correct, self.effective_draws]
        settings += jax.tree.leaves(self.init and self.init._resume)
        reading, source = read_on_mesh(
            model, arguments, line(self.mesh), self.rows, settings
        )
        # On a mesh no plate is subsampled.
        refuse_escapes(model, *arguments, subsampled_plates(model, *arguments))
        return partial(
            choose_route, model, arguments, screen(reading), (), choices
        ), source

    def _fit(
        self,
        route: Route,
        source: MakeSource,
        rng: np.random.Generator,
        progress: Progress,
    ) -> Fit | None:
        """None if the model has a density, but no start of its field has an ELBO."""
        reading, program, inputs, _, notes = route
        plan, interrupts = program.plan, progress.interrupts
        search, audit = self._search(route, rng), Audit(reading, plan.model)
        corrector = Corrector(
            plan.joint.sites, self.effective_draws, rng, progress.watch
        )
        origin = source(plan.model, inputs.data)
        ending = Ending(program, search, audit, origin, notes, corrector)
        interrupts.patient = False
        try:
            self._climb(route, search, audit, progress)
            if search.climbs:
                fit = ending.conclude(self.correct)
                most = MOST_ROUNDS * default_starts(program)
                if self._may_be_local(fit, program) and search.improve(most):
                    corrector.spent = 0.0
                    return ending.conclude(self.correct)
                return fit
        except KeyboardInterrupt:
            if not search.climbs:
                raise
            return ending.cut_short(max(interrupts.interval, LEAST_WAIT))
        fault, share = diagnose(plan.model, inputs.data, rng)
        if plan.joint.field and share < 1:
            return None
        raise ValueError(fault or NO_START.format(list(plan.model.latents)))

    def _may_be_local(self, fit: Fit, program: Program) -> bool:
        """A correction can fail because the starts agreed on a poor optimum."""
        plan = program.plan
        failed = self.correct and fit.diagnostics.ess < ENOUGH_ESS
        settled = self.num_starts or plan.unique or plan.factorised
        return failed and not settled and plan.work < COSTLY

    def _search(self, route: Route, rng: np.random.Generator) -> Search:
        _, program, inputs, minibatch, _ = route
        plan, step_size = program.plan, float(self.step_size or 1)
        one_step = plan.exact and not plan.model.params and step_size == 1
        kind: Callable[..., Search] = Search
        if minibatch:
            passes = compile_passes(minibatch.batched, plan)
            kind = partial(BatchSearch, passes=passes, batch_inputs=minibatch.inputs)
        return kind(
            program.blocks,
            program.step,
            inputs,
            rng,
            self.max_steps,
            step_size,
            one_step,
        )

    def _climb(
        self, route: Route, search: Search, audit: Audit, progress: Progress
    ) -> None:
        program, plan = route.program, route.program.plan
        starts = self.num_starts or default_starts(program)
        # Mean field is seldom trusted, so many starts would not change its verdict.
        rounds = ROUNDS if plan.factorised else MOST_ROUNDS
        most = starts if self.num_starts or plan.unique else rounds * starts
        search.report = progress.step
        try:
            if not route.minibatch:
                warm_up(program, search, audit)
            progress.interrupts.check()
            search.run(
                starts, most, partial(restore, self.init._resume if self.init else {})
            )
        except (NotImplementedError, TypeError, ValueError) as error:
            refuse_underivable(plan.model, search.inputs.data, error)
            raise
        if plan.joint.outer.size and search.climbs:
            view = View(program.maps, search.inputs, search.best.state.q)
            if not (plan.tame and is_large(view)):
                count = int(np.clip(SCOUT_WORK / first_space(view).work, *SCOUTED))
                scout(search, plan.joint, heights(view), view.is_lost, count)


NO_START = (
    "No start gave {} a finite ELBO and gradient. Check that the priors are proper, "
    "and that the model's density does not overflow to NaN where they put their mass."
)


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Table:
    """Return the plan that `CVI(model).run` would follow, as a printable table."""
    with working():
        _, program, inputs, _, notes = router(model, (args, kwargs), ({}, None))(True)
        return program.plan.table(inputs) + Table((), (), notes)


def router(
    model: Callable[..., Any], arguments: Any, choices: Choices
) -> Callable[[bool], Route]:
    """Read a model once, to be planned with a field or without."""
    plates, whole = read_subsampling(model, *arguments)
    if not whole:
        raise refuse_stream(plates[0])
    return partial(choose_route, model, arguments, screen(whole), plates, choices)


def family_names(families: Mapping[str, Any] | None) -> list[tuple[str, str]]:
    """A description of `families=` that is the same in every process."""
    return sorted(
        (site, getattr(family, "__name__", type(family).__name__))
        for site, family in (families or {}).items()
    )


def default_starts(program: Program) -> int:
    if program.plan.unique:
        return 1
    work = program.plan.work
    few = program.plan.tame or program.plan.factorised
    return 6 if work < CHEAP else 4 if work < COSTLY or not few else 2

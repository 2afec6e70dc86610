"""The main entry point."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from cvi.devices.arrays import is_traced
from cvi.devices.scope import working
from cvi.devices.sharded import line
from cvi.graph.check.screen import screen
from cvi.graph.read.arguments import Arguments, ModelFunction
from cvi.graph.read.batches import refuse_escapes, subsampled_plates
from cvi.infer.interrupts import Interrupts
from cvi.infer.mesh import MakeSource, read_on_mesh
from cvi.infer.progress import Progress
from cvi.infer.route import TRACED, choose_route
from cvi.infer.router import Router, router, table_of
from cvi.infer.run import Run
from cvi.infer.settings import Settings
from cvi.plan.choose import Choices, Groups
from cvi.plan.forms import Families
from cvi.plan.table import Table
from cvi.posterior.posterior import generator
from cvi.results.fit import Fit, Source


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
        progress_bar: Whether to show progress, in a terminal or a notebook.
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
        resume = self.init._resume if self.init else {}
        return self._run(rng_key, (args, kwargs), resume)

    def _run(
        self, rng_key: Array, arguments: Arguments, resume: Mapping[str, np.ndarray]
    ) -> Fit:
        if is_traced((rng_key, arguments)):
            raise ValueError(TRACED)
        rng, choices = generator(rng_key), Choices.of(self.families, self.blocks)
        steps = self.max_steps, float(self.step_size or 1), self.num_starts
        settings = Settings(*steps, self.correct, self.effective_draws, resume)
        with (
            working(),
            Interrupts() as interrupts,
            Progress(interrupts, self.progress_bar) as progress,
        ):
            plan, source = self._read(arguments, rng)
            fit = Run(settings, source, rng, progress).follow(plan, choices)
            progress.finish(fit.elbo, fit.diagnostics.verdict)
        if fit.diagnostics.verdict in ("doubtful", "bad"):
            warnings.warn(str(fit.diagnostics), stacklevel=3)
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

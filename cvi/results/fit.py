"""The result of a run."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from numpyro.infer import NUTS

from cvi.correct.error import EntryEss, entry_ess
from cvi.correct.verdict import Diagnostics
from cvi.devices.scope import working
from cvi.plan.table import Table
from cvi.posterior.posterior import Posterior, default_generator, generator
from cvi.results import archive, display, export, likelihood, nuts, plot
from cvi.results.axes import Axes
from cvi.results.drawn import Drawn
from cvi.results.guide import FittedGuide
from cvi.results.history import History
from cvi.results.outline import DETERMINISTIC, LATENT, requested, with_role
from cvi.results.predict import predict
from cvi.results.signature import retrace, sign, verify
from cvi.results.source import Source
from cvi.results.summary import Request, Summary, summarise
from cvi.results.vectorise import copies

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted posterior, which every method describes.

    Attributes:
        elbo: The ELBO of q, before any correction.
        log_evidence: log p(y). NaN under an improper prior, or if q was not weighed.
        log_evidence_error: Its standard error.
        converged: Whether the start that was kept met the stop rule.
        diagnostics: The verdict, with its reason and remedy.
        plan: Each latent's block and family, and each factor's method.
    """

    _posterior: Posterior
    elbo: float
    converged: bool
    diagnostics: Diagnostics
    plan: Table
    _history: History
    _source: Source
    _resume: dict[str, np.ndarray] = field(default_factory=dict)
    log_evidence: float = math.nan
    log_evidence_error: float = math.nan
    _ess: EntryEss = field(default_factory=dict)

    @property
    def elbo_trace(self) -> np.ndarray:
        """The ELBO at each step of the start that was kept."""
        return self._history.elbos[self._history.kept]

    @property
    def num_steps(self) -> int:
        """The steps of the start that was kept."""
        return len(self.elbo_trace)

    @property
    def history(self) -> "DataFrame":
        """A row for each step of each start, both counted from 1.

        The columns are `start`, `step`, `elbo`, `step_size`, `seconds` (since the run
        began; NaN if not recorded) and `kept`.
        """
        return self._history.frame()

    @property
    def guide(self) -> Callable[..., dict[str, Array]]:
        """A guide for `Predictive`, which treats new arguments as `predict` does."""
        return FittedGuide(self._posterior, self._source)

    @property
    def params(self) -> dict[str, Any]:
        """The `params` that go with `guide`: those of the model's `param` sites."""
        return copies(self._posterior.params)

    def sample(
        self,
        rng_key: Array,
        num_samples: int = 1000,
        *,
        return_sites: Iterable[str] | None = None,
    ) -> dict[str, np.ndarray]:
        """Draw the latent and deterministic sites, or only `return_sites`.

        A loaded fit leaves out the deterministic sites that need the training data.
        """
        with working():
            return self._draw(generator(rng_key), num_samples).sites(return_sites)

    def marginal(self, site: str) -> Distribution:
        """One latent's distribution, where the fit has it in closed form."""
        with working():
            for part in self._posterior.parts:
                if site in part.sites and (found := part.marginal(site)) is not None:
                    return jax.tree.map(np.array, found)
        requested(with_role(self._source.record.outline, LATENT, DETERMINISTIC), [site])
        raise ValueError(f"{site!r} has no marginal in closed form; use Fit.sample.")

    def predict(
        self,
        rng_key: Array,
        *args: Any,
        num_samples: int = 1000,
        return_sites: Iterable[str] | None = None,
        **kwargs: Any,
    ) -> dict[str, np.ndarray]:
        """Draw every site of the model called with `*args` and `**kwargs`.

        A latent that has grown keeps its leading entries and draws the rest from its
        prior given its parents. One with an entry for each observation is redrawn if
        the rows are new. Pass None for the observations that are to be predicted.
        """
        with working():
            drawn = self._draw(generator(rng_key), num_samples)
            return predict(drawn, (args, kwargs), return_sites)

    def log_likelihood(
        self, rng_key: Array, *args: Any, num_samples: int = 1000, **kwargs: Any
    ) -> dict[str, np.ndarray]:
        """Score the observations in `*args` and `**kwargs`: by site, draw and row.

        The latents are those of `sample` with the same key; new groups and new rows
        draw theirs from the prior, as in `predict`. So the log of a row's mean
        likelihood over the draws is its predictive density. A masked row gets 0, a
        scaled one is scaled, and `factor` sites are left out.
        """
        with working():
            drawn = self._draw(generator(rng_key), num_samples)
            return likelihood.score(drawn, (args, kwargs))

    def summary(
        self,
        var_names: Iterable[str] | None = None,
        *,
        prob: float = 0.9,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
    ) -> "DataFrame":
        """Each entry's mean, sd, median, equal-tailed interval and effective draws.

        `ess` counts effective draws in bulk or tails, as the correction measured them,
        up to the number that the table rests on: 20,000, or as few as 200 if the model
        is large. A row of an exact fit has that number, and a monotone function of one
        entry has that entry's. It is NaN where nothing was measured: for an uncorrected
        q, other deterministic sites, summed labels and most entries of a large site.

        Args:
            var_names: The sites to show, each in full. By default, the latent and
                deterministic sites of up to 10 entries, and longer ones while the table
                stays within 30 rows, less constant entries and mirror images.
            prob: The probability within the interval.
            coords: Labels by dimension, as for `to_arviz`.
            dims: Dimensions by site, in place of the names of plates.
        """
        return self._summarise(Request(var_names, prob, self._axes(coords, dims))).frame

    def print_summary(
        self,
        prob: float = 0.9,
        exclude_deterministic: bool | None = None,
        *,
        var_names: Iterable[str] | None = None,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Print `summary`, the sites that were too long for it, and the verdict.

        Without `var_names`, `exclude_deterministic=True` hides every deterministic
        site, and False shows up to 50 entries of each.
        """
        shown = None if exclude_deterministic is None else not exclude_deterministic
        request = Request(var_names, prob, self._axes(coords, dims), shown)
        print(display.text(self._summarise(request), repr(self)))

    def to_arviz(
        self,
        rng_key: Array | None = None,
        num_samples: int = 1000,
        *,
        log_likelihood: bool = True,
        prior: bool = False,
        prior_predictive: bool = False,
        posterior_predictive: bool = False,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        return_sites: Iterable[str] | None = None,
    ) -> export.ArvizData:
        """Export one chain of draws: a `DataTree`, or `InferenceData` before ArviZ 1.

        Args:
            rng_key: The key of the draws, which are those of `sample`; 0 by default.
            num_samples: The number of draws in each group.
            log_likelihood: Whether to add each observation's log likelihood.
            prior: Whether to add draws from the prior.
            prior_predictive: Whether to add observations drawn from the prior.
            posterior_predictive: Whether to add observations drawn from each draw.
            coords: Labels by dimension.
            dims: Dimensions by site or argument, in place of the names of plates.
            return_sites: The sites of the posterior and prior, if not all.
        """
        source = self._source
        rng = default_generator() if rng_key is None else generator(rng_key)
        asked = {
            "prior": prior,
            "prior_predictive": prior_predictive,
            "posterior_predictive": posterior_predictive,
        }
        if source.arguments is None and any(asked.values()):
            raise ValueError(
                "A loaded fit has no training data, so it exports its posterior alone. "
                "Use Fit.predict with the model's arguments for predictive draws."
            )
        with working():
            drawn = self._draw(rng, num_samples)
            groups, counted = {"posterior": drawn.sites(return_sites)}, {}
            if source.arguments is not None:
                data, counted = export.data_groups(source)
                groups |= data
                if log_likelihood:
                    groups["log_likelihood"] = likelihood.log_likelihood(drawn)
            if posterior_predictive:
                observed = list(likelihood.observations(source))
                groups["posterior_predictive"] = export.rerun(drawn, observed)
            if prior or prior_predictive:
                found = export.prior_groups(drawn, list(groups["posterior"]))
                groups |= {name: group for name, group in found.items() if asked[name]}
        attrs = {
            "inference_library": "numpyro-cvi",
            "elbo": self.elbo,
            "converged": int(self.converged),  # netCDF has no booleans.
            **vars(self.diagnostics),
        }
        return export.as_arviz(groups, counted, self._axes(coords, dims), attrs)

    def to_nuts(self, **kwargs: Any) -> NUTS:
        """A NUTS kernel that starts at a draw, with the fit's spread as its metric.

        The mass matrix is dense up to 100 unconstrained numbers, and goes on adapting
        unless the verdict is "exact" or "good". Keyword arguments go to `NUTS`.
        """
        adapt = self.diagnostics.verdict not in ("exact", "good")
        options = {"adapt_mass_matrix": adapt, **kwargs}
        return nuts.kernel(self._posterior, self._source, options)

    def plot_convergence(self) -> "Figure":
        """Plot each start's ELBO and step size, and return the matplotlib figure."""
        return plot.convergence(self._history)

    def save(self, path: str | os.PathLike) -> None:
        """Write the fit, without its training data, to one file for `cvi.load`."""
        source = self._source
        signature = source.signature
        if source.arguments is not None:
            signature = sign(source.function, source.arguments)
        params = self._posterior.params
        if params and signature and retrace(source.function, signature.arguments)[0]:
            params = {name: archive.as_saved(x) for name, x in params.items()}
        history = {k: x for k, x in self._history._asdict().items() if x is not None}
        content = {
            "posterior": replace(self._posterior, params=params),
            "elbo": float(self.elbo),
            "converged": bool(self.converged),
            "diagnostics": self.diagnostics,
            "plan": self.plan,
            "history": history,
            "record": source.record,
            "signature": signature,
            "resume": self._resume,
            "evidence": (self.log_evidence, self.log_evidence_error),
            "ess": self._ess,
        }
        archive.write(path, content)

    def __repr__(self) -> str:
        return f"{self._headline()}\n{self.diagnostics}"

    def _repr_html_(self) -> str:
        summary = self._summarise(Request(None, 0.9, self._axes(None, None)))
        return display.page(summary, self._headline(), str(self.diagnostics))

    def _headline(self) -> str:
        state = "converged" if self.converged else "not converged"
        steps = f"{self.num_steps} step" + "s" * (self.num_steps != 1)
        return f"CVI fit: ELBO {self.elbo:.2f}, {state} after {steps}."

    def _draw(self, rng: np.random.Generator, n: int) -> Drawn:
        return Drawn.of(self._posterior, self._source, rng, n)

    def _axes(self, coords: Mapping | None, dims: Mapping | None) -> Axes:
        return Axes(self._source.record.outline, coords or {}, dims or {})

    def _summarise(self, request: Request) -> Summary:
        ess = self._ess
        if self.diagnostics.verdict == "exact":
            ess = entry_ess([], self._source.record.outline)
        with working():
            return summarise(self._posterior, self._source, ess, request)


def load(
    path: str | os.PathLike,
    model: Callable[..., Any],
    *,
    families: Iterable[archive.AnyFamily] | Mapping[str, archive.AnyFamily] = (),
) -> Fit:
    """Read a fit that `Fit.save` wrote.

    Args:
        path: The file.
        model: The model that was fitted. One with other sites is refused.
        families: Any user-defined families in the fit, as a list or as given to `CVI`.
    """
    custom = families.values() if isinstance(families, Mapping) else families
    saved, graph, data = archive.read(path, custom), None, []
    if signature := saved["signature"]:
        verify(model, signature)
        graph, data = retrace(model, signature.arguments)
    else:
        warnings.warn(
            "The fit's model cannot be traced without its training arguments, so "
            "nothing checks that this is the same model.",
            stacklevel=2,
        )
    params = saved["posterior"].params
    for name, x in params.items():
        if isinstance(x, archive.Leaves) and graph:
            containers = jax.tree.structure(graph.params[name].nodes)
            params[name] = containers.unflatten(x.arrays)
    return Fit(
        saved["posterior"],
        saved["elbo"],
        saved["converged"],
        saved["diagnostics"],
        saved["plan"],
        History(**saved["history"]),
        Source(model, None, graph, data, saved["record"], signature),
        saved["resume"],
        *saved.get("evidence", known_evidence(saved)),
        _ess=saved.get("ess", {}),
    )


def known_evidence(saved: Mapping[str, Any]) -> tuple[float, ...]:
    """Format version 1 has none, but the ELBO of an exact fit is its evidence."""
    return (saved["elbo"], 0.0) if saved["diagnostics"].verdict == "exact" else ()

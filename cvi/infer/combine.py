"""One fit from those of independent sub-models."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cvi.correct.verdict import Diagnostics, names, severity
from cvi.graph.model import Model
from cvi.plan.table import Table
from cvi.posterior.posterior import Posterior
from cvi.results.fit import Fit, History, Source


def combine(whole: Model, fits: Mapping[Model, Fit], source: Source) -> Fit:
    each = list(fits.values())
    return Fit(
        Posterior(tuple(part for x in each for part in x._posterior.parts), {}),
        sum(x.elbo for x in each),
        all(x.converged for x in each),
        joint_verdict({tuple(m.latents): x.diagnostics for m, x in fits.items()}),
        joint_table(whole, {model: x.plan for model, x in fits.items()}),
        joint_history([kept_course(x._history) for x in each]),
        source,
        {prefix(m) + k: v for m, x in fits.items() for k, v in x._resume.items()},
        sum(x.log_evidence for x in each),
        float(np.linalg.norm([x.log_evidence_error for x in each])),
        {site: ess for x in each for site, ess in x._ess.items()},
    )


def joint_verdict(verdicts: Mapping[tuple[str, ...], Diagnostics]) -> Diagnostics:
    """The worst, with each sub-model's own after its latents' names."""
    ranked = sorted(verdicts.items(), key=lambda pair: -severity(pair[1]))
    worst = ranked[0][1]
    sentences = [f"The model is {len(ranked)} independent sub-models, judged apart."]
    for sites, x in ranked:
        spared = severity(x) < severity(worst) and x.verdict in ("exact", "good")
        trust = " and may be trusted" * (spared and worst.verdict != "good")
        sentences.append(f"That of {names(sites)} is {x.verdict}{trust}: {x.reason}")
    return Diagnostics(
        worst.verdict,
        " ".join(sentences),
        worst.remedy,
        max(x.pareto_k for x in verdicts.values()),
        min(x.ess for x in verdicts.values()),
    )


def joint_table(whole: Model, tables: Mapping[Model, Table]) -> Table:
    sets = "; ".join(names(list(model.latents)) for model in tables)
    note = Table((), (), (f"These sub-models are fitted and judged apart: {sets}.",))
    return sum(tables.values(), note).of(whole)


def kept_course(history: History) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    elbos, rates, kept, seconds = history
    assert seconds
    return elbos[kept], rates[kept], seconds[kept]


def joint_history(climbs: Sequence[tuple[Any, Any, Any]]) -> History:
    """From the courses of independent climbs, each staying where it ended."""
    steps = max(len(x[0]) for x in climbs)
    padded = [np.array(x)[:, np.minimum(range(steps), len(x[0]) - 1)] for x in climbs]
    elbos, rates, seconds = np.swapaxes(padded, 0, 1)
    return History([elbos.sum(axis=0)], [rates.min(axis=0)], 0, [seconds.max(axis=0)])


def prefix(model: Model) -> str:
    """Keeps apart the saved blocks of different sub-models."""
    return f"{next(iter(model.latents))}: "


def resuming(saved: Mapping[str, np.ndarray], model: Model) -> dict[str, np.ndarray]:
    """The q from which this sub-model goes on."""
    return {key.removeprefix(prefix(model)): x for key, x in saved.items()}

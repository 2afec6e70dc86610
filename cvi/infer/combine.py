"""One fit from those of independent sub-models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cvi.correct.verdict import Diagnostics, names, severity
from cvi.graph.model import Model
from cvi.plan.table import Table
from cvi.posterior.posterior import Posterior
from cvi.results.fit import Fit, History, Source


def combine(whole: Model, fits: Mapping[Model, Fit], source: Source) -> Fit:
    each = list(fits.values())
    kept = [(x.elbo_trace, x._history.rates[x._history.kept]) for x in each]
    return Fit(
        Posterior(tuple(part for x in each for part in x._posterior.parts), {}),
        sum(x.elbo for x in each),
        all(x.converged for x in each),
        joint_verdict({tuple(m.latents): x.diagnostics for m, x in fits.items()}),
        joint_table(whole, {model: x.plan for model, x in fits.items()}),
        joint_history(kept),
        source,
        {prefix(m) + k: v for m, x in fits.items() for k, v in x._resume.items()},
        sum(x.log_evidence for x in each),
        float(np.linalg.norm([x.log_evidence_error for x in each])),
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
    return sum(tables.values(), note).ordered(list(whole.factors))


def joint_history(climbs: Sequence[tuple[Any, Any]]) -> History:
    """From the ELBOs and rates of independent climbs, each staying where it ended."""
    steps = max(len(elbos) for elbos, _ in climbs)
    last = (np.minimum(np.arange(steps), len(elbos) - 1) for elbos, _ in climbs)
    both = np.array([np.array(x)[:, at] for x, at in zip(climbs, last, strict=True)])
    return History([both[:, 0].sum(axis=0)], [both[:, 1].min(axis=0)], 0)


def prefix(model: Model) -> str:
    """Keeps apart the saved blocks of different sub-models."""
    return f"{next(iter(model.latents))}: "


def resuming(fit: Fit, model: Model) -> Fit:
    """A fit from which this sub-model goes on."""
    saved = {key.removeprefix(prefix(model)): x for key, x in fit._resume.items()}
    return replace(fit, _resume=saved)

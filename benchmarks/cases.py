"""What is fitted: the suite, posteriordb, the paper's table and the large workloads."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array

from models.grade import Draws
from models.large import LARGE
from models.paper import PAPER, Row, logistic
from models.posteriordb import EXTRA, SUITE

Data = dict[str, Any]

# What one NUTS chain of 1,000 + 1,000 needed at scale 1; `chain` had still not mixed.
NUTS_GRADIENTS = {"logistic": 55_182, "glmm": 118_737, "chain": 1_943_308}
NUTS_GRADIENTS |= {"crossed": 91_186, "spatial": 127_939}
NUTS_GRADIENTS |= {"items": 70_955, "genes": 70_222, "regimes": 15_655}
LARGE_DRAWS = 200
JITTER = 1e-6


@dataclass(frozen=True)
class Case:
    """A model and its data.

    Attributes:
        load: Returns the model's keyword arguments.
        score: Gives figures of accuracy from draws, in place of a reference's grade.
        funnels: Sites that a reference run must non-centre.
        nuts_gradients: If known, NUTS is not run: its time is this many gradients.
        references: The folder that holds its reference, if it has one of its own.
        repeated: Whether compiled runs are timed too. The long cases go without.
    """

    model: Callable[..., None]
    load: Callable[[], Data]
    group: str = "own"
    num_draws: int = 4000
    score: Callable[[Draws], dict[str, float]] | None = None
    funnels: tuple[str, ...] = ()
    nuts_gradients: int | None = None
    references: Path | None = None
    repeated: bool = True


def posteriordb_cases(checkout: Path) -> dict[str, Case]:
    return {
        name: Case(p.model, partial(p.load, checkout), group, funnels=p.funnels)
        for group, posteriors in (("suite", SUITE), ("extra", EXTRA))
        for name, p in posteriors.items()
    }


def suite_cases(folder: Path) -> dict[str, Case]:
    """The groups of the accuracy command's suite that have data and a reference."""
    sys.path.insert(0, str(folder.resolve()))
    return {
        name: Case(
            case.model,
            case.load,
            group,
            references=case.reference_dir,
            repeated=group == "cases",
        )
        for group in ("cases", "frontier", "applied")
        for name, case in importlib.import_module(group).CASES.items()
    }


def paper_cases(folder: Path) -> dict[str, Case]:
    def score(row: Row, draws: Draws) -> dict[str, float]:
        return {"test log-loss": row.test_log_loss(folder, draws["w"])}

    return {
        name: Case(
            logistic, partial(row.load, folder), "paper", score=partial(score, row)
        )
        for name, row in PAPER.items()
    }


def large_case(name: str, scale: float) -> Case:
    model, simulate = LARGE[name]

    def score(draws: Draws) -> dict[str, float]:
        inside = [
            np.ravel(
                abs(draws[site].mean(axis=0) - truth) < 2 * draws[site].std(axis=0)
            )
            for site, truth in simulate(0, scale)[1].items()
        ]
        return {"truth within 2 sd": float(np.concatenate(inside).mean())}

    gradients = NUTS_GRADIENTS[name] if scale == 1 else None
    return Case(
        model,
        lambda: simulate(0, scale)[0],
        "large",
        LARGE_DRAWS,
        score,
        nuts_gradients=gradients,
        repeated=False,
    )


def large_cases(scales: list[float]) -> dict[str, Case]:
    return {
        name if scale == 1 else f"{name}@{scale:g}": large_case(name, scale)
        for name in LARGE
        for scale in scales
    }


def split(data: Data) -> tuple[Data, Data]:
    """Separate the arrays from the sizes and other constants."""
    arrays = {k: v for k, v in data.items() if isinstance(v, np.ndarray | Array)}
    return arrays, {k: v for k, v in data.items() if k not in arrays}


def renew(data: Data, seed: int) -> Data:
    """New arrays of equal shape and difficulty: fractions move in the 6th digit."""
    rng = np.random.default_rng(seed)

    def moved(x: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f" or np.all(x == x.round()):
            return x.copy()
        return np.asarray(x * (1 + JITTER * rng.normal(size=x.shape)), x.dtype)

    return {k: moved(v) if isinstance(v, np.ndarray) else v for k, v in data.items()}

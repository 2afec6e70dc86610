"""How one seed of each kind of case is run and judged."""

import hashlib
import importlib
import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import astuple
from functools import cache, partial
from pathlib import Path
from unittest import SkipTest

import jax
import numpy as np

import cvi
from benchmarks import store
from benchmarks.accuracy.outcomes import TRUSTED, Result, outcome_of
from models import hard, truth
from models.grade import Draws, Grade, grade
from models.truth import Data, Model, Moments, Truth

DRAWS, LARGE_DRAWS = 4000, 1000
TAIL = 0.001  # The chance that a right posterior puts a simulated site beyond a bound.
SMOOTH = {"spatial"}  # Simulated smoother than the model, so its errors may be small.

Fitted = tuple[cvi.Fit, Grade]


def judged(attempt: Callable[[], Fitted]) -> Result:
    """Run a fit, which must warn if it is not to be trusted."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit, error = attempt()
    verdict, reason = fit.diagnostics.verdict, fit.diagnostics.reason
    if verdict not in TRUSTED and not any(reason in str(w.message) for w in caught):
        raise AssertionError(f"The verdict {verdict!r} came with no warning.")
    return Result(outcome_of(verdict, error), reason, verdict, astuple(error))


def fit_and_grade(
    model: Model,
    data: Data,
    error: Callable[[Draws], Grade],
    seed: int,
    count: int = DRAWS,
) -> Result:
    def attempt() -> Fitted:
        fit = cvi.CVI(model, progress_bar=False).run(jax.random.key(seed), **data)
        draws = fit.sample(jax.random.key(100 + seed), count)
        if broken := [site for site, x in draws.items() if not np.isfinite(x).all()]:
            raise AssertionError(f"The draws of {broken} are not finite.")
        return fit, error(draws)

    return judged(attempt)


def referenced(module: str, name: str, seed: int) -> Result:
    case = importlib.import_module(module).CASES[name]
    reference = json.loads((case.reference_dir / f"{name}.json").read_text())
    return fit_and_grade(case.model, case.load(), partial(grade, reference), seed)


@cache
def solved(name: str, folder: Path) -> Truth:
    """A hard case's answer, which may take a long NUTS run, kept for its source."""
    source = b"".join(Path(str(m.__file__)).read_bytes() for m in (hard, truth))
    path = folder / f"{name}-{hashlib.sha256(source).hexdigest()[:16]}.json"
    if not path.exists():
        store.write(path, jax.tree.map(lambda x: x.tolist(), hard.CASES[name].truth()))
    return {site: Moments(*map(np.array, x)) for site, x in store.read(path).items()}


def hard_case(folder: Path, name: str, seed: int) -> Result:
    case = hard.CASES[name]
    error = partial(case.error, solved(name, folder))
    return fit_and_grade(case.model, case.load(), error, seed)


def calibration(values: Mapping[str, np.ndarray], smooth: bool, draws: Draws) -> Grade:
    """Grade draws by the simulated values, which should pass for one more draw.

    A site's distance is its root-mean-square z-score. The draws' own distances give its
    law, whatever the skew and correlation. The ratios say by what factor the sds must
    be off for the simulated value's distance to lie within that law's tails.
    """
    narrowest = widest = 1.0
    for site, value in values.items():
        x = draws[site].reshape(len(draws[site]), -1)
        z = (np.vstack([np.ravel(value), x]) - x.mean(0)) / x.std(0)
        distance, *others = np.sqrt(np.mean(z**2, axis=1))
        low, high = np.quantile(others, [TAIL, 1 - TAIL]) / distance
        narrowest, widest = np.minimum(narrowest, high), np.maximum(widest, low)
    return Grade(0.0, float(narrowest), 1.0 if smooth else float(widest))


def simulated(name: str, seed: int) -> Result:
    model, simulate = importlib.import_module("large").LARGE[name]
    data, values = simulate()
    error = partial(calibration, values, name in SMOOTH)
    return fit_and_grade(model, data, error, seed, LARGE_DRAWS)


def misleading(name: str, seed: int) -> Result:
    def attempt() -> Fitted:
        fit, draws, moments = importlib.import_module("misleading").TRIALS[name](seed)
        return fit, truth.error({name: Moments(*moments)}, {name: draws})

    try:
        return judged(attempt)
    except ValueError as refusal:
        return Result("flagged", f"Refused: {refusal}")


def fault(name: str, seed: int) -> Result:
    try:
        importlib.import_module("faults").FAULTS[name]()
    except SkipTest as reason:
        return Result("skipped", str(reason))
    return Result("pass")


def marked_tests(path: Path, seed: int) -> Result:
    import pytest

    status = pytest.main([str(path), "-m", "accuracy", "-q", "--durations=10"])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        return Result("pass", "It has no test of this tier.")
    if status == pytest.ExitCode.OK:
        return Result("pass")
    return Result("failed", f"See its log, or run `pytest -m accuracy {path}`.")

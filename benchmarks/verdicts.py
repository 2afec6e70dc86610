"""Compare each fit's verdict with its true error, on hard models and on posteriordb.

    python -m benchmarks.verdicts [CASE ...] [--posteriordb PATH --references PATH]

The exit status is 1 if a wrong fit is called "exact" or "good", or if fewer than 80% of
the fits of reference grade are.
"""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from tabulate import tabulate

import cvi
from models import hard, posteriordb
from models.grade import Draws, Grade, grade
from models.truth import Data, Model, Moments, Truth, is_wrong

DRAWS = 4000
TRUSTED_SHARE = 0.8


class Problem(NamedTuple):
    name: str
    model: Model
    data: Data
    grade: Callable[[Draws], Grade]


class Result(NamedTuple):
    case: str
    verdict: str
    pareto_k: float
    error: Grade

    @property
    def trusted(self) -> bool:
        return self.verdict in ("exact", "good")

    @property
    def grade(self) -> str:
        if is_wrong(self.error):
            return "**WRONG, TRUSTED**" if self.trusted else "wrong"
        return "reference" if self.error.reference_grade else "near"


def cached_truth(case: hard.Case, folder: Path) -> Truth:
    path = folder / f"{case.name}.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(case.truth(), default=lambda x: x.tolist()))
    sites = json.loads(path.read_text())
    return {site: Moments(*map(np.array, moments)) for site, moments in sites.items()}


def problems(options: argparse.Namespace) -> Iterator[Problem]:
    for name in options.cases:
        if case := hard.CASES.get(name):
            truth = cached_truth(case, options.output)
            yield Problem(name, case.model, case.load(), partial(case.error, truth))
        else:
            posterior = posteriordb.SUITE[name]
            reference = json.loads((options.references / f"{name}.json").read_text())
            data = posterior.load(options.posteriordb)
            yield Problem(name, posterior.model, data, partial(grade, reference))


def run(problem: Problem, seed: int) -> Result:
    """Fit and grade one problem, and log the outcome to stderr."""
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        method = cvi.CVI(problem.model, progress_bar=False)
        fit = method.run(jax.random.key(seed), **problem.data)
    error = problem.grade(fit.sample(jax.random.key(100 + seed), DRAWS))
    found = fit.diagnostics
    result = Result(problem.name, found.verdict, found.pareto_k, error)
    print(
        f"{problem.name} seed {seed}: {result.grade} "
        f"({error.shift:.2f} sd, {error.narrowest:.2f} to {error.widest:.2f}), "
        f"{time.perf_counter() - start:.1f} s, {found.verdict}. {found.reason}",
        file=sys.stderr,
    )
    return result


def table(results: list[Result]) -> str:
    """One row for each case: each seed's verdict and grade, and the worst errors."""
    rows = []
    for case in dict.fromkeys(result.case for result in results):
        fits = [result for result in results if result.case == case]
        shifts, narrowest, widest = np.transpose([astuple(fit.error) for fit in fits])
        rows.append(
            {
                "case": case,
                "verdicts": ", ".join(fit.verdict for fit in fits),
                "grades": ", ".join(fit.grade for fit in fits),
                "mean error (sd)": shifts.max(),
                "least sd ratio": narrowest.min(),
                "greatest sd ratio": widest.max(),
                "Pareto k": max(fit.pareto_k for fit in fits),
            }
        )
    return tabulate(rows, "keys", tablefmt="pipe", floatfmt=".2f")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help="by default, all of them")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--output", type=Path, default=Path("build/verdicts"), help="keeps the answers"
    )
    parser.add_argument("--posteriordb", type=Path, help="a checkout; adds its cases")
    parser.add_argument("--references", type=Path, help="their folder of <case>.json")
    options = parser.parse_args()
    if bool(options.posteriordb) != bool(options.references):
        parser.error("--posteriordb and --references go together")
    known = [*hard.CASES, *(posteriordb.SUITE if options.posteriordb else ())]
    if unknown := [name for name in options.cases if name not in known]:
        parser.error(f"unknown cases {unknown}; choose among {known}")
    options.cases = options.cases or known
    return options


def main() -> int:
    options, results = parse(), []
    for problem in problems(options):
        results += [run(problem, seed) for seed in range(options.seeds)]
        jax.clear_caches()
    wrong = [result.trusted for result in results if is_wrong(result.error)]
    right = [result.trusted for result in results if result.error.reference_grade]
    print(table(results))
    print(f'\n"Exact" or "good" on {sum(wrong)} of the {len(wrong)} wrong fits,')
    print(f"and on {sum(right)} of the {len(right)} fits of reference grade.")
    return int(any(wrong) or sum(right) < TRUSTED_SHARE * len(right))


if __name__ == "__main__":
    sys.exit(main())

"""Compare many models, and tally the outcomes."""

import gc
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import jax

from models.generated.check_results import check_fit
from models.generated.compare import (
    AGREES,
    CRASHED,
    ILLEGAL,
    MISMATCH,
    Outcome,
    compare,
    usual_checks,
)
from models.generated.generate import Case, generate

KEPT = 500  # Models whose traces and programs JAX may cache at once.
FIT_WEIGHT = 20  # The models that a fit counts for in that.
SHOWN = 6  # Seeds for each cause.


def sweep(first: int, count: int, fit_every: int = 0) -> Iterator[tuple[Case, Outcome]]:
    """Go through the seeds until `count` models have been legal."""
    seeds, cached = itertools.count(first), 0
    while count:
        seed = next(seeds)
        fitted = bool(fit_every) and seed % fit_every == 0
        case = generate(seed)
        outcome = compare(case, usual_checks(seed) + [check_fit] * fitted)
        yield case, outcome
        count -= outcome.kind != ILLEGAL
        cached += 1 + FIT_WEIGHT * fitted
        if cached >= KEPT:
            cached = 0
            jax.clear_caches()
            gc.collect()


def account(case: Case, outcome: Outcome) -> str:
    """An outcome, above a script that defines its model."""
    kind, stage, message = outcome
    return f"# Seed {case.seed}, {kind} in '{stage}': {message}\n{case}\n"


def report(results: Iterable[tuple[Case, Outcome]]) -> int:
    """Print each mismatch, each kind of crash and a tally; return 1 on a mismatch."""
    kinds, seeds, start = Counter(), defaultdict(list), time.process_time()
    for case, outcome in results:
        kinds[outcome.kind] += 1
        if outcome.kind == AGREES:
            continue
        alike = seeds[outcome.kind, outcome.stage, outcome.cause]
        alike.append(case.seed)
        if outcome.kind == MISMATCH or (outcome.kind == CRASHED and len(alike) == 1):
            print(account(case, outcome), flush=True)
    for (kind, stage, cause), found in sorted(seeds.items()):
        print(f"{len(found):5} {kind} in '{stage}': {cause} Seeds: {found[:SHOWN]}")
    each = (time.process_time() - start) / max(kinds.total(), 1)
    tally = ", ".join(f"{number} {kind}" for kind, number in kinds.most_common())
    print(f"{tally}; {each:.2f} s of CPU for each.")
    return int(kinds[MISMATCH] > 0)

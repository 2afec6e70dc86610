"""How many starts a plan gets, by the work of its density."""

from cvi.engine.search import ROUNDS
from cvi.plan.choose import Plan

# The work in one density below which a start is free, and above which it takes seconds.
FREE, COSTLY = 1e5, 3e6
MOST_ROUNDS = 10  # Of starts, while no two have found the best optimum.
ESTIMATES = 25  # Of one block in one start, as a rule.


def count_starts(
    plan: Plan, asked: int | None, factoring: float = 0
) -> tuple[int, int]:
    """How many starts to run, and the most if no two find the best optimum.

    `factoring` is the work that the host's factorisation adds to each density.
    """
    if asked or plan.unique:
        return asked or 1, asked or 1
    # Singular vectors lead every start the same way, and no two would end quite alike.
    if plan.spectral:
        return 1, 1
    few, work = plan.tame or plan.factorised, plan.work + factoring
    starts = 6 if work < FREE else 4 if work < COSTLY * (1 if few else 5) else 2
    # Mean field is seldom trusted, so many starts would not change its verdict.
    return starts, starts * (ROUNDS if plan.factorised else MOST_ROUNDS)


def count_estimates(plan: Plan) -> float:
    """Of one block in a search. A solver's own loop makes each count as many."""
    return ESTIMATES * count_starts(plan, None)[0] * (1 if plan.bounded else 100)

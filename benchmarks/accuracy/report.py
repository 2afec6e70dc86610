"""Tables of results, in Markdown."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from tabulate import tabulate

from benchmarks.accuracy.outcomes import GRADES, OUTCOMES, Result
from cvi.correct.verdict import VERDICTS

Results = Mapping[str, Sequence[Result]]  # By "group/case".


def by_seed(words: Iterable[str]) -> str:
    """One word where all seeds agree."""
    words = list(words)
    return words[0] if len(set(words)) == 1 else ", ".join(words)


def note(results: Sequence[Result]) -> str:
    """What the first miss says."""
    misses = [result.note for result in results if result.outcome != "pass"]
    return textwrap.shorten(misses[0], 80) if misses else ""


def line(results: Sequence[Result]) -> str:
    outcomes = by_seed(result.outcome for result in results)
    return f"{outcomes} ({sum(r.seconds for r in results):.0f} s) {note(results)}"


def of_cases(cases: Results) -> str:
    """Each seed's outcome, verdict and grade, and the worst errors over the seeds."""
    rows = []
    for name, results in cases.items():
        row = {"case": name}
        for field in ("outcome", "verdict", "grade"):
            row[field] = by_seed(getattr(result, field) for result in results)
        row |= {"mean error (sd)": "", "sd ratios": "", "note": note(results)}
        if errors := [result.errors for result in results if result.errors]:
            shift, narrowest, widest = np.transpose(errors)
            row["mean error (sd)"] = f"{shift.max():.2f}"
            row["sd ratios"] = f"{narrowest.min():.2f}–{widest.max():.2f}"
        rows.append(row)
    return tabulate(rows, "keys", "github", disable_numparse=True)


def of_verdicts(cases: Results) -> str:
    """How many fits of each grade got each verdict."""
    counts = Counter((r.grade, r.verdict) for rs in cases.values() for r in rs)
    rows = [[grade, *(counts[grade, v] for v in VERDICTS)] for grade in GRADES]
    return tabulate(rows, ["the fit is", *VERDICTS], "github")


def of_groups(cases: Results) -> str:
    """How many runs of each group had each outcome."""
    groups: dict[str, list[Result]] = {}
    for name, results in cases.items():
        groups.setdefault(name.partition("/")[0], []).extend(results)
    rows = [
        [
            group,
            *(sum(r.outcome == outcome for r in results) for outcome in OUTCOMES),
            sum(r.seconds for r in results) / 60,
        ]
        for group, results in groups.items()
    ]
    return tabulate(rows, ["group", *OUTCOMES, "CPU minutes"], "github", floatfmt=".1f")

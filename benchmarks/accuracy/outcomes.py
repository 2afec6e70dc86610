"""What one fit came to, and whether the list of known misses allows it."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from models.grade import Grade
from models.truth import is_wrong

KNOWN_MISSES = Path(__file__).with_name("known_misses.toml")
TRUSTED = ("exact", "good")
GRADES = ("reference", "near", "wrong")

# Each kind of miss, with the outcomes that a case listed under it may have.
ALLOWS = {
    "unsure": {"unsure"},
    "flagged": {"unsure", "flagged"},
    "failed": {"unsure", "flagged", "failed"},
    "near": {"unsure", "flagged", "near"},
    "wrong": {"unsure", "flagged", "near", "wrong"},
}
OUTCOMES = ("pass", *ALLOWS, "skipped")

Known = Mapping[str, set[str]]


@dataclass(frozen=True)
class Result:
    """One seed of one case. Only a fit has a verdict, and errors as in `Grade`."""

    outcome: str
    note: str = ""
    verdict: str = ""
    errors: Sequence[float] = ()
    seconds: float = 0.0
    source: str = ""  # The digest of the code that gave it.

    @property
    def grade(self) -> str:
        return name_of(Grade(*self.errors)) if self.errors else ""


def name_of(error: Grade) -> str:
    if error.reference_grade:
        return "reference"
    return "wrong" if is_wrong(error) else "near"


def outcome_of(verdict: str, error: Grade) -> str:
    """A fit passes only if it is of reference grade and trusted."""
    if verdict in TRUSTED:
        return "pass" if error.reference_grade else name_of(error)
    return "unsure" if error.reference_grade else "flagged"


def read_known(path: Path = KNOWN_MISSES) -> Known:
    """The outcomes that are allowed to each listed case."""
    known: dict[str, set[str]] = {}
    for kind, cases in tomllib.loads(path.read_text()).items():
        for case in cases:
            known.setdefault(case, set()).update(ALLOWS[kind])
    return known


def objection(results: Sequence[Result], allowed: set[str], whole: bool) -> str:
    """Why a case fails the command, if it does; `whole` if all of its seeds ran."""
    outcomes = {result.outcome for result in results}
    if new := outcomes - allowed - {"pass", "skipped"}:
        kind = "worse than listed" if allowed else "a new miss"
        return f"{kind}: {', '.join(sorted(new))}"
    if allowed and whole and outcomes == {"pass"}:
        return f"passes now: remove it from {KNOWN_MISSES.name}"
    return ""

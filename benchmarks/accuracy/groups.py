"""The cases, in the order in which they run, with their seeds and time limits."""

import hashlib
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy import trials
from benchmarks.accuracy.outcomes import Result
from models import hard

ROOT = Path(__file__).resolve().parents[2]
FIT_SOURCES = ("cvi/**/*.py", "models/*.py", "benchmarks/accuracy/trials.py")
TEST_SOURCES = ("tests/**/*.py", "benchmarks/**/*.py", "examples/*.py", "docs/**/*.md")


class Group(NamedTuple):
    seeds: int  # Zero if its cases take none.
    seconds: int  # Of CPU time, for one seed.


GROUPS = {
    "cases": Group(5, 240),
    "misleading": Group(3, 120),
    "faults": Group(0, 120),
    "applied": Group(1, 120),
    "frontier": Group(1, 120),
    "large": Group(1, 90),
    "hard": Group(3, 240),
    "tests": Group(0, 1800),
}

# The suite's modules: the table of cases in each, and the trial that takes one.
SUITE: dict[str, tuple[str, Callable[[str, int], Result]]] = {
    "cases": ("CASES", partial(trials.referenced, "cases")),
    "misleading": ("TRIALS", trials.misleading),
    "faults": ("FAULTS", trials.fault),
    "applied": ("CASES", partial(trials.referenced, "applied")),
    "frontier": ("CASES", partial(trials.referenced, "frontier")),
    "large": ("LARGE", trials.simulated),
}


class Case(NamedTuple):
    group: str
    name: str
    trial: Callable[[int], Result]  # Of a seed. A worker gets it by pickle.
    source: str

    def __str__(self) -> str:
        return f"{self.group}/{self.name}"


def files(folder: Path, *patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def digest(paths: Iterable[Path]) -> str:
    """Of these files, and of the versions that run them."""
    versions = sys.version, *map(version, ("jaxlib", "numpy", "numpyro", "scipy"))
    contents = b"\0".join(path.read_bytes() for path in paths)
    return hashlib.sha256(repr(versions).encode() + contents).hexdigest()[:16]


def catalogue(suite: Path, out: Path) -> Iterator[Case]:
    """Every case; the suite's groups only if its folder exists."""
    library = files(ROOT, *FIT_SOURCES)
    if suite.is_dir():
        sys.path.insert(0, str(suite))
        source = digest(library + files(suite, "**/*.py", "**/*.json"))
        for group, (table, trial) in SUITE.items():
            for name in getattr(importlib.import_module(group), table):
                yield Case(group, name, partial(trial, name), source)
    source = digest(library)
    for name in hard.CASES:
        yield Case("hard", name, partial(trials.hard_case, out / "truth", name), source)
    source = digest(library + files(ROOT, *TEST_SOURCES))
    for path in files(ROOT, "tests/**/test_*.py"):
        name = path.relative_to(ROOT / "tests").with_suffix("").as_posix()
        yield Case("tests", name, partial(trials.marked_tests, path), source)

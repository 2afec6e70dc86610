"""The command line, which the worker processes read too."""

import argparse
import runpy
from pathlib import Path

from benchmarks.cases import (
    Case,
    large_cases,
    paper_cases,
    posteriordb_cases,
    suite_cases,
)
from benchmarks.methods import METHODS, Method

DESCRIPTION = """Time and grade methods on cases, in fresh processes and in float64.

The cold clock starts after imports and data loading, and covers compilation and the
draws. Results of the same settings in the output folder are kept, so a second command
resumes; after a change to the code, pass --redo.
"""
EPILOG = """your own model or method, as --plugin mine.py --cases own:

    from benchmarks.cases import Case
    from benchmarks.methods import Method

    CASES = {"mine": Case(model, lambda: {"x": x, "y": y})}
    METHODS = {"mine": Method(lambda case, key, data: {"draws": fit(case.model, data)})}
"""


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        "python -m benchmarks",
        description=DESCRIPTION,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = result.add_argument
    add("--out", type=Path, default=Path("build/benchmarks"), help="output folder")
    add("--suite", type=Path, help="for the groups cases, frontier and applied")
    add("--posteriordb", type=Path, help="a checkout, for the groups suite and extra")
    add("--references", type=Path, help="a folder of <case>.json; else long NUTS runs")
    add("--paper", type=Path, help="a folder of the paper's data, for the group paper")
    add("--plugin", type=Path, help="a Python file that defines CASES or METHODS")
    add("--cases", nargs="+", help="names or groups, as above, and large and own")
    add("--methods", nargs="+", help=f"of {', '.join(METHODS)}; by default all")
    add("--baseline", default="nuts", help="the method that speed-ups refer to")
    add("--scale", nargs="+", type=float, default=[1], help="sizes of the group large")
    add("--seed", type=int, default=0)
    add("--repeats", type=int, default=3, help="compiled runs of the short cases")
    add("--timeout", type=float, default=600, help="seconds for each process")
    add("--memory", type=float, default=8, help="GB for each process")
    add("--redo", action="store_true", help="measure the chosen pairs again")
    return result


def catalogue(options: argparse.Namespace) -> tuple[dict[str, Case], dict[str, Method]]:
    """Every case and method that the given paths make available."""
    plugin = runpy.run_path(str(options.plugin)) if options.plugin else {}
    cases = {
        **(posteriordb_cases(options.posteriordb) if options.posteriordb else {}),
        **(suite_cases(options.suite) if options.suite else {}),
        **(paper_cases(options.paper) if options.paper else {}),
        **large_cases(options.scale),
        **plugin.get("CASES", {}),
    }
    return cases, METHODS | plugin.get("METHODS", {})

"""Fit every model with a known answer, and run the tests marked `accuracy`.

A fit passes if it is of reference grade and trusted. The exit status is 1 on a miss
that known_misses.toml does not allow, or if a case listed there now passes. Results are
kept, and a later run on the same source goes on from them.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.accuracy import jobs, report
from benchmarks.accuracy.groups import GROUPS, ROOT, Case, catalogue
from benchmarks.accuracy.jobs import Job
from benchmarks.accuracy.outcomes import KNOWN_MISSES, Known, objection, read_known


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", None, __doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"cases, patterns or groups: {', '.join(GROUPS)}")
    add("--seeds", type=int, nargs="+", help="in place of each group's own")
    add("-j", "--jobs", type=int, default=2, help="cases to run side by side")
    add("--seconds", type=int, help="CPU time for one seed, in place of its group's")
    add("--memory", type=float, default=5, help="GB for one job")
    add("--redo", action="store_true", help="drop the results that were kept")
    add("--stale", action="store_true", help="accept results from an earlier source")
    add("--all", action="store_true", help="also list the cases that pass")
    add("--suite", type=Path, default=ROOT.parent / "shared" / "suite")
    add("--out", type=Path, default=ROOT / "build" / "accuracy")
    return parser


def matches(case: Case, pattern: str) -> bool:
    return any(fnmatchcase(x, pattern) for x in (case.group, case.name, str(case)))


def own_seeds(case: Case) -> range:
    return range(GROUPS[case.group].seeds or 1)


def prepare(case: Case, options: argparse.Namespace) -> Job:
    """A case's job, less any kept results that may not be used."""
    group = GROUPS[case.group]
    seeds = options.seeds if options.seeds and group.seeds else own_seeds(case)
    out = options.out / "python{}.{}".format(*sys.version_info)
    job = Job(case, seeds, out, options.seconds or group.seconds, options.memory)
    for seed, result in job.results().items():
        if options.redo or (result.source != case.source and not options.stale):
            job.path(seed).unlink()
    return job


def conclude(done: Sequence[Job], known: Known, list_all: bool) -> list[str]:
    """Print the tables, and return the reasons to fail."""
    cases, listed, objections, stale = {}, {}, [], 0
    for job in done:
        name, results = str(job.case), list(job.results().values())
        whole = set(own_seeds(job.case)) <= set(job.seeds)
        if reason := objection(results, known.get(name, set()), whole):
            objections.append(f"{name}: {reason}")
        if list_all or any(result.outcome != "pass" for result in results):
            listed[name] = results
        cases[name] = results
        stale += sum(result.source != job.case.source for result in results)
    tables = report.of_cases(listed), report.of_verdicts(cases), report.of_groups(cases)
    print("", *filter(None, tables), "", sep="\n\n", end="")
    if stale:
        print(f"{stale} of these results come from an earlier source.")
    return objections


def main(arguments: Sequence[str]) -> int:
    options, known = parser().parse_args(arguments), read_known()
    cases = list(catalogue(options.suite.resolve(), options.out))
    if not options.suite.is_dir():
        print(f"There is no suite in {options.suite}, so its groups are left out.")
    if unknown := [x for x in options.names if not any(matches(c, x) for c in cases)]:
        parser().error(f"no group or case matches {unknown}")
    if options.jobs < 1:
        parser().error("--jobs must be at least 1")
    chosen = [
        prepare(case, options)
        for case in cases
        if any(matches(case, pattern) for pattern in options.names or ["*"])
    ]
    due = [job for job in chosen if job.missing()]
    for count, job in enumerate(jobs.run(due, options.jobs), 1):
        outcomes = report.line(list(job.results().values()))
        print(f"[{count}/{len(due)}] {job.case}: {outcomes}", flush=True)

    objections = conclude(chosen, known, options.all)
    absent = set(GROUPS) - {case.group for case in cases}
    objections += [
        f"{name}: no such case: remove it from {KNOWN_MISSES.name}"
        for name in sorted(set(known) - set(map(str, cases)))
        if name.partition("/")[0] not in absent
    ]
    print("\n".join(f"FAIL {x}" for x in objections) or "No misses but the known ones.")
    return int(bool(objections))


if __name__ == "__main__":
    # Each job has one core, on which further BLAS threads only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.exit(main(sys.argv[1:]))

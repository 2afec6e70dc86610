"""Run the chosen pairs of case and method, and report on the whole output folder."""

import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from benchmarks import report, store
from benchmarks.cases import Case
from benchmarks.limits import OUT_OF_MEMORY
from benchmarks.options import catalogue, parser
from benchmarks.worker import REFERENCE

ROOT = Path(__file__).resolve().parents[1]
SETTINGS = ("seed", "repeats", "timeout", "memory")


def launch(case: str, method: str, arguments: list[str], timeout: float | None) -> str:
    """Run a worker, and say how it ended."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    settings = {
        "PYTHONPATH": os.pathsep.join(paths),
        "JAX_ENABLE_X64": "1",
        "JAX_ENABLE_COMPILATION_CACHE": "0",
        "JAX_TRACEBACK_FILTERING": "quiet_remove_frames",
    }
    command = [sys.executable, "-m", "benchmarks.worker", case, method, *arguments]
    try:
        ended = subprocess.run(
            command,
            env=os.environ | settings,
            timeout=timeout,
            capture_output=True,
            text=True,
        )
    except subprocess.TimeoutExpired:
        return f"over {timeout:g} s"
    if ended.returncode == OUT_OF_MEMORY:
        return "over the memory cap"
    return (
        f"failed ({ended.returncode})\n{ended.stderr[-3000:]}"
        if ended.returncode
        else "ok"
    )


def measure(
    name: str, case: Case, method: str, options: Namespace, arguments: list[str]
) -> store.Record:
    """Return a pair's record, from the output folder if its settings are these."""
    path = store.record_path(options, name, method)
    settings = {key: getattr(options, key) for key in SETTINGS}
    if (record := store.read(path)).items() >= settings.items() and not options.redo:
        return record
    if not case.score and not store.reference_path(options, name, case).exists():
        print(f"Making a reference for {name} by a long NUTS run", flush=True)
        if (ending := launch(name, REFERENCE, arguments, None)) != "ok":
            print(f"{name} will have no grade: its reference run ended {ending}")
    path.unlink(missing_ok=True)
    status, _, log = launch(name, method, arguments, options.timeout).partition("\n")
    record = {
        "case": name,
        "group": case.group,
        "method": method,
        "status": status,
        **settings,
    }
    record |= store.read(path) | ({"log": log} if log else {})
    store.write(path, record)
    return record


def main(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    cases, methods = catalogue(options)
    groups = [case.group for case in cases.values()]
    for wanted, known in (
        (options.cases, [*groups, *cases]),
        (options.methods, methods),
    ):
        if unknown := sorted(set(wanted or ()) - set(known)):
            parser().error(
                f"{unknown} not in {list(dict.fromkeys(known))}. Is a path missing?"
            )
    pairs = [
        (name, method)
        for name, case in cases.items()
        if not options.cases or {name, case.group} & set(options.cases)
        for method in options.methods or methods
        if methods[method].suits(case)
    ]
    for i, (name, method) in enumerate(pairs, 1):
        record = measure(name, cases[name], method, options, arguments)
        print(f"[{i}/{len(pairs)}] {name}, {method}: {report.line(record)}", flush=True)
    report.write(options.out, list(methods), options.baseline)
    print(f"Wrote results.json, results.md and results.png in {options.out}")


if __name__ == "__main__":
    main(sys.argv[1:])

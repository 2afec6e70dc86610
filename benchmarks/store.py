"""The output folder: one JSON file for each measurement and each reference."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks.cases import Case

Record = dict[str, Any]


def record_path(options: Namespace, case: str, method: str) -> Path:
    return options.out / "runs" / f"{case}-{method}.json"


def reference_path(options: Namespace, name: str, case: Case) -> Path:
    """The given reference if there is one, otherwise the place of a cached one."""
    folder = case.references or options.references
    if folder and (given := folder / f"{name}.json").exists():
        return given
    return options.out / "references" / f"{name}.json"


def read(path: Path) -> Record:
    return json.loads(path.read_text()) if path.exists() else {}


def write(path: Path, content: Any) -> None:
    """Write atomically, since a process can be ended at any moment."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(content, indent=1))
    draft.replace(path)

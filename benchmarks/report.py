"""Records as JSON, Markdown tables and a plot of accuracy against time."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks import store
from benchmarks.store import Record
from models.grade import MAX_RATIO, MAX_SHIFT

CLOCKS = ("cold", "compiled")
WORST_SHOWN = 1e3
NOTES = """\
Times are in seconds, and a speed-up is the baseline's time over the method's. Cold
is a fresh process, with compilation and draws. Compiled is a further run on new
data of the same shapes. The NumPyro and BlackJAX methods run whole under one
`jax.jit`, all but nuts_rerun, which repeats `MCMC.run` with `jit_model_args`. ESS is
the worst latent's, in bulk or tails.
Fit only leaves out its draws, where a method times them apart. The Adam methods try
three learning rates on the clock. A time marked ~ is NUTS's known count of
gradients times one compiled gradient. A grade gives the worst error of a mean in
reference sds, then the least and the greatest ratio of sds; ? marks a reference
that did not mix well."""


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def accuracy(record: Record) -> str:
    if "grade" not in record:
        return ", ".join(f"{k} {v:.3f}" for k, v in record.get("score", {}).items())
    mark = ("pass" if record["reference_grade"] else "MISS") + (
        "" if record["sound_reference"] else "?"
    )
    return "{} {shift:.2f}, {narrowest:.2f} to {widest:.2f}".format(
        mark, **record["grade"]
    )


def line(record: Record) -> str:
    times = [
        f"{clock} {figure(record[clock])} s" for clock in CLOCKS if clock in record
    ]
    parts = [record["status"], *times, accuracy(record), record.get("verdict")]
    return "; ".join(filter(None, parts))


def with_speed_ups(records: list[Record], baseline: str) -> list[Record]:
    base = {r["case"]: r for r in records if r["method"] == baseline}
    return [
        r
        | {
            f"{clock}_speed_up": base[r["case"]][clock] / r[clock]
            for clock in CLOCKS
            if clock in r and clock in base.get(r["case"], {})
        }
        for r in records
    ]


def summary(records: list[Record]) -> Record:
    """One method over one group; a speed-up counts where the baseline finished too."""
    row = {
        "method": records[0]["method"],
        "finished": f"{sum('cold' in r for r in records)} of {len(records)}",
    }
    if any("grade" in r for r in records):
        row["reference grade"] = sum(r.get("reference_grade", False) for r in records)
    for clock in CLOCKS:
        if ratios := [r[k] for r in records if (k := f"{clock}_speed_up") in r]:
            row[f"{clock} speed-up: median (least; cases)"] = (
                f"{figure(np.median(ratios))} ({figure(min(ratios))}; {len(ratios)})"
            )
            row[f"{clock}: slower on"] = sum(ratio < 1 for ratio in ratios)
    if sizes := [r["ess"] for r in records if "ess" in r]:
        row["ESS: median (least)"] = (
            f"{figure(np.median(sizes))} ({figure(min(sizes))})"
        )
    return row


def detail(record: Record) -> Record:
    row = {"case": record["case"], "method": record["method"]}
    for clock in CLOCKS:
        row[clock] = "~" * record.get("estimated", False) + figure(record.get(clock))
        row[f"{clock} speed-up"] = figure(record.get(f"{clock}_speed_up"))
    return row | {
        "fit only": figure(
            record.get("compiled_fit") if "fit_seconds" in record else None
        ),
        "ESS": figure(record.get("ess")),
        "steps": figure(record.get("steps")),
        "peak GB": figure(record.get("peak_gb")),
        "accuracy": accuracy(record),
        "verdict": record.get("verdict", ""),
        "ended": "" if record["status"] == "ok" else record["status"],
    }


def by(key: str, records: list[Record]) -> dict[str, list[Record]]:
    groups = {}
    for record in records:
        groups.setdefault(record[key], []).append(record)
    return groups


def markdown(records: list[Record], baseline: str) -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "numpyro"))
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    parts = [
        "# Benchmarks",
        f"{machine}; {packages}. The baseline is {baseline}.",
        NOTES,
    ]
    for group, members in by("group", records).items():
        parts.append(f"## {group}")
        for rows in (
            map(summary, by("method", members).values()),
            map(detail, members),
        ):
            parts.append(tabulate(list(rows), "keys", "github", disable_numparse=True))
    return "\n\n".join(parts) + "\n"


def error(grade: dict[str, float]) -> float:
    """The worst error of a mean or an sd, in units of what reference grade allows."""
    with np.errstate(divide="ignore"):
        spread = np.abs(np.log([grade["narrowest"], grade["widest"]])) / np.log(
            MAX_RATIO
        )
    return float(np.fmin(np.max([grade["shift"] / MAX_SHIFT, *spread]), WORST_SHOWN))


def plot(records: list[Record]) -> Figure:
    result = Figure(figsize=(10, 4.5), layout="constrained")
    panels = result.subplots(1, 2, sharey=True)
    graded = by("method", [r for r in records if "grade" in r])
    for axes, clock in zip(panels, CLOCKS, strict=True):
        for i, (method, members) in enumerate(graded.items()):
            points = [(r[clock], error(r["grade"])) for r in members if clock in r]
            axes.scatter(
                *np.reshape(points, (-1, 2)).T,
                label=method,
                color=f"C{i}",
                marker="os^vDPX"[i % 7],
                alpha=0.75,
            )
        axes.axhline(1, color="grey", linestyle="--", label="reference grade, below")
        axes.update_datalim([(1, 1)])
        axes.set(xscale="log", yscale="log", xlabel=f"{clock} time (s)")
    panels[0].set_ylabel(f"worst error over its allowance (cut at {WORST_SHOWN:g})")
    result.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    return result


def write(out: Path, methods: list[str], baseline: str) -> None:
    """Report every finished run in the folder, with the methods in the given order."""
    order = {method: i for i, method in enumerate(methods)}
    records = [r for r in map(store.read, out.glob("runs/*.json")) if "status" in r]
    records.sort(key=lambda r: (r["case"], order.get(r["method"], len(order))))
    records = with_speed_ups(records, baseline)
    store.write(out / "results.json", records)
    (out / "results.md").write_text(markdown(records, baseline))
    plot(records).savefig(out / "results.png", dpi=120)

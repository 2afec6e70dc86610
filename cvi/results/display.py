"""A summary as text and as HTML."""

import html
import math

from tabulate import tabulate

from cvi.results.summary import Summary


def text(summary: Summary, ending: str) -> str:
    return "\n\n".join(filter(None, [table(summary, "plain"), note(summary), ending]))


def page(summary: Summary, headline: str, verdict: str) -> str:
    above, middle, below = (
        f"<p>{html.escape(x)}</p>" if x else ""
        for x in (headline, verdict, note(summary))
    )
    return f"<div>{above}{middle}{table(summary, 'html')}{below}</div>"


def table(summary: Summary, style: str) -> str:
    frame = summary.frame
    rows = [
        [label, *rounded(numbers, numbers[1]), "-" if math.isnan(ess) else f"{ess:.0f}"]
        for label, *numbers, ess in frame.itertuples()
    ]
    align = ["left", *["right"] * frame.shape[1]] if rows else None
    return tabulate(rows, ["", *frame], style, disable_numparse=True, colalign=align)


def rounded(numbers: list[float], sd: float) -> list[str]:
    """Show two decimals, or as many as give the sd two digits."""
    varies = 1e-14 * abs(numbers[0]) < sd < math.inf
    decimals = max(2, 1 - math.floor(math.log10(sd))) if varies else 2
    return [f"{x:z.{decimals}f}" if decimals < 9 else f"{x:.6g}" for x in numbers]


def note(summary: Summary) -> str:
    if not summary.long:
        return ""
    sites = ", ".join(f"{name} ({size:,})" for name, size in summary.long.items())
    example = next(iter(summary.long))
    return (
        f"Too many entries to show in full: {sites}. "
        f"Ask for them by name, as in fit.summary(var_names=[{example!r}])."
    )

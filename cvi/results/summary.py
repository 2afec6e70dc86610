"""A fit as text and as HTML."""

import html
import math
from itertools import islice

import numpy as np
from tabulate import tabulate

from cvi.posterior.part import Draws

SHOWN, PRINTED = 10, 50  # The entries of each site, in a notebook and in print.


def table(draws: Draws, prob: float, most: int, style: str = "plain") -> str:
    """Tabulate each entry's mean, sd, median and equal-tailed interval."""
    if not 0 < prob < 1:
        raise ValueError(f"prob must be between 0 and 1, not {prob}.")
    levels = [0.5, (1 - prob) / 2, (1 + prob) / 2]
    rows = []
    for name, x in draws.items():
        if not isinstance(x, np.ndarray):
            continue
        size = math.prod(x.shape[1:])
        flat = x.reshape(len(x), size)[:, :most].astype(float)
        columns = [flat.mean(0), flat.std(0), *np.quantile(flat, levels, axis=0)]
        places = islice(np.ndindex(x.shape[1:]), most)
        for place, *numbers in zip(places, *columns, strict=True):
            index = f"[{','.join(map(str, place))}]" if place else ""
            rows.append([name + index, *rounded(numbers, numbers[1])])
        if size > flat.shape[1]:
            rows.append([f"{name}: {size - flat.shape[1]} more", *[""] * 5])
    headers = ["", "mean", "std", "median", *(f"{x:.1%}" for x in levels[1:])]
    align = ["left", *["right"] * 5] if rows else None
    return tabulate(rows, headers, style, disable_numparse=True, colalign=align)


def rounded(numbers: list[float], sd: float) -> list[str]:
    """Show two decimals, or as many as give the sd two digits."""
    decimals = max(2, 1 - math.floor(math.log10(sd))) if 0 < sd < math.inf else 2
    return [f"{x:.{decimals}f}" if decimals < 9 else f"{x:.6g}" for x in numbers]


def page(headline: str, verdict: str, draws: Draws) -> str:
    paragraphs = (f"<p>{html.escape(text)}</p>" for text in (headline, verdict))
    return f"<div>{''.join(paragraphs)}{table(draws, 0.9, SHOWN, 'html')}</div>"

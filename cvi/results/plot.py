"""A picture of how a fit converged."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from cvi.engine.search import CLEARLY_WORSE
from cvi.results.history import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TITLE = "Each line is a start: a climb from its own initial values"
KEPT = "was kept"
NEAR = "ended near the best, or stopped early on joining it"
BEHIND = "lagged far behind the best, and stopped"
STYLES = {
    KEPT: {"color": "black", "zorder": 4},
    NEAR: {"color": "tab:blue", "alpha": 0.55, "zorder": 3},
    BEHIND: {"color": "tab:orange", "alpha": 0.7, "linestyle": "--"},
}


def convergence(history: History) -> "Figure":
    try:
        from matplotlib import pyplot, ticker
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib: pip install 'numpyro-cvi[plot]'."
        ) from error

    figure, (above, below) = pyplot.subplots(
        2, sharex=True, layout="constrained", figsize=(6.4, 5.4), height_ratios=(2, 1)
    )
    # A start can be millions of nats away, so show the gap, on a logarithmic scale.
    final, ends, lines = last(history.elbos[history.kept]), fates(history), {}
    for elbo, rate, fate in zip(history.elbos, history.rates, ends, strict=True):
        steps = np.arange(len(elbo)) + 1
        style = {"marker": "o", "markevery": [-1], "markersize": 4, **STYLES[fate]}
        (lines[fate],) = above.plot(steps, elbo - final, **style)
        below.plot(steps, rate, **style)
    above.set_yscale("symlog", linthresh=1)
    low, high = above.dataLim.intervaly
    above.set_ylim(min(1.5 * low, -1.2), max(1.5 * high, 0.4))
    above.set_ylabel(f"ELBO, relative to {final:.6g}")
    above.yaxis.set_major_formatter("{x:g}")
    below.set(xlabel="step", ylabel="step size", ylim=(0, 1.05))
    below.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    counts = Counter(ends)
    names = {fate: f"{n} start{'s' * (n > 1)}" for fate, n in counts.items()}
    names[KEPT] = f"Start {history.kept + 1} of {len(ends)}"
    shown = [fate for fate in STYLES if fate in lines]
    figure.legend(
        [lines[fate] for fate in shown],
        [f"{names[fate]} {fate}" for fate in shown],
        title=TITLE,
        loc="outside upper center",
        alignment="left",
        frameon=False,
    )
    return figure


def fates(history: History) -> list[str]:
    """How each start ended, beside the one that was kept."""
    kept = history.elbos[history.kept]
    falls = -np.diff(kept[-(len(kept) // 4 + 1) :])  # They are noise, as of batches.
    floor = last(kept) - np.nanmax([0, *falls]) - CLEARLY_WORSE
    ends = [NEAR if last(elbo) > floor else BEHIND for elbo in history.elbos]
    ends[history.kept] = KEPT
    return ends


def last(elbo: np.ndarray) -> float:
    """The last that is finite."""
    return float(np.r_[0, elbo[np.isfinite(elbo)]][-1])

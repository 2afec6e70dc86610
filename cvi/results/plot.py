"""A picture of how a fit converged."""

from typing import TYPE_CHECKING

import numpy as np

from cvi.results.history import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def convergence(history: History) -> "Figure":
    try:
        from matplotlib import pyplot, ticker
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib: pip install 'numpyro-cvi[plot]'."
        ) from error

    elbos, rates, kept, _ = history
    figure, (above, below) = pyplot.subplots(2, sharex=True, layout="constrained")
    # A start can be millions of nats away, so show the gap, on a logarithmic scale.
    final = elbos[kept][-1]
    for start, (elbo, rate) in enumerate(zip(elbos, rates, strict=True)):
        label = f"start {start + 1}" + " (kept)" * (start == kept)
        style = {"color": "black", "zorder": 3} if start == kept else {"alpha": 0.6}
        above.plot(np.arange(len(elbo)) + 1, elbo - final, ".-", label=label, **style)
        below.plot(np.arange(len(rate)) + 1, rate, ".-", **style)
    above.set_yscale("symlog", linthresh=1)
    above.set_ylabel(f"ELBO, relative to {final:.6g}")
    above.legend(fontsize="small", ncols=1 + len(elbos) // 6, loc="lower right")
    below.set(xlabel="step", ylabel="step size", ylim=(0, 1.05))
    below.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return figure

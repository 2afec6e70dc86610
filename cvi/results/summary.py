"""A fit as a table of each entry's centre, spread and effective draws."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cvi.correct.error import EntryEss
from cvi.graph.read.arguments import named_arrays
from cvi.posterior.posterior import Posterior
from cvi.results.axes import Axes
from cvi.results.columns import Columns, draw_columns, parents_of, size_of
from cvi.results.outline import DETERMINISTIC, LATENT, requested, with_role
from cvi.results.selection import INSPECTED, select
from cvi.results.source import Source

if TYPE_CHECKING:
    from pandas import DataFrame


class Summary(NamedTuple):
    frame: "DataFrame"
    long: dict[str, int]  # The sizes of the sites that it lacks, wholly or in part.


class Request(NamedTuple):
    var_names: Iterable[str] | None
    prob: float
    axes: Axes
    deterministic: bool | None = None


def summarise(
    posterior: Posterior,
    source: Source,
    ess: EntryEss,
    request: Request,
) -> Summary:
    """`ess` has the effective draws of the sites for which they are known."""
    import pandas  # Here, since it would slow `import cvi`.

    var_names, prob, axes, deterministic = request
    if not 0 < prob < 1:
        raise ValueError(f"prob must be between 0 and 1, not {prob}.")
    if source.arguments:
        axes.check(named_arrays(source.function, source.arguments))
    if var_names is None:
        shown, long = select(posterior, source, deterministic)
        drawn = shown
    else:
        sites = with_role(source.record.outline, LATENT, DETERMINISTIC)
        names = requested(sites, var_names)
        parents = (
            x for x in parents_of(source, names) if size_of(source, x) <= INSPECTED
        )
        most = {x: size_of(source, x) for x in [*names, *parents]}
        drawn, long = draw_columns(posterior, source, most), {}
        shown = {name: x for name, x in drawn.items() if x.site in names}
    levels = [0.5, (1 - prob) / 2, (1 + prob) / 2]
    counts = effective_draws(drawn, source, ess)
    rows = [statistics(x.draws, levels, counts[name]) for name, x in shown.items()]
    labels = [label for name, x in shown.items() for label in row_labels(name, x, axes)]
    ends = (f"{round(100 * level, 6)}%" for level in levels[1:])
    headers = ["mean", "std", "median", *ends, "ess"]
    table = np.concatenate([np.empty((0, len(headers))), *rows])
    return Summary(pandas.DataFrame(table, labels, headers), long)


@np.errstate(all="ignore")
def statistics(x: np.ndarray, levels: list[float], ess: np.ndarray) -> np.ndarray:
    """A row has no more effective draws than were made for it."""
    quantiles = np.quantile(x, levels, axis=0)
    ess = np.minimum(ess, len(x)).round()
    return np.stack([x.mean(0), x.std(0), *quantiles, ess], axis=1)


def effective_draws(
    drawn: Mapping[str, Columns], source: Source, ess: EntryEss
) -> dict[str, np.ndarray]:
    """They depend on ranks alone, so a monotone function leaves them as they are."""
    found = {
        name: np.broadcast_to(ess.get(x.site, np.nan), x.shape).flat[x.places]
        for name, x in drawn.items()
    }
    for name, x in drawn.items():
        if parents := parents_of(source, [x.site]):
            known = {
                order: count
                for parent in parents & drawn.keys()
                for order, count in zip(
                    orders(drawn[parent]), found[parent], strict=True
                )
            }
            found[name] = np.array([known.get(order, np.nan) for order in orders(x)])
            if all(np.all(np.isinf(ess.get(parent, 0))) for parent in parents):
                found[name][:] = np.inf
    return found


@np.errstate(invalid="ignore")
def orders(x: Columns) -> list[bytes]:
    """Each entry's rises and falls from draw to draw, or their mirror image."""
    signs = np.sign(np.diff(x.draws, axis=0)).T.astype(np.int8)
    return [min(row.tobytes(), (-row).tobytes()) for row in signs]


def row_labels(name: str, x: Columns, axes: Axes) -> list[str]:
    if not x.shape:
        return [name] * len(x.places)
    dims, places = axes.names(name, len(x.shape)), np.unravel_index(x.places, x.shape)
    labels = (
        as_text(axes.labels(name, dim, size), at)
        for dim, size, at in zip(dims, x.shape, places, strict=True)
    )
    return [f"{name}[{', '.join(row)}]" for row in zip(*labels, strict=True)]


def as_text(labels: Any, places: np.ndarray) -> list[str]:
    """As pandas writes them: dates without a time, and nested labels as tuples."""
    import pandas

    return list(pandas.Index(labels).to_flat_index().take(places).astype(str))

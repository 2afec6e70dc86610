"""What results need to know of a model's sites, in a form that can be saved."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import numpyro.distributions as dist

from cvi.graph.read.arguments import Arguments, splits
from cvi.graph.read.precision import trace
from cvi.graph.read.running import is_latent, placeholder, run
from cvi.graph.read.sites import Site, kind, unwrap

LATENT, OBSERVED, FACTOR = "latent", "observed", "factor"
DETERMINISTIC, PARAM = "deterministic", "param"
T = TypeVar("T")


@dataclass(frozen=True)
class SiteOutline:
    """A site without its values."""

    role: str
    kind: str  # The name of its distribution.
    shape: tuple[int, ...]
    event_dim: int
    dims: tuple[str | None, ...]  # The plate or event name of each axis.
    scanned: bool

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.shape[: len(self.shape) - self.event_dim]

    @property
    def plates(self) -> tuple[str, ...]:
        return tuple(filter(None, self.dims[: len(self.batch_shape)]))


Outline = dict[str, SiteOutline]  # In the order of execution.


def with_role(outline: Outline, *roles: str) -> list[str]:
    return [name for name, entry in outline.items() if entry.role in roles]


def requested(
    available: Iterable[str], return_sites: Iterable[str] | None
) -> list[str]:
    """The sites that a caller asked for, in the model's order."""
    available = list(available)
    if return_sites is None:
        return available
    wanted = [return_sites] if isinstance(return_sites, str) else list(return_sites)
    for name in wanted:
        if name not in available:
            raise ValueError(f"There is no site {name!r} to draw among {available}.")
    return [name for name in available if name in wanted]


def with_arrays(arguments: Arguments, action: Callable[..., T]) -> T:
    """Return `action(arrays, merge)` for the most abstract split that works."""
    errors = []
    for arrays, merge in splits(arguments):
        try:
            return action(arrays, merge)
        except Exception as error:
            errors.append(error)
    raise errors[1]


def outline_of(function: Callable[..., Any], arguments: Arguments) -> Outline:
    """Outline a model, without running or compiling anything."""
    outline: Outline = {}

    def attempt(arrays: list[Any], merge: Callable[[Any], Arguments]) -> None:
        def record(arrays: list[Any]) -> None:
            for name, site in run(function, merge(arrays), placeholder).items():
                if site["type"] in ("sample", DETERMINISTIC, PARAM):
                    outline[name] = outline_site(site)

        trace(record, arrays)

    with_arrays(arguments, attempt)
    return outline


def outline_site(site: Site) -> SiteOutline:
    value = site["value"]
    shape = () if isinstance(value, dict | tuple | list) else np.shape(value)
    if site["type"] != "sample":
        # Such a value does not say how many of its axes follow its plates'.
        guesses = (dims(site, shape, count) for count in range(len(shape) + 1))
        names = next(filter(any, guesses), (None,) * len(shape))
        return SiteOutline(site["type"], "", shape, 0, names, False)
    fn = site["fn"]
    shape = np.broadcast_shapes(shape, fn.shape())
    role = LATENT if is_latent(site) else OBSERVED
    if role == OBSERVED and isinstance(unwrap(fn)[0], dist.Unit):
        role = FACTOR
    names = dims(site, shape, fn.event_dim)
    scanned = bool(site["scans"])
    return SiteOutline(role, kind(site).__name__, shape, fn.event_dim, names, scanned)


def dims(site: Site, shape: tuple[int, ...], event_dim: int) -> tuple[str | None, ...]:
    names: list[str | None] = [None] * len(shape)
    for frame in site.get("cond_indep_stack", ()):
        axis = len(shape) - event_dim + frame.dim
        if axis >= 0 and shape[axis] == frame.size:
            names[axis] = frame.name
    events = site.get("infer", {}).get("event_dims", ())
    for axis, name in zip(range(len(shape))[::-1], events[::-1], strict=False):
        names[axis] = name
    return tuple(names)

"""Turn the chart of an angle, so that its seam lies where the posterior has no mass."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

TURNS = "turns"  # In a layout, by site; absent unless some angle is turned.


class Turn(NamedTuple):
    """A rotation of an interval. It keeps volumes, so it suits any density."""

    low: Any
    period: Any
    shift: Any  # By entry.

    def __call__(self, x: Any, sign: int = 1) -> Any:
        return self.low + (x - self.low + sign * self.shift) % self.period


def turned(layout: Mapping[str, Any], site: str, x: Any, sign: int = 1) -> Any:
    turn = layout.get(TURNS, {}).get(site)
    return turn(x, sign) if turn else x


def on_circles(layout: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace turned angles by their cosines and sines; on the host or in a trace."""
    found = dict(values)
    for site, turn in layout.get(TURNS, {}).items():
        xp, x = values[site].__array_namespace__(), values[site]
        radians = 2 * np.pi * (x - turn.low) / turn.period
        found[site] = xp.stack([xp.cos(radians), xp.sin(radians)], axis=-1)
    return found

"""The names and labels of a site's axes, from plates and from the caller."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cvi.results.outline import Outline

SAMPLE_DIMS = ("chain", "draw")


@dataclass(frozen=True)
class Axes:
    outline: Outline
    coords: Mapping[str, Any]  # Labels by dimension.
    dims: Mapping[str, Sequence[str]]  # Dimensions by site or argument.

    def check(self, others: Container[str]) -> None:
        for name in self.dims:
            if name not in self.outline and name not in others:
                raise ValueError(
                    f"dims names {name!r}, which is not a site or an argument."
                )

    def names(self, name: str, ndim: int) -> list[str]:
        own = self.outline[name].dims if name in self.outline else (None,) * ndim
        if len(dims := self.dims.get(name, own)) != len(own):
            raise ValueError(
                f"dims gives {name!r} the axes {dims}, but it has {len(own)}."
            )
        return [legal(dim or f"{name}_dim_{i}") for i, dim in enumerate(dims)]

    def labels(self, name: str, dim: str, size: int) -> Any:
        plates = {d for entry in self.outline.values() for d in entry.dims}
        given = {
            legal(d) if d in plates or d not in SAMPLE_DIMS else d: x
            for d, x in self.coords.items()
        }
        if len(labels := given.get(dim, np.arange(size))) != size:
            raise ValueError(
                f"coords gives {dim!r} {len(labels)} labels, but {name!r} has {size} "
                "entries along it."
            )
        return labels


def legal(name: str) -> str:
    """Avoid ArviZ's own dimensions, and the slash of `scope`, which netCDF forbids."""
    return name.replace("/", ".") + "_" * (name in SAMPLE_DIMS)

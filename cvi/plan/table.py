"""The printable account of a plan."""

from dataclasses import dataclass
from typing import NamedTuple

from tabulate import tabulate

CLOSED_FORM, QUADRATURE, MONTE_CARLO = "closed form", "quadrature", "Monte Carlo"


class LatentRow(NamedTuple):
    latent: str
    block: str
    family: str
    why: str


class FactorRow(NamedTuple):
    factor: str
    method: str
    why: str


@dataclass(frozen=True, repr=False)
class Table:
    """Each latent's block and family, each factor's method, and why."""

    latents: tuple[LatentRow, ...]
    factors: tuple[FactorRow, ...]
    notes: tuple[str, ...] = ()

    def __add__(self, other: "Table") -> "Table":
        return Table(
            self.latents + other.latents,
            self.factors + other.factors,
            self.notes + other.notes,
        )

    def ordered(self, sites: list[str]) -> "Table":
        """Sort the rows as the model has them."""
        place = {site: index for index, site in enumerate(sites)}
        latents = sorted(self.latents, key=lambda row: place[row.latent])
        factors = sorted(self.factors, key=lambda row: place[row.factor])
        return Table(tuple(latents), tuple(factors), self.notes)

    def __repr__(self) -> str:
        tables = [tabulate(rows, "keys") for rows in (self.latents, self.factors)]
        return "\n\n".join([*tables, *self.notes])

"""The printable account of a plan."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from html import escape
from textwrap import fill
from typing import NamedTuple

from tabulate import tabulate

from cvi.graph.model import Model

CLOSED_FORM, QUADRATURE, MONTE_CARLO = "closed form", "quadrature", "Monte Carlo"
SLOW_STEP, MUCH_MEMORY = 0.1, 1e9  # Seconds and bytes, above which a cause is named.
WIDTH = 88  # Of the text beneath the tables.

# What a block is, by the first word of its name.
BLOCKS = {
    "outer": "outer: latents that share one Gaussian, fitted from draws.",
    "field": "field: latents that share one Gaussian, solved for given any others.",
    "labels": "labels: discrete latents that are summed out, and drawn at the end.",
    "q": "q(...): a block with a family of its own.",
}
# The words of a family that need a key.
WORDS = {
    "unconstrained": "unconstrained: on NumPyro's scale, such as the log of an sd.",
    "recentred": "recentred: standardised by the sites in its prior.",
    "arrow": "arrow: sparse but for a border, of latents that are tied to all others.",
    "dual": "dual: solved through the rows, which are fewer than the latents.",
    "wide": "wide row: a term that reads many latents, such as a sum to zero.",
    "orthogonalised": "orthogonalised: in a basis that undoes collinear columns.",
}
STRUCTURE = re.compile(r"(?<=^Gaussian), (.*?)(?=(, unconstrained)?$)")


class LatentRow(NamedTuple):
    latent: str
    block: str
    family: str
    why: str


class FactorRow(NamedTuple):
    factor: str
    method: str
    why: str


class StepCost(NamedTuple):
    """A rough forecast for a CPU, from shapes alone."""

    seconds: float  # Of one compiled step.
    bytes: float  # The peak memory before the correction, with the data and programs.
    site: str  # The one with the largest share.
    cause: str  # What a step does for that site.
    remedy: str = ""

    @property
    def high(self) -> bool:
        return self.seconds >= SLOW_STEP or self.bytes >= MUCH_MEMORY

    def beside(self, other: "StepCost") -> "StepCost":
        """Of two sub-models, which are fitted in turn."""
        return max(self, other)._replace(
            seconds=self.seconds + other.seconds, bytes=max(self.bytes, other.bytes)
        )


@dataclass(frozen=True, repr=False)
class Table:
    """Each latent's block and family, the method for each site's density, and why."""

    latents: tuple[LatentRow, ...]
    factors: tuple[FactorRow, ...]
    notes: tuple[str, ...] = ()
    # Plans are equal whatever these two are. A file of format 1 has neither.
    sizes: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # In words.
    cost: StepCost | None = field(default=None, compare=False)

    def __add__(self, other: "Table") -> "Table":
        a, b = self.cost, other.cost
        return Table(
            self.latents + other.latents,
            self.factors + other.factors,
            self.notes + other.notes,
            self.sizes + other.sizes,
            a.beside(b) if a and b else a or b,
        )

    def of(self, model: Model) -> "Table":
        """Sort the rows as the model has them, and note the size of each site."""
        place = {site: index for index, site in enumerate(model.factors)}
        return replace(
            self,
            latents=tuple(sorted(self.latents, key=lambda row: place[row.latent])),
            factors=tuple(sorted(self.factors, key=lambda row: place[row.factor])),
            sizes=tuple((site, size_of(model, site)) for site in place),
        )

    def __repr__(self) -> str:
        texts = ["\n".join(map(wrapped, lines)) for lines in self._paragraphs()]
        return "\n\n".join([*self._tables("simple"), *texts])

    def _repr_html_(self) -> str:
        texts = (f"<p>{'<br>'.join(map(escape, x))}</p>" for x in self._paragraphs())
        return "\n".join([*self._tables("html"), *texts])

    def _tables(self, style: str) -> Iterator[str]:
        sizes, latents = dict(self.sizes), {row.latent for row in self.latents}
        rows = [
            (x.latent, sizes.get(x.latent), x.block, STRUCTURE.sub("", x.family), x.why)
            for x in self.latents
        ]
        headers = "latent", "size", "block", "family", "why"
        yield tabulate(rows, headers, style, disable_numparse=True)
        rows = [
            (f"{site} (prior)" if site in latents else site, sizes.get(site), *rest)
            for site, *rest in self.factors
        ]
        headers = "density of", "size", "method", "why"
        yield tabulate(rows, headers, style, disable_numparse=True)

    def _paragraphs(self) -> list[list[str]]:
        cost = [describe_cost(self.cost, dict(self.sizes))] if self.cost else []
        return [x for x in (key(self.latents), list(self.notes), cost) if x]


def size_of(model: Model, site: str) -> str:
    factor = model.factors[site]
    value = model.latents[site].node if site in model.latents else factor.value
    shape = max(value, factor.log_prob, key=lambda node: node.size).shape
    size = " × ".join(f"{length:,}" for length in shape if length != 1) or "1"
    plates = [repr(x.name) for x in sorted(factor.plates, key=lambda x: x.dim or 0)]
    where = f" in plate{'s' * (len(plates) > 1)} {', '.join(plates)}"
    return size + where * bool(plates)


def key(latents: tuple[LatentRow, ...]) -> list[str]:
    """A line for each of our own words that these rows use."""
    blocks = {row.block.partition("(")[0] for row in latents}
    words = {word for row in latents for word in re.findall(r"\w+", row.family)}
    structures = (x[1] for row in latents if (x := STRUCTURE.search(row.family)))
    return [
        *(line for block, line in BLOCKS.items() if block in blocks),
        *(f"The field's precision matrix is {x}." for x in dict.fromkeys(structures)),
        *(line for word, line in WORDS.items() if word in words),
    ]


def describe_cost(cost: StepCost, sizes: dict[str, str]) -> str:
    time = roughly(max(cost.seconds, 1e-3), {"ms": 1e-3, "s": 1.0}, 0.1)
    memory = roughly(cost.bytes, {"MB": 1e6, "GB": 1e9}, 1e9)
    text = (
        f"A step takes about {time} on a CPU, and fitting about {memory} of memory. "
        "The time to compile comes on top, as does the correction."
    )
    named = cost.high and cost.site
    cause = f"The main cost is site {cost.site!r} ({sizes.get(cost.site)})"
    return f"{text} {cause}: {cost.cause}. {cost.remedy}".strip() if named else text


def roughly(amount: float, units: dict[str, float], switch: float) -> str:
    """To one digit, in the second unit from `switch` on."""
    amount = float(f"{amount:.0e}")
    name, unit = list(units.items())[amount >= switch]
    return f"{amount / unit:,g} {name}"


def wrapped(line: str) -> str:
    return fill(line, WIDTH, break_on_hyphens=False, break_long_words=False)

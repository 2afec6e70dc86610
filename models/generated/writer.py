"""The source of a model while it is written, and random expressions for it.

All axes have one length, so that a confusion of axes cannot hide behind a shape error.
"""

import re
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from models.generated import operations
from models.generated.domains import DISCRETE, DOMAINS

T = TypeVar("T")
SLOT = re.compile(r"\{(\w+)(?::(\w+))?\}")
THRESHOLD = "> 0.1"


class Variable(NamedTuple):
    code: str
    domain: str
    rank: int

    def lies_in(self, domain: str) -> bool:
        return domain in ("real", self.domain, *DOMAINS[self.domain].within)


@dataclass(frozen=True)
class Scope:
    """What surrounds a statement."""

    variables: tuple[Variable, ...] = ()
    indent: int = 1
    plates: tuple[int, ...] = ()  # Their dims.
    rows: str = ""  # The indices of a subsampled plate.
    batched: tuple[str, ...] = ()  # Latents that hold only those rows.
    scans: int = 0
    xs: list[str] = field(default_factory=list)  # What the innermost one slices.
    in_cond: bool = False


@dataclass
class Writer:
    rng: np.random.Generator
    n: int
    steps: int
    scope: Scope = field(default_factory=Scope)
    lines: list[str] = field(default_factory=list)
    arguments: dict[str, np.ndarray] = field(default_factory=dict)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    outcomes: list[str] = field(default_factory=list)  # Arguments that may be None.
    count: int = 0

    def choose(self, options: Sequence[T]) -> T:
        return options[self.rng.integers(len(options))]

    def chance(self, probability: float) -> bool:
        return self.rng.uniform() < probability

    def name(self, stem: str) -> str:
        self.count += 1
        return f"{stem}{self.count}"

    def emit(self, line: str) -> None:
        self.lines.append("    " * self.scope.indent + line)

    def define(self, variable: Variable) -> None:
        self.scope = replace(self.scope, variables=(*self.scope.variables, variable))

    @contextmanager
    def block(self, header: str, **changes: Any) -> Generator[None]:
        """Indent; the variables of a function end with it."""
        self.emit(header)
        outer = self.scope
        self.scope = replace(outer, indent=outer.indent + 1, **changes)
        yield
        kept = outer if header.startswith("def ") else self.scope
        self.scope = replace(outer, variables=kept.variables)

    def draw(self, domain: str, rank: int, sliced: bool = False) -> np.ndarray:
        shape = (self.steps,) * sliced + (self.n,) * rank
        if domain == "wild":
            return np.asarray(self.rng.integers(-self.n - 2, self.n + 2, shape))
        x = np.asarray(DOMAINS[domain].draw(self.rng, shape))
        return np.asarray(x % self.n) if domain == "label" else x

    def argument(self, x: np.ndarray, sliced: bool = False) -> str:
        name = self.name("x")
        self.arguments[name] = x
        if sliced:
            self.scope.xs.append(name)
            return f"row['{name}']"
        return name

    def data(self, domain: str, rank: int) -> str:
        """A literal, a captured array, an argument, or a step's slice of one."""
        sliced = self.scope.scans > 0 and self.chance(0.6)
        x = self.draw(domain, rank, sliced)
        if sliced or self.chance(0.6 if rank else 0.2):
            return self.argument(x, sliced)
        if not rank:
            return f"({x.item()})" if x < 0 else str(x.item())
        name = self.name("c")
        self.constants[name] = x
        return name

    def variable(self, *domains: str) -> Variable | None:
        """A variable that lies in one of the domains, most often a recent one."""
        found = [x for x in self.scope.variables if any(map(x.lies_in, domains))]
        return found[-min(self.rng.geometric(0.5), len(found))] if found else None

    def value(self, domain: str, rank: int, depth: int = 1) -> str:
        """An expression in a domain, with a given number of axes."""
        if not DOMAINS[domain].links or self.chance(0.2):
            return self.data(domain, rank)
        x = self.variable(domain)
        if x and domain != "real" and self.chance(0.7):
            return self.moved(x, rank, depth)
        if not self.scope.variables or self.chance(0.3 * (domain != "real")):
            return self.data(domain, rank)
        return self.choose(DOMAINS[domain].links).format(self.real(rank, depth))

    def real(self, rank: int, depth: int) -> str:
        """A real JAX array that depends on a variable."""
        x = self.variable("real")
        if x is None:
            return f"jnp.asarray({self.data('real', rank)})"
        if depth > 0 and self.chance(0.5):
            table = operations.ELEMENTWISE + operations.ALONG_AN_AXIS * (rank > 0)
            operand = Variable(self.real(rank, depth - self.chance(0.7)), "real", rank)
            return self.apply(self.choose(table), operand, depth - 1)
        if DOMAINS[x.domain].event or not DOMAINS[x.domain].fill:
            x = x._replace(domain="real")
        if x.rank > rank and x.domain not in DISCRETE and self.chance(0.3):
            x = Variable(
                self.apply(self.choose(operations.REDUCTIONS), x), "real", x[2] - 1
            )
        code = self.moved(x, rank, depth)
        return f"({code} * 0.7)" if x.domain in DISCRETE else code

    def moved(self, x: Variable, rank: int, depth: int) -> str:
        """Rearrange the elements, or the events, of a variable."""
        while x.rank > rank:
            picks = operations.PICKS[: 4 if DOMAINS[x.domain].event else None]
            code = self.apply(self.choose(picks), x, depth - 1)
            x = Variable(code, x.domain, x.rank - 1)
        if x.rank > DOMAINS[x.domain].event and self.chance(0.5 if depth > 0 else 0.2):
            moves = operations.MOVES[: 3 if DOMAINS[x.domain].event else None]
            x = x._replace(code=self.apply(self.choose(moves), x, depth - 1))
        if x.rank < rank:
            return f"jnp.broadcast_to({x.code}, {(self.n,) * rank})"
        return x.code

    def index(self, rank: int, depth: int) -> str:
        x = self.variable("label", "flag")
        if x and depth >= 0 and self.chance(0.7):
            return self.moved(x, rank, depth)
        return self.data("label", rank)

    def test(self) -> str:
        """A scalar flag."""
        if self.chance(0.5):
            return self.data("mask", 0)
        return f"{self.real(0, 0)} {THRESHOLD}"

    def apply(self, template: str, x: Variable, depth: int = 0) -> str:
        """Fill in the template of an operation."""
        fixed = {"x": x.code, "n": self.n, "rank": x.rank, "fill": DOMAINS[x[1]].fill}

        def fill(slot: re.Match) -> str:
            rank = x.rank if slot[2] == "rank" else int(slot[2] or 0)
            match slot[1]:
                case name if name in fixed:
                    return str(fixed[name])
                case "either":
                    return str(self.chance(0.5))
                case "test":
                    return self.test()
                case "index":
                    return self.index(rank, depth)
                case "real":
                    return self.real(rank, depth)
                case "data" | "wild" as name:
                    return self.data("real" if name == "data" else name, rank)
                case "stray":
                    return self.data("wild" if self.chance(0.2) else "label", rank)
                case "datum":
                    return self.data("low", 0)
            return self.value(slot[1], rank, depth)

        return SLOT.sub(fill, template)

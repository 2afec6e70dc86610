"""Formulas in a normal form, so that two spellings of one function compare equal.

A formula is a sum of numbers times monomials, which are products of powers of atoms.
An atom is a symbol, or a function of a formula that no identity takes apart. Each step
is an identity on the range of the symbols, so equal formulas are equal functions. The
converse can fail, which costs a closed form and never gives a wrong one.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

# Of a formula, in terms and atoms. A density that is affine in a few statistics stays
# far below it, and any other is given up before its products take long to multiply out.
MAX_SIZE = 200
GRID = 5040  # 7!, a multiple of the denominators that people write.
ROUNDING = 4 * np.finfo(float).eps  # What a few operations on literals may leave.

Bounds = tuple[float, float]
UNBOUNDED = -math.inf, math.inf
Monomial = tuple[tuple["Atom", float], ...]  # Atoms and their exponents, in order.


class Unreadable(Exception):
    """A function has no normal form, or may be undefined on its argument's range."""


@dataclass(frozen=True, order=True)
class Formula:
    terms: tuple[tuple[Monomial, float], ...] = ()

    def __hash__(self) -> int:
        return self.digest

    @cached_property
    def digest(self) -> int:
        """Kept, as formulas nest and are keys of each other's terms."""
        return hash(self.terms)

    def __add__(self, other: "Formula | float") -> "Formula":
        return collect(self.terms + lift(other).terms)

    def __mul__(self, other: "Formula | float") -> "Formula":
        other = lift(other)
        for x, y in ((self, other), (other, self)):
            if (c := y.constant) is not None:
                return x if c == 1 else collect((z, a * c) for z, a in x.terms)
        if min(len(self.terms), len(other.terms)) > 1:
            affordable(len(self.terms) * len(other.terms))
        return total(term(a * b, x + y) for x, a in self.terms for y, b in other.terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Formula":
        return self * -1

    def __sub__(self, other: "Formula | float") -> "Formula":
        return self + -other

    def __rsub__(self, other: float) -> "Formula":
        return -self + other

    def __pow__(self, p: float) -> "Formula":
        if p == 1:
            return self
        if p % 1:
            c, powers = positive_parts(self)
        elif p >= 0 and len(self.terms) != 1:
            return math.prod([self] * affordable(int(p)), start=ONE)
        else:
            c, powers = factored(self)
        return term(number(math.pow, c, p), [(a, e * p) for a, e in powers])

    def __abs__(self) -> "Formula":
        if direction := sign(self):
            return self * direction
        c, powers = factored(self)
        return term(abs(c), [(magnitude(a), e) for a, e in powers])

    @property
    def constant(self) -> float | None:
        """The formula's value, if it has no atoms."""
        return None if self.atoms else float(sum(c for _, c in self.terms))

    @cached_property
    def atoms(self) -> tuple["Atom", ...]:
        return tuple(sorted({a for monomial, _ in self.terms for a, _ in monomial}))

    @cached_property
    def symbols(self) -> frozenset["Atom"]:
        return frozenset().union(*(atom.symbols for atom in self.atoms))

    @cached_property
    def size(self) -> int:
        return len(self.terms) + sum(1 + atom.argument.size for atom in self.atoms)

    @property
    def smooth(self) -> bool:
        return all(atom.smooth for atom in self.atoms)

    @cached_property
    def bounds(self) -> Bounds:
        """An interval that holds every value, and may hold more."""
        low = high = 0.0
        for monomial, c in self.terms:
            ends = [c]
            for atom, e in monomial:
                others = power_bounds(atom.bounds, e)
                ends = [x * y if x and y else 0.0 for x in ends for y in others]
                ends = [min(ends), max(ends)]
            low, high = low + ends[0], high + ends[-1]
        return low, high


@dataclass(frozen=True, order=True)
class Atom:
    name: str  # "symbol", "sum", or a function of `jax.lax`.
    argument: Formula = Formula()
    index: int = 0  # Tells symbols apart.
    bounds: Bounds = UNBOUNDED
    random: bool = False  # Whether it depends on a latent that is integrated out.
    # Whether it is an analytic function of continuous latents alone, and so takes any
    # one value with probability zero.
    smooth: bool = False

    @property
    def symbols(self) -> frozenset["Atom"]:
        return frozenset([self]) if self.name == "symbol" else self.argument.symbols

    @property
    def formula(self) -> Formula:
        return (
            self.argument if self.name == "sum" else Formula(((((self, 1.0),), 1.0),))
        )


ONE = Formula((((), 1.0),))


def variable(index: int, bounds: Bounds) -> Formula:
    """A continuous latent, or one element of it."""
    return Atom("symbol", Formula(), index, bounds, random=True, smooth=True).formula


def lift(x: Formula | float) -> Formula:
    return x if isinstance(x, Formula) else collect([((), float(x))])


def affordable(size: int) -> int:
    if size > MAX_SIZE:
        raise Unreadable
    return size


def number(function: Callable[..., float], *arguments: float) -> float:
    try:
        return function(*arguments)
    except (ValueError, OverflowError) as error:
        raise Unreadable from error


def snap(x: float) -> float:
    """Undo the rounding of a simple fraction, so that (x^(1/3))³ is x."""
    if not math.isfinite(x * GRID):
        raise Unreadable
    nearest = round(x * GRID) / GRID
    return nearest if math.isclose(x, nearest, rel_tol=ROUNDING) else x


def add(a: float, b: float) -> float:
    return 0.0 if math.isclose(a, -b, rel_tol=ROUNDING) else snap(a + b)


def collect(terms: Iterable[tuple[Monomial, float]]) -> Formula:
    sums: dict[Monomial, float] = {}
    for monomial, c in terms:
        sums[monomial] = add(sums.get(monomial, 0.0), c)
    return Formula(tuple(sorted(item for item in sums.items() if item[1])))


def total(formulas: Iterable[Formula]) -> Formula:
    return collect(x for formula in formulas for x in formula.terms)


def term(c: float, powers: Iterable[tuple[Atom, float]]) -> Formula:
    """A product of powers, with whole powers of sums multiplied out."""
    exponents: dict[Atom, float] = {}
    for atom, e in powers:
        exponents[atom] = add(exponents.get(atom, 0.0), e)
    opened = [
        (atom, e)
        for atom, e in exponents.items()
        if (atom.name == "sum" and e > 0 and e % 1 == 0)
        or (atom.name == "abs" and e % 2 == 0)
    ]
    kept = sorted(x for x in exponents.items() if x[1] and x not in opened)
    parts = (atom.argument**e for atom, e in opened)
    return math.prod(parts, start=collect([(tuple(kept), c)]))


def call(name: str, argument: Formula, bounds: Bounds = UNBOUNDED) -> Atom:
    affordable(argument.size)
    random = any(atom.random for atom in argument.atoms)
    return Atom(name, argument, 0, bounds, random, argument.smooth and name != "abs")


def power_bounds(bounds: Bounds, p: float) -> Bounds:
    low, high = bounds
    if p == 1:
        return bounds
    if low < 0 and (high > 0 or p % 1):
        return UNBOUNDED if p % 2 == 1 else (0.0, math.inf)
    with np.errstate(all="ignore"):
        ends = np.abs(bounds) ** p * (-1 if low < 0 and p % 2 else 1)
    return float(ends.min()), float(ends.max())


def factored(f: Formula) -> tuple[float, Monomial]:
    """Write a formula as one term, in which what does not factor is a "sum" atom."""
    if not f.terms:
        raise Unreadable
    if len(f.terms) == 1:
        return f.terms[0][1], f.terms[0][0]
    least = ((a, min(dict(x).get(a, 0.0) for x, _ in f.terms)) for a in f.atoms)
    if common := tuple((a, e) for a, e in least if e):
        inverse = tuple((a, -e) for a, e in common)
        c, rest = factored(total(term(c, x + inverse) for x, c in f.terms))
        return c, common + rest
    if pair := linear_factor(f):
        (a, x), (b, y) = map(factored, pair)
        return a * b, x + y
    c = f.terms[0][1]
    c = -c if (f * c).bounds[1] <= 0 else c
    rest = collect((x, a / c) for x, a in f.terms)
    return c, ((call("sum", rest, rest.bounds), 1.0),)


def linear_factor(f: Formula) -> tuple[Formula, Formula] | None:
    """Split a polynomial in one atom at a root that is a simple fraction."""
    by_degree = {sum(e for _, e in monomial): c for monomial, c in f.terms}
    degree = affordable(int(max(by_degree)))
    if len(f.atoms) > 1 or degree < 2 or any(e % 1 for e in by_degree):
        return None
    x = f.atoms[0].formula
    coefficients = [by_degree.get(e, 0.0) for e in range(degree, -1, -1)]
    for root in np.round(np.roots(coefficients).real * GRID) / GRID:
        quotient, _ = np.polydiv(coefficients, [1, -root])
        other = total(x**e * c for e, c in enumerate(quotient[::-1].tolist()))
        if other * (x - root) == f:
            return x - root, other
    return None


def tight_bounds(f: Formula) -> Bounds:
    """Bounds that also use the factors of a formula, to find its sign."""
    low, high = f.bounds
    if low < 0 < high and len(f.terms) > 1:
        with suppress(Unreadable):
            c, powers = factored(f)
            others = Formula(((powers, c),)).bounds
            return max(low, others[0]), min(high, others[1])
    return low, high


def sign(f: Formula) -> int:
    """1 if a formula is never negative, −1 if never positive, and 0 if not known."""
    low, high = tight_bounds(f)
    return 1 if low >= 0 else -1 if high <= 0 else 0


def magnitude(atom: Atom) -> Atom:
    """The absolute value of an atom."""
    low, high = atom.bounds
    if low >= 0:
        return atom
    if high <= 0:
        return call("sum", -atom.formula, (-high, -low))
    return call("abs", atom.formula, (0.0, max(-low, high)))


def positive_parts(f: Formula) -> tuple[float, Monomial]:
    """Factor the argument of a root or logarithm into parts that are never negative.

    Known factors of either sign stay together, so that they give NaN where f does.
    """
    c, powers = factored(f)
    parts, unsigned = [], []
    for atom, e in powers:
        low, high = atom.bounds
        if low < 0 < high and e % 2:
            unsigned.append((atom, e))
        else:
            parts.append((magnitude(atom), e))
            c = -c if low < 0 and e % 2 else c
    if any(atom.random for atom, _ in unsigned) or (c < 0 and not unsigned):
        raise Unreadable
    if unsigned:
        known = term(math.copysign(1, c), unsigned)
        parts.append((call("sum", known, (0.0, math.inf)), 1.0))
    return abs(c), tuple(parts)


def log(f: Formula) -> Formula:
    c, powers = positive_parts(f)
    return total(log_of_atom(atom) * e for atom, e in powers) + number(math.log, c)


def log_of_atom(atom: Atom) -> Formula:
    if atom.name == "exp":
        return atom.argument
    for kink in (x for a in atom.argument.atoms for x in a.argument.atoms):
        # Logistic densities write log(1 + eᵘ) as max(u, 0) + log(1 + exp(−|u|)).
        if kink.name == "abs" and atom.argument == exp(kink.formula) + 1:
            return log(exp(kink.argument) + 1) + (kink.formula - kink.argument) * 0.5
    low, high = (math.log(x) if x > 0 else -math.inf for x in atom.bounds)
    return call("log", atom.formula, (low, high)).formula


def exp(f: Formula) -> Formula:
    """Numbers stay inside a known exponential, where they keep it from overflowing."""

    def power(argument: Formula, p: float) -> Formula:
        with np.errstate(over="ignore"):
            low, high = np.exp(argument.bounds).tolist()
        return term(1, [(call("exp", argument, (low, high)), p)])

    parts, known = [], []
    for monomial, c in f.terms:
        if not monomial:
            parts.append(lift(number(math.exp, c)))
        elif [(atom.name, e) for atom, e in monomial] == [("log", 1)]:
            parts.append(monomial[0][0].argument ** c)
        elif any(atom.random for atom, _ in monomial):
            parts.append(power(term(1, monomial), c))
        else:
            known.append((monomial, c))
    return math.prod(parts, start=power(collect(known), 1) if known else ONE)


def circle(f: Formula) -> tuple[Formula, Formula]:
    """The cosine and the sine, by the rule for a sum of angles."""
    cos, sin = ONE, Formula()
    for monomial, c in f.terms:
        if monomial:
            angle = term(abs(c), monomial)
            x, y = (call(name, angle, (-1.0, 1.0)).formula for name in ("cos", "sin"))
        else:
            x, y = lift(math.cos(abs(c))), lift(math.sin(abs(c)))
        y *= math.copysign(1, c)
        cos, sin = cos * x - sin * y, sin * x + cos * y
    return cos, sin


def maximum(f: Formula, g: Formula) -> Formula:
    return (f + g + abs(f - g)) * 0.5


# By the name of a primitive, or of a function of JAX's with a derivative of its own.
FUNCTIONS: dict[str, Callable[..., Formula]] = {
    "abs": abs,
    "add": Formula.__add__,
    "add_any": Formula.__add__,
    "cos": lambda x: circle(x)[0],
    "cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "div": lambda x, y: x * y**-1,
    "exp": exp,
    "exp2": lambda x: exp(x * math.log(2)),
    "expm1": lambda x: exp(x) - 1,
    "log": log,
    "log1p": lambda x: log(x + 1),
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "logaddexp": lambda x, y: log(exp(x) + exp(y)),
    "logistic": lambda x: (exp(-x) + 1) ** -1,
    "logit": lambda x: log(x) - log(1 - x),
    "max": maximum,
    "min": lambda x, y: -maximum(-x, -y),
    "mul": Formula.__mul__,
    "neg": Formula.__neg__,
    "pow": lambda x, y: exp(y * log(x)) if y.constant is None else x**y.constant,
    "rsqrt": lambda x: x**-0.5,
    "sin": lambda x: circle(x)[1],
    "sinh": lambda x: (exp(x) - exp(-x)) * 0.5,
    "sqrt": lambda x: x**0.5,
    "square": lambda x: x**2,
    "sub": Formula.__sub__,
    "sum": lambda x: x,
    "tanh": lambda x: 1 - 2 * (exp(x * 2) + 1) ** -1,
    "xlog1py": lambda x, y: x * log(y + 1),
    "xlogy": lambda x, y: x * log(y),
} | {
    name: lambda x, name=name: call(name, x).formula
    for name in ("asinh", "atan", "digamma", "erf", "erfc", "lgamma")
}


def substitute(f: Formula, values: Mapping[Atom, Formula]) -> Formula:
    """Put formulas in the place of some symbols."""

    def rebuilt(atom: Atom) -> Formula:
        if atom.name == "symbol" or atom.symbols.isdisjoint(values):
            return values.get(atom, atom.formula)
        return FUNCTIONS[atom.name](substitute(atom.argument, values))

    return total(
        math.prod((rebuilt(atom) ** e for atom, e in monomial), start=lift(c))
        for monomial, c in f.terms
    )

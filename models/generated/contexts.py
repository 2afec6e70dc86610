"""Write plates, handlers and control flow around other statements."""

from collections.abc import Callable

from models.generated.domains import DOMAINS
from models.generated.sites import in_plates, plate_rank
from models.generated.writer import THRESHOLD, Variable, Writer

Body = Callable[[], None]

# The handlers that apply to a block of statements.
HANDLERS = {
    "scale": "scale={positive}",
    "mask": "mask={mask}",
    "scope": "prefix='{name}'",
    "seed": "rng_seed=1",
    "infer_config": "config_fn=lambda site: {{'note': 1}}",
    "trace": "",
    "block": "hide=['nothing']",
}


def handler(w: Writer, body: Body, names: tuple[str, ...] = tuple(HANDLERS)) -> None:
    name = w.choose(("scale", "mask") * 3 + names)
    rank = plate_rank(w) * w.chance(0.7)
    options = {"name": w.name("part")}
    if name == "scale" and (w.scope.in_cond or w.scope.scans):
        options["positive"] = "0.6"  # NumPyro's control flow takes it for static.
    elif name == "scale":  # It may depend on a latent.
        value = w.value if w.chance(0.2) else w.data
        options["positive"] = in_plates(w, value("positive", rank), rank, 0)
    elif name == "mask":
        mask = (
            w.data("mask", rank)
            if w.chance(0.8)
            else f"({w.real(rank, 0)} {THRESHOLD})"
        )
        options["mask"] = in_plates(w, mask, rank, 0)
    with w.block(f"with handlers.{name}({HANDLERS[name].format(**options)}):"):
        body()


def plates(w: Writer, body: Body) -> None:
    a, b, rows = w.name("p"), w.name("p"), w.name("rows")
    some = f"plate('{a}', {w.n}, subsample_size=batch({w.choose([1, w.n - 1])}))"
    header, dims = w.choose(
        [(f"plate('{a}', {w.n})", (-1,))] * 4
        + [(f"{some} as {rows}", (-1,))] * 2
        + [
            (f"plate('{a}', {w.n}, dim=-2)", (-2,)),
            (f"plate('{a}', {w.n}), plate('{b}', {w.n})", (-1, -2)),
            (f"plate('{a}', {w.n}, dim=-2), plate('{b}', {w.n}, dim=-1)", (-2, -1)),
            (f"{some} as {rows}, plate('{b}', {w.n})", (-1, -2)),
            (f"numpyro.plate_stack('{a}', [{w.n}, {w.n}])", (-1, -2)),
        ]
    )
    with w.block(f"with {header}:", plates=dims, rows=rows * (rows in header)):
        body()


def result(w: Writer, body: Body) -> Variable:
    """Write a function's body, and pick what it returns."""
    before = len(w.scope.variables)
    body()
    if len(w.scope.variables) > before:
        return w.scope.variables[-1]
    return Variable(w.real(0, 0), "real", 0)


def next_carry(w: Writer, out: Variable, domain: str, rank: int) -> str:
    if domain == "label":
        return w.index(rank, 0)
    if out.lies_in(domain) and DOMAINS[out.domain].fill and w.chance(0.7):
        return w.moved(out, rank, 0)
    return w.value(domain, rank)


def scan(w: Writer, body: Body) -> None:
    """Carry a counter and the last one or two states."""
    step, t, last, path = map(w.name, ("step", "t", "last", "path"))
    domain, rank = w.choose(["real", "real", "positive", "label"]), int(w.chance(0.4))
    typed = f"jnp.asarray({{}}, {'int' if domain == 'label' else 'float'})".format
    states, xs = [w.name("old") for _ in range(1 + w.chance(0.25))], []
    first = w.index(rank, 0) if domain == "label" else w.value(domain, rank, 0)
    with w.block(f"def {step}(carry, row):", xs=xs, scans=w.scope.scans + 1):
        w.emit(f"{t}, {', '.join(states)} = carry")
        if w.steps <= w.n and w.chance(0.3):
            w.define(Variable(t, "label", 0))
        for state in states:
            w.define(Variable(state, domain, rank))
        out = result(w, body)
        carried = ", ".join([*states[1:], typed(next_carry(w, out, domain, rank))])
        w.emit(f"return ({t} + 1, {carried}), {out.code}")
    start = ", ".join([typed(first)] * len(states))
    rows = ", ".join(f"{name}={name}" for name in xs)
    options = f"length={w.steps}" + ", reverse=True" * w.chance(0.3)
    options += ", history=2" * (len(states) > 1)
    w.emit(f"{last}, {path} = scan({step}, (0, {start}), dict({rows}), {options})")
    w.emit(f"deterministic('{path}', {path})")
    w.define(Variable(f"{last}[-1]", domain, rank))
    if w.steps == w.n and out.rank < 2:
        w.define(Variable(path, out.domain, out.rank + 1))


def cond(w: Writer, body: Body) -> None:
    branch, name, rank = w.name("branch"), w.name("chosen"), int(w.chance(0.4))
    test, operand, u = w.test(), w.real(rank, 0), w.name("u")
    with w.block(f"def {branch}({u}):", in_cond=True):
        w.define(Variable(u, "real", rank))
        out = result(w, body)
        w.emit(f"return {out.code}")
    w.emit(f"{name} = cond({test}, lambda u: {branch}(u + 1), {branch}, {operand})")
    w.define(out._replace(code=name))


def surround(w: Writer, body: Body, scans: int) -> None:
    """Nest a body in up to so many scans and other contexts, as NumPyro allows."""
    layers: list[Callable[[Writer, Body], None]] = []
    flow = [scan] * w.rng.binomial(scans, 0.25) + [cond] * w.chance(0.1)
    if flow and w.chance(0.2):
        # A `scope` would rename their sites too late for NumPyro to give them values.
        layers.append(lambda w, body: handler(w, body, ("seed", "infer_config")))
    layers += flow[:: w.choose([1, 1, -1])]
    inner = [plates] * w.chance(0.5) + [handler] * w.rng.choice(3, p=[0.7, 0.25, 0.05])
    layers += [inner[i] for i in w.rng.permutation(len(inner))]

    def nest(depth: int) -> None:
        if depth == len(layers):
            return body()
        layers[depth](w, lambda: nest(depth + 1))

    nest(0)

"""Write one site, in any of the ways that NumPyro offers."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from models.generated.domains import DISCRETE, DOMAINS
from models.generated.recipes import PARTS, Recipe
from models.generated.writer import SLOT, Variable, Writer

WHOLE_ARGUMENT = re.compile(r"x\d+|row\['x\d+'\]")


class Written(NamedTuple):
    """A distribution."""

    code: str
    domain: str
    batch: int  # Its number of batch axes.
    event: int


def plate_rank(w: Writer) -> int:
    return len(w.scope.plates)


def in_plates(w: Writer, code: str, batch: int, event: int) -> str:
    """Line up the batch axes of a whole array with the plates."""
    if batch and w.scope.plates == (-2,):
        return f"{code}[:, None]"
    if batch and w.scope.rows:
        if w.scope.plates == (-1,) and w.chance(0.5):
            return f"jnp.asarray({code})[{w.scope.rows}]"
        return f"numpyro.subsample({code}, event_dim={event})"
    return code


def parameter(w: Writer, domain: str, batch: int, event: int) -> str:
    if w.scope.batched and batch and not event and DOMAINS[domain].links:
        return w.choose(DOMAINS[domain].links).format(w.choose(w.scope.batched))
    return in_plates(w, w.value(domain, batch + event), batch, event)


def instantiate(w: Writer, recipe: Recipe) -> Written:
    """Fill in a recipe."""
    most = plate_rank(w) or int(w.chance(0.6)) + (w.chance(0.15) and not recipe.event)
    ranks = [0]

    def fill(slot: re.Match) -> str:
        if slot[1] == "n":
            return str(w.n)
        if slot[1] in PARTS:
            return SLOT.sub(fill, w.choose(PARTS[slot[1]]))
        ranks.append(most * recipe.batched * w.chance(0.75))
        return parameter(w, slot[1], ranks[-1], int(slot[2] or DOMAINS[slot[1]].event))

    return Written(SLOT.sub(fill, recipe.code), recipe.domain, max(ranks), recipe.event)


def wrapped(w: Writer, d: Written) -> Written:
    """Apply `expand`, `mask` and `to_event`, in any order."""
    for wrapper in w.rng.permutation(["expand", "mask", "to_event"]):
        if wrapper == "mask" and w.chance(0.1):
            mask = in_plates(w, w.data("mask", d.batch), d.batch, 0)
            d = d._replace(code=f"{d.code}.mask({mask})")
        elif w.scope.plates:
            continue
        elif wrapper == "expand" and w.chance(0.15 if d.batch else 0.6):
            shape = (w.n,) * (d.batch + 1)
            d = d._replace(code=f"{d.code}.expand({shape})", batch=d.batch + 1)
        elif wrapper == "to_event" and d.batch and w.chance(0.2):
            d = Written(f"{d.code}.to_event(1)", d.domain, d.batch - 1, d.event + 1)
    return d


def observations(w: Writer, d: Written, batch: int) -> str:
    sliced = w.scope.scans > 0
    code = w.argument(w.draw(d.domain, batch + d.event, sliced), sliced)
    return in_plates(w, code, batch, d.event)


def keep(w: Writer, name: str, d: Written, batch: int) -> None:
    """Let later statements use a site's value."""
    code = f"{name}[:, 0]" if w.scope.plates == (-2,) else name
    x = Variable(code, d.domain, batch + d.event)
    if d.domain in ("pair", "tally"):
        x = Variable(f"({code}[..., 0] * 0.5)", "real", x.rank - 1)
    if not w.scope.rows:
        w.define(x)
    elif x.rank == batch:
        code = f"({x.code} * 0.7)" if x.domain in DISCRETE else x.code
        w.scope = replace(w.scope, batched=(*w.scope.batched, code))


def latent(w: Writer, recipe: Recipe) -> None:
    d, name = wrapped(w, instantiate(w, recipe)), w.name("z")
    batch, options, handler = max(d.batch, plate_rank(w)), "", ""
    if not w.scope.plates and w.chance(0.06):
        batch, options = batch + 1, f", sample_shape=({w.n},)"
    elif d.domain in DISCRETE and w.chance(0.3):
        options = ", infer={'enumerate': 'parallel'}"
    elif w.chance(0.12):
        handler = w.choose(list(OVERRIDES.values())).format(
            name=name, d=d.code, x=f"jnp.asarray({observations(w, d, batch)})"
        )
    statement = f"{name} = sample('{name}', {d.code}{options})"
    if handler:
        with w.block(f"with {handler}:"):
            w.emit(statement)
    else:
        w.emit(statement)
    keep(w, name, d, batch)


# The handlers that give one latent a value `x`.
OVERRIDES = {
    "condition": "handlers.condition(data={{'{name}': {x}}})",
    "substitute": "handlers.substitute(data={{'{name}': {x}}})",
    "do": "handlers.do(data={{'{name}': {x}}})",
    "replay": "handlers.replay(trace={{'{name}': "
    "dict(type='sample', is_observed=False, infer={{}}, value={x})}})",
    "block": "handlers.block(hide=['{name}']), "
    "handlers.condition(data={{'{name}': {x}}})",
}


def observed(w: Writer, recipe: Recipe) -> None:
    d, name = wrapped(w, instantiate(w, recipe)), w.name("y")
    batch = plate_rank(w) or d.batch + w.chance(0.15 if d.batch else 0.7)
    finite = d.domain not in ("count", "few", "tally")
    if finite and not w.scope.rows and w.scope.scans < 2 and w.chance(0.1):
        return partly_observed(w, d, name)
    if d.domain in ("real", "positive", "unit") and w.chance(0.08):
        value = in_plates(w, w.value(d.domain, batch + d.event), batch, d.event)
    else:
        value = observations(w, d, batch)
        if WHOLE_ARGUMENT.fullmatch(value):
            w.outcomes.append(list(w.arguments)[-1])
    w.emit(f"sample('{name}', {d.code}, obs={value})")


def partly_observed(w: Writer, d: Written, name: str) -> None:
    batch, sliced = plate_rank(w) or d.batch, w.scope.scans > 0
    seen, x = w.draw("mask", batch, sliced), w.draw(d.domain, batch + d.event, sliced)
    if x.dtype == float and w.chance(0.5):
        x = np.where(seen.reshape(seen.shape + (1,) * d.event), x, np.nan)
    mask = in_plates(w, w.argument(seen, sliced), batch, 0)
    value = in_plates(w, w.argument(x, sliced), batch, d.event)
    w.emit(f"{name} = sample('{name}', {d.code}, obs={value}, obs_mask={mask})")
    keep(w, name, d, batch)


def unconditioned(w: Writer) -> None:
    d, name = instantiate(w, Recipe("{located}", "real")), w.name("z")
    value = observations(w, d, batch := max(d.batch, plate_rank(w)))
    with w.block("with handlers.uncondition():"):
        w.emit(f"{name} = sample('{name}', {d.code}, obs={value})")
    keep(w, name, d, batch)


def factor(w: Writer) -> None:
    batch = plate_rank(w) or int(w.chance(0.5))
    w.emit(f"factor('{w.name('f')}', -{parameter(w, 'real', batch, 0)} ** 2)")


REPARAMS = {
    "LocScaleReparam": ("0", Recipe("{located}", "real")),
    "TransformReparam": (
        "",
        Recipe("dist.TransformedDistribution({located}, {elementwise})", "inner"),
    ),
    "ProjectedNormalReparam": ("", Recipe("dist.ProjectedNormal({real:1})", "real", 1)),
    "CircularReparam": ("", Recipe("dist.VonMises({real}, {positive})", "real")),
    "ExplicitReparam": (
        "transforms.AffineTransform(1.0, 2.0)",
        Recipe("{located}", "real"),
    ),
    "DiscreteCosineReparam": (
        "",
        Recipe("dist.GaussianRandomWalk({positive}, {n})", "real", 1),
    ),
    "HaarReparam": ("", Recipe("dist.Normal({real:1}).to_event(1)", "real", 1)),
}


def reparameterised(w: Writer) -> None:
    kind = w.choose(["LocScaleReparam"] * 3 + list(REPARAMS))
    (options, recipe), name = REPARAMS[kind], w.name("z")
    if kind == "LocScaleReparam":  # Without a number it adds a param.
        options = w.choose(["0", "0.4"] + [""] * (not w.scope.scans))
    d = instantiate(w, recipe)
    config = f"{{'{name}': reparam.{kind}({options})}}"
    with w.block(f"with handlers.reparam(config={config}):"):
        w.emit(f"{name} = sample('{name}', {d.code})")
    keep(w, name, d, max(d.batch, plate_rank(w)))


def lifted(w: Writer) -> None:
    d, name = instantiate(w, Recipe("{located}", "real")), w.name("z")
    with w.block(f"with handlers.lift(prior={d.code}):"):
        w.emit(f"{name} = param('{name}', 0.0)")
    keep(w, name, d, max(d.batch, plate_rank(w)))


def constrained(w: Writer, recipe: Recipe, route: str) -> None:
    """A site on a constraint: a `param`, a flat latent or a transformed one."""
    d, name = instantiate(w, recipe._replace(batched=False)), w.name("z")
    constraint, event = f"constraints.{d.code}", (w.n,) * d.event
    if route == "param":
        batch = int(w.chance(0.5))
        initial = f"start(c, {(w.n,) * batch + event})"
        w.emit(f"c = {constraint}")
        w.emit(f"{name} = param('{name}', {initial}, constraint=c)")
        return keep(w, name, d, batch)
    code = {
        "flat": f"dist.ImproperUniform({constraint}, (), {event})",
        "pushed": f"pushed({constraint}, {event})",
    }[route]
    d = wrapped(w, d._replace(code=code))
    w.emit(f"{name} = sample('{name}', {d.code})")
    if route == "flat":
        axes = tuple(range(-d.event, 0))
        w.emit(f"factor('{name} prior', -jnp.sum({name} ** 2 / 2, {axes}))")
    keep(w, name, d, max(d.batch, plate_rank(w)))

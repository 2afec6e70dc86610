"""Decide which fitted latents still apply when a model gets new arguments."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import filterfalse

import numpy as np
from numpy.typing import ArrayLike

from cvi.devices.arrays import is_traced
from cvi.graph.analyse.axes import ABSENT, MIXED, follow
from cvi.graph.expression import Node, ancestry, inputs_of
from cvi.graph.model import Data, Model
from cvi.results.outline import LATENT, OBSERVED, Outline, SiteOutline, with_role

# How a latent with an entry for each observation is tied to the rows.
LOCAL = "local"  # Each entry belongs to its row alone.
SERIES = "series"  # Rows depend on each other's entries, as in time or space.
UNCLEAR = "unclear"  # The shapes agree, perhaps by chance.
WIDE = "wide"  # One entry for each row or column of a table of observations.
LOOSE = "loose"  # For some of the rows: a series' innovations, or imputed values.
LEAST_SERIES = 10  # Rows; with fewer, coefficients are often nearly as many.


@dataclass(frozen=True)
class Checksum:
    """Enough to recognise a training array, but not to recover it."""

    shape: tuple[int, ...]
    digest: str

    @classmethod
    def of(cls, x: ArrayLike) -> "Checksum":
        with np.errstate(over="ignore"):
            rounded = np.ascontiguousarray(x, "<f4")
        return cls(np.shape(x), hashlib.sha256(rounded.tobytes()).hexdigest())

    def begins(self, x: ArrayLike) -> bool:
        """Whether x is the training array, or that array extended."""
        if np.ndim(x) != len(self.shape):
            return False
        return Checksum.of(np.asarray(x)[tuple(map(slice, self.shape))]) == self


def find_ties(outline: Outline, model: Model) -> dict[str, str]:
    """Classify the latents that have an entry for each observation."""
    ties, observed = {}, with_role(outline, OBSERVED)
    imputed = set_into(model, observed)
    for name in with_role(outline, LATENT):
        latent = outline[name]
        sites = [n for n in observed if is_by_row(latent, outline[n])]
        if not sites:
            if any(is_along_table(latent, outline[n]) for n in observed):
                ties[name] = WIDE
            elif name in imputed or any(
                is_lagged(latent, outline[n]) for n in observed
            ):
                ties[name] = LOOSE
            continue
        factors = model.factors_of([name])
        found = follow(model.latents[name].node, 0, [f.log_prob for f in factors])
        axes = dict(zip((factor.name for factor in factors), found, strict=True))
        aligned = any(axes.get(site) not in (ABSENT, MIXED) for site in sites)
        plated = any(set(latent.plates) & set(outline[n].plates) for n in sites)
        if MIXED not in found and (aligned or plated):
            ties[name] = LOCAL
        else:
            ties[name] = SERIES if aligned or plated or latent.scanned else UNCLEAR
    return ties


def is_by_row(latent: SiteOutline, observed: SiteOutline) -> bool:
    rows = observed.batch_shape or observed.shape
    return math.prod(rows) > 1 and latent.shape[: len(rows)] == rows


def is_along_table(latent: SiteOutline, observed: SiteOutline) -> bool:
    rows = observed.batch_shape or observed.shape
    plated = bool(set(latent.plates) & set(observed.plates))
    return len(rows) > 1 and (plated or latent.shape[:1] == rows[:1] != (1,))


def is_lagged(latent: SiteOutline, observed: SiteOutline) -> bool:
    """Whether their first axes are within a tenth of each other."""
    entries, rows = (x.shape[0] if x.shape else 0 for x in (latent, observed))
    return rows >= LEAST_SERIES and abs(entries - rows) <= rows / LEAST_SERIES


def set_into(model: Model, observed: list[str]) -> set[str]:
    """The latents that fill gaps in an array of data, as by `x.at[gaps].set`."""
    found = set()
    for equation in ancestry(model.factors[name].log_prob for name in observed):
        if equation.name == "scatter":
            array, _, values = equation.inputs
            if not array.unknowns and not inputs_of([array]).isdisjoint(model.data):
                found |= values.unknowns
    return {x for x in found & model.latents.keys() if model.latents[x].shape}


def find_masks(
    model: Model, data: Data, arrays: Mapping[str, ArrayLike]
) -> dict[str, set[str]]:
    """The arguments that only mask or scale, each with the sites that it acts on.

    They choose among the rows, and so do not make them new.
    """
    factors = model.factors.values()
    weighing = {f.name: inputs_of([f.weight]) for f in factors if f.weight}

    def is_flag(node: Node) -> bool:
        return node.aval.dtype == bool

    others = inputs_of([x for f in factors for x in f.parameters])
    others |= set(filterfalse(is_flag, inputs_of([f.value for f in factors], is_flag)))
    masks = {}
    for key, array in arrays.items() if weighing else ():
        pairs = zip(model.data, data, strict=True)
        nodes = {node for node, x in pairs if np.array_equal(x, array)}
        sites = {name for name, found in weighing.items() if nodes & found}
        if sites and not nodes & others:
            masks[key] = sites
    return masks


def outdated(
    ties: dict[str, str],
    checksums: dict[str, Checksum],
    before: Outline,
    now: Outline,
    arrays: Mapping[str, ArrayLike],
    masks: Mapping[str, set[str]],
) -> tuple[list[str], dict[str, str]]:
    """The latents that were fitted to other rows, and a warning for each in doubt."""
    names, doubts = [], {}
    for name, tie in ties.items():
        if name not in now:
            continue
        rows = before[name].batch_shape or before[name].shape
        along = [
            key
            for key, checksum in checksums.items()
            if key in arrays
            and (tie == LOOSE or set(checksum.shape) & (set(rows) - {1}))
            and (key not in masks or name in masks[key])
        ]
        if is_traced([arrays[key] for key in along]):
            if tie in (WIDE, LOOSE):
                continue
            raise ValueError(
                f"{name!r} was fitted row by row, and traced arguments cannot tell "
                "whether their rows are the same. Pass concrete arrays, outside jit."
            )
        changed = [key for key in along if not checksums[key].begins(arrays[key])]
        resized = now[name].shape != before[name].shape
        if tie in (WIDE, LOOSE):
            if changed:
                doubts[name] = BY_POSITION.format(name, changed[0])
        elif tie == LOCAL and resized and (changed or not along):
            names.append(name)
        elif changed and tie == UNCLEAR and not resized:
            doubts[name] = KEPT.format(name, changed[0])
        elif changed:
            names.append(name)
            doubts[name] = REDRAWN.format(name, changed[0])
    return names, doubts


REDRAWN = (
    "{0!r} was fitted row by row and the argument {1!r} has changed, so the rows count "
    "as new and {0!r} is drawn from its prior given its parents. To continue from the "
    "fitted rows, append the new ones to the training arrays; to hold some out, change "
    "nothing but a mask. To keep {0!r} whatever the arguments, pass Fit.sample's draws "
    "to numpyro.infer.Predictive."
)
KEPT = (
    "{0!r} has as many entries as there are observations, and keeps its fitted values "
    "although the argument {1!r} has changed. If it belongs to the rows, as in a "
    "whitened GP, append the new rows to the training arrays instead."
)
BY_POSITION = (
    "{0!r} keeps its fitted values, matched by position, although the argument {1!r} "
    "has changed. If these are new subjects, documents or rows, append them to the "
    "training arrays instead."
)

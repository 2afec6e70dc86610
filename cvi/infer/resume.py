"""Carry q from one run to another, as flat arrays that a saved fit can hold."""

from collections.abc import Mapping

import jax
import numpy as np

from cvi.blocks.block import Held, Q
from cvi.blocks.conditional import FIELD
from cvi.engine.climb import Climb
from cvi.engine.search import Search

Saved = Mapping[str, np.ndarray]


def flatten(q: Q) -> dict[str, np.ndarray]:
    return {
        f"{name}/{index}": np.asarray(leaf)
        for name, eta in q.items()
        for index, leaf in enumerate(jax.tree.leaves(eta))
    }


def restore(saved: Saved, fresh: Q) -> dict[str, Held]:
    """The blocks of a fresh start that the saved arrays still fit."""
    found = {}
    for name, held in fresh.items():
        blank = flatten({name: held})
        if blank and blank.keys() <= saved.keys():
            # Each pseudo-observation stands alone, so rows may have come or gone.
            arrays = [
                overlaid(saved[key], x) if name == FIELD else saved[key]
                for key, x in blank.items()
            ]
            if [x.shape for x in arrays] == [x.shape for x in blank.values()]:
                found[name] = jax.tree.structure(held).unflatten(arrays)
    return found


def overlaid(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The old entries where both have one, and the new ones elsewhere."""
    if old.ndim != new.ndim:
        return new
    shared, new = tuple(map(slice, np.minimum(old.shape, new.shape))), new.copy()
    new[shared] = old[shared]
    return new


def resume(search: Search, saved: Saved, optional: bool) -> None:
    """Climb from an earlier q, unless it is `optional` and begins below a fresh one."""
    fresh = search.start(0) if saved else {}
    if not (found := restore(saved, fresh)):
        return
    q = {**fresh, **found}
    if not optional or not first_elbo(search, q) < first_elbo(search, fresh):
        search.attempt(q).resumed = True


def first_elbo(search: Search, q: Q) -> float:
    return float(search.advance(Climb(search.begin(q))).shares.sum())

"""Carry q from one run to another, as flat arrays that a saved fit can hold."""

from collections.abc import Mapping

import jax
import numpy as np

from cvi.blocks.block import Q


def flatten(q: Q) -> dict[str, np.ndarray]:
    return {
        f"{name}/{index}": np.asarray(leaf)
        for name, eta in q.items()
        for index, leaf in enumerate(jax.tree.leaves(eta))
    }


def restore(saved: Mapping[str, np.ndarray], fresh: Q) -> Q:
    """Replace each block of a fresh start whose saved arrays still fit it."""
    q = dict(fresh)
    for name, eta in fresh.items():
        blank = flatten({name: eta})
        if all(
            key in saved and saved[key].shape == x.shape for key, x in blank.items()
        ):
            q[name] = jax.tree.structure(eta).unflatten(saved[key] for key in blank)
    return q

"""Check a reading's data before any fitting."""

import warnings
from collections import Counter
from dataclasses import replace

import jax

from cvi.devices.arrays import afresh, own_copy
from cvi.devices.sharded import is_sharded
from cvi.graph.check import missing
from cvi.graph.check.indices import check_indices
from cvi.graph.check.values import check_values
from cvi.graph.expression import ancestry
from cvi.graph.model import Model
from cvi.graph.primitives import nested
from cvi.graph.read.arguments import named_arrays
from cvi.graph.read.reader import Reading

MANY_SITES = 40  # Of one kind; so many take about half a minute to compile.


def screen(reading: Reading) -> Reading:
    """Refuse invalid data, set masked NaN aside, and copy the rest to the device."""
    views = afresh(list(reading.data))
    key, model = reading.fingerprint, reading.build()
    refuse_noise(model)
    warn_of_params(model)
    warn_of_keys(model)
    warn_of_loops(model)
    check_values(model, views)
    if places := missing.gaps(model, views):
        filled = missing.fill_gaps(model, places)
        if missing.is_faithful(model, filled, views):
            key, model = (key, places), filled
    check_indices(
        model, views, named_arrays(reading.function, reading.arguments(views))
    )
    if not any(map(is_sharded, views)):
        views = list(map(own_copy, views))
    return replace(reading, data=views, fingerprint=key, build=lambda: model)


def refuse_noise(model: Model) -> None:
    """One draw of such noise would stand in, unseen, for all."""
    for name in filter(model.random.__contains__, model.factors):
        raise ValueError(
            f"Site {name!r} depends on random numbers that cannot be fitted. They come "
            "from numpyro.prng_key(), or from a sample site that NumPyro cannot give a "
            "value: one that handlers.block hides, that lies in nested scans, or that "
            "handlers.scope renames from outside a scan or cond. Draw them by "
            "numpyro.sample in plain view, or pass them as data."
        )


def warn_of_params(model: Model) -> None:
    for param in model.params.values():
        if param.scanned:
            warnings.warn(
                f"The param {param.name!r} is declared inside a scan, where NumPyro "
                "always uses its initial value. To fit it, declare it before the scan.",
                stacklevel=2,
            )


def warn_of_keys(model: Model) -> None:
    """A key gives other numbers in float64 than in its author's float32."""
    if jax.enable_x64.get_global():
        return
    equations = ancestry(factor.log_prob for factor in model.factors.values())
    if any(
        eqn.params.get("bit_width") == 64 for eqn in nested(e.source for e in equations)
    ):
        warnings.warn(
            "The model draws numbers from a fixed key. They are not the same in the "
            "float64 of a fit as in float32, so NumPyro will see another model than "
            "was fitted. Pass them as data, or draw them with dtype=jnp.float32.",
            stacklevel=2,
        )


def warn_of_loops(model: Model) -> None:
    """Each site is compiled on its own, so a Python loop over rows takes minutes."""
    kinds = Counter(factor.kind for factor in model.factors.values())
    for kind, count in kinds.most_common(1):
        if count >= MANY_SITES:
            names = [f.name for f in model.factors.values() if f.kind is kind]
            warnings.warn(
                f"The model has {count} {kind.__name__} sites, from {names[0]!r} to "
                f"{names[-1]!r}, and each is compiled on its own, which is slow. If a "
                "Python loop makes them, one site in a numpyro.plate, or a scan, would "
                "be much faster.",
                stacklevel=2,
            )

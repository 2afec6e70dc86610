"""Check a reading's data before any fitting."""

from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

import jax
import numpy as np

from cvi.devices.sharded import is_sharded
from cvi.graph import missing
from cvi.graph.checks import check_indices, check_values
from cvi.graph.model import Model
from cvi.graph.reader import Reading

# A graph is built once for as long as a program or a fit holds it.
models: WeakValueDictionary[Hashable, Model] = WeakValueDictionary()


def screen(reading: Reading) -> Reading:
    """Refuse invalid data, set masked NaN aside, and copy the rest to the device."""
    # JAX mistakes the type of a NumPy array that it has met in another precision.
    views = [
        np.asarray(x).view() if isinstance(x, np.ndarray) else x for x in reading.data
    ]
    key, model = reading.fingerprint, built(reading.fingerprint, reading.build)
    check_values(model, views)
    if places := missing.gaps(model, views):
        # The filled graph shares nodes with this one, so its key keeps this one alive.
        filled = built((model, places), lambda: missing.fill(model, places))
        if missing.is_faithful(model, filled, views):
            key, model = (key, places), filled
    check_indices(model, views)
    if not any(map(is_sharded, views)):
        views = jax.device_put(views, may_alias=False)
    return Reading(views, key, lambda: model)


def built(key: Hashable, build: Callable[[], Model]) -> Model:
    model = models.get(key)
    if model is None:
        model = models[key] = build()
    return model

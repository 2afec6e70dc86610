"""Compare densities, deterministic sites and supports with NumPyro's."""

from typing import Any

import numpy as np

from cvi.graph.model import Data
from models.generated.interpreter import run
from models.generated.subject import Mismatch, Subject, require_all_close, require_close
from models.generated.truth import Values

OURS_ALONE = "(unused entries)"


def check_layout(s: Subject) -> None:
    ours = {name: x.shape for name, x in s.model.latents.items()}
    truth = {name: x.shape for name, x in s.latents.items()}
    if ours != truth or s.model.params.keys() != s.truth.params.keys():
        raise Mismatch(f"the unknowns are {ours} and {list(s.model.params)}")
    for name, x in s.model.latents.items():
        if x.num_states and np.max(s.latents[name]) >= x.num_states:
            raise Mismatch(f"{name!r} has more than {x.num_states} states")


def check_reading(s: Subject) -> None:
    check_layout(s)
    model, truth = s.model, s.truth

    def evaluate(data: Data, values: Values, free: Values) -> Any:
        log_probs = {
            name: model.log_density([factor], data, values)
            for name, factor in model.factors.items()
            if not name.endswith(OURS_ALONE)
        }
        deterministic = model.evaluate(dict(model.deterministic), data, values)
        given = {name: x for name, x in values.items() if name not in free}
        return log_probs, deterministic, *model.constrain(free, data, given)

    free = s.in_our_order(truth.free)
    log_probs, deterministic, values, change = run(evaluate, s.data, s.values, free)
    require_all_close("the log density", log_probs, truth.log_probs)
    require_all_close("the value", deterministic, truth.deterministic)
    require_all_close("the constrained value", values, s.values)
    require_close("the log Jacobian", change, truth.log_jacobian)

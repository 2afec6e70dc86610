"""Compare predictions from a point mass with NumPyro's, and try a whole fit."""

from typing import Any

import jax
import numpy as np
from numpyro.infer import Predictive

from cvi import CVI
from cvi.posterior.particles import Particles
from cvi.posterior.posterior import Posterior
from cvi.results.fit import Fit
from cvi.results.source import Source
from models.generated.interpreter import run
from models.generated.subject import Mismatch, Subject, require_all_close
from models.generated.truth import Values, find_inside
from models.generated.twin import Twin

STEPS, DRAWS = 3, 20


def point_fit(s: Subject) -> Fit:
    """A fit whose every draw is the truth's point."""
    point = Particles(np.ones(1), {name: x[None] for name, x in s.latents.items()})
    source = Source(s.case.model(), ((), s.case.data), s.model, s.data)
    unused: Any = None
    posterior = Posterior((point,), s.truth.params)
    return Fit(posterior, 0.0, True, unused, unused, unused, source)


def new_arguments(s: Subject) -> Values:
    """The data, less the withheld observations if NumPyro itself can draw those."""
    arguments = s.case.data | dict.fromkeys(s.case.withheld)
    if not s.case.withheld:
        return arguments

    def predict(values: Values) -> Values:
        model = Twin(s.case).given(lambda site: None)
        return Predictive(model, values)(jax.random.key(0), **arguments)

    try:
        jax.eval_shape(predict, {name: x[None] for name, x in s.values.items()})
    except Exception:
        return s.case.data
    return arguments


def require_prediction(what: str, draws: Values, wanted: Values) -> None:
    require_all_close(what, {name: x[0] for name, x in draws.items()}, wanted)


def check_guide(s: Subject) -> None:
    fit, wanted = point_fit(s), s.truth.latents | s.truth.deterministic
    options = {"params": fit.params, "num_samples": 1, "return_sites": list(wanted)}
    predictive = Predictive(s.case.model(), guide=fit.guide, **options)
    arguments = new_arguments(s)
    draws = run(lambda: predictive(jax.random.key(0), **arguments))
    require_prediction("Predictive's value", draws, wanted)


def check_predict(s: Subject) -> None:
    wanted = {  # A site with an `obs_mask` is drawn afresh.
        name: x
        for name, x in (s.truth.latents | s.truth.deterministic).items()
        if f"{name}_observed" not in s.truth.log_probs
    }
    draws = point_fit(s).predict(
        jax.random.key(0), num_samples=1, return_sites=wanted, **new_arguments(s)
    )
    require_prediction("Fit.predict's value", draws, wanted)


def check_fit(s: Subject) -> None:
    """NumPyro finds the draws of a short fit inside their supports."""
    key, case = jax.random.key(0), s.case
    settings = CVI(case.model(), max_steps=STEPS, num_starts=1, progress_bar=False)
    fit = settings.run(key, **case.data)
    draws = fit.sample(key, DRAWS, return_sites=list(s.truth.latents))
    for name, holds in find_inside(case, fit.params, draws).items():
        if not holds.all():
            raise Mismatch(f"{name!r} is false for a fit's draws")

"""Hand a fit to NUTS, as its start and its mass matrix."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import NUTS, init_to_value

from cvi.graph.expression import derive
from cvi.graph.read.running import whole_plates
from cvi.posterior.posterior import Posterior
from cvi.results.drawn import Drawn
from cvi.results.source import Source
from cvi.results.vectorise import copies

MAX_DENSE_MASS = 100  # The most unconstrained numbers that get a dense mass matrix.
# Forty draws for each row of that matrix; and enough to give a variance within 10%.
DENSE_DRAWS, DIAGONAL_DRAWS = 4000, 200


def kernel(posterior: Posterior, source: Source, options: dict[str, Any]) -> NUTS:
    model = source.model
    latents = [x for x in model.latents.values() if not x.discrete] if model else []
    if not model or not source.can_compute([x.support for x in latents]):
        raise ValueError(
            "The supports of this loaded fit's latents cannot be found without the "
            "training data. Fit again with CVI(model, init=fit), then call to_nuts."
        )
    if not latents:
        raise ValueError("NUTS needs a continuous latent, and this model has none.")
    names = tuple(sorted(x.name for x in latents))  # The order of NumPyro's matrices.
    size = sum(math.prod(x.free_shape or ()) for x in latents)
    dense = options.pop("dense_mass", None)
    if dense not in (None, True, False):
        raise ValueError(f"dense_mass must be True, False or None here, not {dense}.")
    wanted = size <= MAX_DENSE_MASS if dense is None else dense
    n = DENSE_DRAWS if wanted else DIAGONAL_DRAWS
    with jax.enable_x64(True):
        drawn = Drawn.of(posterior, source, np.random.default_rng(0), n)
        nodes = [
            derive(
                lambda support, x: biject_to(support).inv(x).ravel(), x.support, x.node
            )
            for x in map(model.latents.__getitem__, names)
        ]
        free = np.hstack(drawn.compute(nodes))
    (inside,) = np.nonzero(np.isfinite(free).all(axis=1))  # Rounding can reach a bound.
    if len(inside) < 10:
        raise ValueError("The fit's draws lie on a bound, so NUTS cannot start there.")
    matrix = inverse_mass(free[inside], wanted)
    # A scan may index these with a tracer, which a NumPy array refuses.
    start = {name: jnp.array(drawn.latents[name][inside[0]]) for name in names}
    defaults = {
        "init_strategy": init_to_value(values=start),
        "inverse_mass_matrix": {names: matrix},
        "dense_mass": [names] if matrix.ndim == 2 else [],
    }
    function = whole_plates(source.function) if model.subsamples else source.function
    if posterior.params:
        function = handlers.substitute(function, copies(posterior.params))
    return NUTS(function, **defaults | options)


def inverse_mass(free: np.ndarray, dense: bool) -> np.ndarray:
    """The draws' covariance, or their variances if it is unwanted or singular."""
    variances = np.where(free.var(axis=0) > 0, free.var(axis=0), 1.0)
    if dense:
        covariance = np.atleast_2d(np.cov(free.T, bias=True))
        correlation = covariance / np.sqrt(np.outer(variances, variances))
        if np.linalg.eigvalsh(correlation)[0] > 1e-7:
            return covariance
    return variances

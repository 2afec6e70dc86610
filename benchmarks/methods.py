"""Who fits: this library and its peers."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from numpyro.infer.util import initialize_model
from numpyro.optim import Adam, Minimize

import cvi
from benchmarks.cases import Case, Data, split
from models import large
from models.grade import Draws

Outcome = dict[str, Any]

CHAIN = {"num_warmup": 1000, "num_samples": 1000, "progress_bar": False}
LEARNING_RATES = (1.0, 0.1, 0.01)  # Each decays to a hundredth of itself.
ADAM_STEPS, NATURAL_STEPS = 10_000, 100
PATHFINDER = {"num_samples": 50, "maxiter": 300, "ftol": 1e-12, "gtol": 1e-10}


@dataclass(frozen=True)
class Method:
    """A way to fit a case.

    Attributes:
        run: Maps `(case, key, data)` to a dict with any of `draws`, `steps`, `verdict`
            and further scalars to record. Of a Markov `chain` of the latents, the worst
            effective sample size is measured.
        pure: Whether `run` can go under `jax.jit`. Both its times are then those of
            the whole as one program, with no eager set-up.
        imports: Modules to import before the clock starts.
        suits: Whether the method applies to a case.
    """

    run: Callable[[Case, Array, Data], Outcome]
    pure: bool = False
    imports: tuple[str, ...] = ()
    suits: Callable[[Case], bool] = lambda case: True


def run_cvi(case: Case, key: Array, data: Data) -> Outcome:
    start = time.perf_counter()
    fit = cvi.CVI(case.model, progress_bar=False).run(key, **data)
    seconds = time.perf_counter() - start
    return {
        "draws": fit.sample(key, case.num_draws),
        "steps": fit.num_steps,
        "verdict": fit.diagnostics.verdict,
        "ess": fit.diagnostics.ess,
        "elbo": fit.elbo,
        "fit_seconds": seconds,
    }


def run_stock_svi(case: Case, key: Array, data: Data) -> Outcome:
    """Our guide and optimizer in NumPyro's own loop, and then the correction."""
    guide = cvi.AutoCVI(case.model)
    svi = SVI(case.model, guide, cvi.NaturalGradient(), Trace_ELBO())
    params = svi.run(key, NATURAL_STEPS, progress_bar=False, **data).params
    fit = guide.to_fit(key, params, **data)
    return {
        "draws": fit.sample(key, case.num_draws),
        "steps": NATURAL_STEPS,
        "verdict": fit.diagnostics.verdict,
        "ess": fit.diagnostics.ess,
        "elbo": fit.elbo,
    }


def run_nuts(case: Case, key: Array, data: Data) -> Outcome:
    return sample(MCMC(NUTS(case.model), **CHAIN), key, data)


def rerun_nuts(case: Case, key: Array, data: Data) -> Outcome:
    """Reuse one `MCMC` with `jit_model_args`, whose loop compiles on every run."""
    arrays, constants = split(data)
    return sample(reusable_mcmc(case.model, **constants), key, arrays)


@cache
def reusable_mcmc(model: Callable[..., None], /, **constants: Any) -> MCMC:
    return MCMC(NUTS(partial(model, **constants)), jit_model_args=True, **CHAIN)


def sample(mcmc: MCMC, key: Array, data: Data) -> Outcome:
    """Run a chain; its steps are the gradients after warm-up."""
    mcmc.run(key, extra_fields=("num_steps",), **data)
    extra = mcmc.get_extra_fields()
    return {
        "draws": mcmc.get_samples(),
        "chain": {site: mcmc.get_samples()[site] for site in mcmc.last_state.z},
        "steps": np.sum(extra["num_steps"]),
        "divergences": np.sum(extra["diverging"]),
    }


def run_nutpie(case: Case, key: Array, data: Data) -> Outcome:
    """One chain with nutpie's own warm-up, on NumPyro's compiled gradient."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    start, gradient, constrain = compiled_model(case.model, **split(data)[1])
    arrays = jax.device_put(split(data)[0])
    first = np.array(start(key, arrays))

    def log_density(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = gradient(x, arrays)
        return float(value), np.array(slope)

    target = from_pyfunc(
        first.size,
        lambda: log_density,
        lambda *_: lambda x: {"x": x.copy()},
        [first.dtype],
        [first.shape],
        ["x"],
        make_initial_point_fn=lambda _: first,
    )
    seed = int(jax.random.key_data(key)[-1])
    trace = nutpie.sample(target, chains=1, seed=seed, progress_bar=False)
    draws, chain = constrain(trace.posterior["x"].values[0], arrays)
    return {
        "draws": draws,
        "chain": chain,
        "steps": trace.sample_stats["n_steps"].values.sum(),
        "divergences": trace.sample_stats["diverging"].values.sum(),
    }


@cache
def compiled_model(
    model: Callable[..., None], /, **constants: Any
) -> tuple[Callable[..., Any], ...]:
    """A start, the log density with its gradient, and the draws, on flat vectors."""

    def read(arrays: Data, key: Array | None = None) -> tuple[Any, Array, Any]:
        key = jax.random.key(0) if key is None else key
        info = initialize_model(key, model, model_kwargs=arrays | constants)
        return info, *ravel_pytree(info.param_info.z)

    def log_density(x: Array, arrays: Data) -> Array:
        info, _, unravel = read(arrays)
        return -info.potential_fn(unravel(x))

    def constrain(xs: Array, arrays: Data) -> tuple[Draws, Draws]:
        info, _, unravel = read(arrays)
        values = jax.vmap(lambda x: info.postprocess_fn(unravel(x)))(xs)
        return values, {site: values[site] for site in info.param_info.z}

    return (
        jax.jit(lambda key, arrays: read(arrays, key)[1]),
        jax.jit(jax.value_and_grad(log_density)),
        jax.jit(constrain),
    )


def gradient_seconds(case: Case, key: Array, data: Data) -> float:
    """The fastest of 30 compiled gradients of NUTS's potential."""
    info = initialize_model(key, case.model, model_kwargs=data)
    gradient, seconds = jax.jit(jax.value_and_grad(info.potential_fn)), []
    for _ in range(31):
        start = time.perf_counter()
        jax.block_until_ready(gradient(info.param_info.z))
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def best_adam(case: Case, guide: Any, key: Array, data: Data) -> dict[str, Array]:
    """Try each learning rate through one compiled loop, and keep the best ELBO's."""
    svi = SVI(case.model, guide, Adam(1.0), Trace_ELBO(), **data)
    start = svi.init(key)

    def climb(rate: Array) -> tuple[dict[str, Array], Array]:
        trial = copy.copy(svi)
        trial.optim = Adam(lambda step: rate * 0.01 ** (step / ADAM_STEPS))
        state, losses = lax.scan(
            lambda state, _: trial.stable_update(state), start, length=ADAM_STEPS
        )
        return svi.get_params(state), jnp.nanmean(losses[-ADAM_STEPS // 20 :])

    params, losses = lax.map(climb, jnp.array(LEARNING_RATES))
    best = jnp.argmin(jnp.where(jnp.isfinite(losses), losses, jnp.inf))
    return jax.tree.map(lambda x: x[best], params)


def run_adam(make_guide: Any, case: Case, key: Array, data: Data) -> Outcome:
    guide = make_guide(case.model)
    params = best_adam(case, guide, key, data)
    draws = guide.sample_posterior(key, params, sample_shape=(case.num_draws,), **data)
    return {"draws": draws, "steps": ADAM_STEPS * len(LEARNING_RATES)}


def run_laplace(case: Case, key: Array, data: Data) -> Outcome:
    """Approach the mode by Adam, and finish by BFGS."""
    guide = autoguide.AutoLaplaceApproximation(case.model)
    rough = best_adam(case, guide, key, data)
    svi = SVI(case.model, guide, Minimize(), Trace_ELBO(), **data)
    state, _ = svi.stable_update(svi.init(key, init_params=rough))
    draws = guide.sample_posterior(
        key, svi.get_params(state), sample_shape=(case.num_draws,), **data
    )
    return {"draws": draws, "steps": ADAM_STEPS * len(LEARNING_RATES)}


def run_pathfinder(case: Case, key: Array, data: Data) -> Outcome:
    from blackjax.vi import pathfinder

    start_key, path_key, draw_key = jax.random.split(key, 3)
    info = initialize_model(start_key, case.model, model_kwargs=data)

    @jax.jit
    def draw(start: dict[str, Array]) -> dict[str, Array]:
        state, _ = pathfinder.approximate(
            path_key, lambda z: -info.potential_fn(z), start, **PATHFINDER
        )
        free, _ = pathfinder.sample(draw_key, state, case.num_draws)
        return jax.vmap(info.postprocess_fn)(free)

    return {"draws": draw(info.param_info.z)}


def run_newton_cholesky(case: Case, key: Array, data: Data) -> Outcome:
    """The point estimate alone, under `large.logistic`'s prior."""
    from sklearn.linear_model import LogisticRegression

    solver = LogisticRegression(C=5.0**2, fit_intercept=False, solver="newton-cholesky")
    return {"steps": solver.fit(data["x"], data["y"]).n_iter_[0]}


METHODS = {
    "cvi": Method(run_cvi),
    "autocvi": Method(run_stock_svi),
    "nuts": Method(run_nuts, pure=True),
    "nuts_rerun": Method(rerun_nuts),
    "nutpie": Method(
        run_nutpie,
        imports=("nutpie",),
        suits=lambda case: case.group != "large",
    ),
    "normal": Method(partial(run_adam, autoguide.AutoNormal), pure=True),
    "full_rank": Method(partial(run_adam, autoguide.AutoMultivariateNormal), pure=True),
    "laplace": Method(run_laplace, pure=True),
    "pathfinder": Method(run_pathfinder, pure=True, imports=("blackjax",)),
    "newton_cholesky": Method(
        run_newton_cholesky,
        imports=("sklearn.linear_model",),
        suits=lambda case: case.model is large.logistic,
    ),
}

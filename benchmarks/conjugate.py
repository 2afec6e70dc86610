"""Factorised fits against their peers: `python -m benchmarks.conjugate [case ...]`.

`mixture` times a sweep beside scikit-learn's. `gamma` and `poisson` time the climb to
the best ELBO that SVI with Adam reaches in the same family.
"""

import argparse
import resource
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, TraceMeanField_ELBO
from numpyro.infer.util import log_density
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import BayesianGaussianMixture

import cvi
from cvi.engine.climb import Climb
from cvi.engine.search import Search
from cvi.graph.read.reader import read
from cvi.infer.program import prepare
from cvi.plan.choose import Choices
from models import factorisation, mixture

LEARNING_RATES = (0.1, 0.01, 0.001)
ADAM_STEPS, ADAM_STRIDE = 20_000, 250
CVI_STEPS, CVI_STRIDE = 1000, 10
NUM_DRAWS = 400  # That score a checkpoint; every checkpoint gets the same key.

Gammas = Mapping[str, tuple[Any, Any]]  # Shapes and rates, by site.
Course = Iterator[tuple[float, Gammas]]  # Checkpoints, with the seconds spent so far.
clock: Callable[[], float] = time.perf_counter


def sweeper(model: Callable, args: tuple, families: Mapping) -> tuple[Callable, Climb]:
    """One start of `CVI.run`, and the function that takes its next step."""
    program, inputs = prepare(read(model, args, {}), Choices.of(families, None))
    inputs, rng = jax.device_put(inputs), np.random.default_rng(0)
    engine = program.engine
    search = Search(engine.blocks, engine, program.one_pass, inputs, rng, 1, 1.0, False)
    return search.advance, Climb(engine.begin(search.start(0)))


def seconds(function: Callable[[], Any]) -> float:
    start = clock()
    function()
    return clock() - start


def race_mixture() -> None:
    x, labels, _ = mixture.simulate_gaussian_mixture(100_000, 10, 10)
    start = clock()
    fit = cvi.CVI(mixture.gaussian_mixture, progress_bar=False).run(
        jax.random.key(0), x, 10
    )
    cold = clock() - start
    found = np.asarray(fit.marginal("z").logits).argmax(-1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"whole fit {cold:.1f} s, {fit.num_steps} sweeps, peak memory {peak:.2f} GB")
    print(fit.diagnostics)
    print(f"adjusted Rand index {adjusted_rand_score(labels, found):.4f}")

    advance, climb = sweeper(mixture.gaussian_mixture, (x, 10), {})
    peer = BayesianGaussianMixture(
        n_components=10,
        weight_concentration_prior_type="dirichlet_distribution",
        tol=0,
        max_iter=1,
        warm_start=True,
        init_params="k-means++",
        random_state=0,
    ).fit(x)

    def peer_sweep() -> float:
        # The difference leaves out the checks and the last E step of each call.
        few, many = (
            seconds(lambda n=n: peer.set_params(max_iter=n).fit(x)) for n in (1, 4)
        )
        return (many - few) / 3

    advance(climb)
    pairs = [(seconds(lambda: advance(climb)), peer_sweep()) for _ in range(7)]
    ours, theirs = np.median(pairs, axis=0)
    print(f"one sweep: {ours:.3f} s here, {theirs:.3f} s in scikit-learn")


def adam(model: Callable, args: tuple, shapes: Mapping, rate: float) -> Course:
    def guide(*_: Any) -> None:
        rng = np.random.default_rng(0)
        for site, shape in shapes.items():
            # The same start as the blocks take.
            log_shape = numpyro.param(f"{site} shape", np.full(shape, np.log(3.0)))
            log_rate = numpyro.param(
                f"{site} rate", np.log(3.0) + rng.normal(size=shape) / 2
            )
            gamma = dist.Gamma(jnp.exp(log_shape), jnp.exp(log_rate))
            numpyro.sample(site, gamma.to_event(2))

    svi = SVI(model, guide, numpyro.optim.Adam(rate), TraceMeanField_ELBO())
    update = lambda _, state: svi.update(state, *args)[0]  # noqa: E731
    stride = jax.jit(partial(jax.lax.fori_loop, 0, ADAM_STRIDE, update))
    start = clock()
    state = svi.init(jax.random.key(0), *args)
    jax.block_until_ready(stride(stride(state)))
    yield clock() - start, {}
    for _ in range(ADAM_STEPS // ADAM_STRIDE):
        start = clock()
        state = jax.block_until_ready(stride(state))
        spent, params = clock() - start, jax.device_get(svi.get_params(state))
        yield (
            spent,
            {
                s: (np.exp(params[f"{s} shape"]), np.exp(params[f"{s} rate"]))
                for s in shapes
            },
        )


def natural(model: Callable, args: tuple, shapes: Mapping) -> Course:
    start = clock()
    advance, climb = sweeper(model, args, dict.fromkeys(shapes, cvi.families.Gamma))
    advance(Climb(climb.state))
    yield clock() - start, {}
    while not climb.converged and len(climb.elbos) < CVI_STEPS:
        start = clock()
        for _ in range(CVI_STRIDE):
            if not climb.converged:
                advance(climb)
        spent, q = clock() - start, jax.device_get(climb.state.q)
        yield (
            spent,
            {s: (q[f"q({s})"][..., 0] + 1, -q[f"q({s})"][..., 1]) for s in shapes},
        )


def race_factors(model: Callable, args: tuple, shapes: Mapping) -> None:
    @jax.jit
    def elbo(gammas: Gammas, draws: Mapping) -> jax.Array:
        log_p = jax.lax.map(lambda x: log_density(model, args, {}, x)[0], draws)
        return log_p.mean() + sum(
            dist.Gamma(*x).entropy().sum() for x in gammas.values()
        )

    def score(course: Course) -> tuple[float, np.ndarray, np.ndarray]:
        (setup, _), *checkpoints = course
        scores = []
        for _, gammas in checkpoints:
            rng = np.random.default_rng(1)
            draws = {
                s: rng.gamma(a, 1 / b, (NUM_DRAWS, *a.shape))
                for s, (a, b) in gammas.items()
            }
            scores.append(float(elbo(gammas, draws)))
        return (
            setup,
            np.cumsum([x for x, _ in checkpoints]),
            np.nan_to_num(scores, nan=-np.inf),
        )

    runs = {
        f"Adam {rate}": score(adam(model, args, shapes, rate))
        for rate in LEARNING_RATES
    }
    target = max(scores.max() for *_, scores in runs.values()) - 1
    runs["CVI"] = score(natural(model, args, shapes))
    print(f"seconds to an ELBO of {target:.1f}, one nat below Adam's best")
    for name, (setup, times, scores) in runs.items():
        reached = times[scores >= target]
        text = f"{reached[0]:.2f} s" if len(reached) else "never"
        print(
            f"{name:11} {text:>8}, after {setup:.1f} s of set-up; "
            f"best {scores.max():.1f} in {times[-1]:.1f} s"
        )


def race_gamma() -> None:
    y, _ = factorisation.simulate_gamma_factors(1000, 40, 5)
    race_factors(factorisation.gamma_factors, (y, 5), {"z": (40, 5)})


def race_poisson() -> None:
    counts, _ = factorisation.simulate_counts((100, 80), 5)
    shapes = {"w": (100, 5), "h": (5, 80)}
    race_factors(factorisation.poisson_factorisation, (counts, 5), shapes)


CASES = {"mixture": race_mixture, "gamma": race_gamma, "poisson": race_poisson}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else clock
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        for case in options.cases:
            print(f"\n{case}")
            CASES[case]()

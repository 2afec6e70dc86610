"""Draw the manual's pictures: python -m benchmarks.figures"""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam

import cvi

DOCS = Path(__file__).resolve().parents[1] / "docs"
SIGMA = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])  # Rubin (1981)
Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])


def schools(sigma: np.ndarray, y: np.ndarray) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(sigma)):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def main() -> None:
    key = jax.random.key(0)
    fit = cvi.CVI(schools).run(key, SIGMA, Y)
    fit.plot_convergence().savefig(DOCS / "convergence.png", dpi=80)

    # NUTS needs the non-centred form to enter the funnel.
    twin = numpyro.handlers.reparam(schools, {"theta": LocScaleReparam(0)})
    mcmc = MCMC(NUTS(twin, target_accept_prob=0.95), num_warmup=1000, num_samples=4000)
    mcmc.run(key, SIGMA, Y)
    figure, axes = plt.subplots(
        1, 2, figsize=(8, 3.2), sharex=True, sharey=True, layout="constrained"
    )
    results = {
        "CVI, centred": fit.sample(key, 4000),
        "NUTS, non-centred": mcmc.get_samples(),
    }
    for axis, (title, draws) in zip(axes, results.items(), strict=True):
        axis.scatter(draws["theta"][:, 0], np.log(draws["tau"]), s=3, alpha=0.3)
        axis.set(title=title, xlabel="theta[0]", ylim=(-5, 4))
    axes[0].set_ylabel("log tau")
    figure.savefig(DOCS / "posterior.png", dpi=80)


if __name__ == "__main__":
    main()

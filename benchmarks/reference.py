"""Reference moments from a long NUTS run, for cases that come with none."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer import MCMC, NUTS, init_to_uniform
from numpyro.infer.reparam import LocScaleReparam

from models.grade import moments, quantiles

CHAINS, WARMUP, DRAWS = 4, 1500, 5000
TARGET_ACCEPT = 0.95
START_RADIUS = 0.5  # Wider starts leave chains stuck in negligible modes.
DENSE_SIZE = 50  # Up to here, the mass matrix is dense.
NOISY_SD = 0.03  # Past this relative Monte Carlo error of an sd, grade by quantiles.
MIN_ESS, MAX_R_HAT, MAX_DIVERGENT = 1000, 1.01, 0.005


def long_run(
    model: Callable[..., None], data: dict[str, Any], funnels: Sequence[str]
) -> dict[str, Any]:
    """Summarise the latents in the format of `models.grade`, with diagnostics."""
    start = handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_uniform)
    sizes = {
        name: np.size(site["value"])
        for name, site in handlers.trace(start).get_trace(**data).items()
        if site["type"] == "sample" and not site["is_observed"]
    }
    kernel = NUTS(
        handlers.reparam(model, {site: LocScaleReparam(0) for site in funnels}),
        target_accept_prob=TARGET_ACCEPT,
        dense_mass=sum(sizes.values()) <= DENSE_SIZE,
        init_strategy=init_to_uniform(radius=START_RADIUS),
    )
    mcmc = MCMC(
        kernel,
        num_warmup=WARMUP,
        num_samples=DRAWS,
        num_chains=CHAINS,
        chain_method=in_turn,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), **data)
    samples = mcmc.get_samples(group_by_chain=True)
    chains = {site: np.asarray(samples[site]) for site in sizes}
    divergences = int(np.sum(mcmc.get_extra_fields()["diverging"]))
    ess = min(float(effective_sample_size(ranks(x)).min()) for x in chains.values())
    r_hat = max(float(split_gelman_rubin(ranks(x)).max()) for x in chains.values())
    mixed = ess >= MIN_ESS and r_hat <= MAX_R_HAT
    return {
        "source": f"NUTS, {CHAINS} chains of {DRAWS}, acceptance {TARGET_ACCEPT}",
        "divergences": divergences,
        "min_bulk_ess": ess,
        "max_r_hat": r_hat,
        "sound": mixed and divergences <= MAX_DIVERGENT * CHAINS * DRAWS,
        "noisy_sd": {
            site: quantiles(np.concatenate(x))
            for site, x in chains.items()
            if sd_error(x) > NOISY_SD
        },
        "sites": {site: moments(np.concatenate(x)) for site, x in chains.items()},
    }


def in_turn(run_chain: Callable) -> Callable:
    """Run the chains in turn through one compiled program."""
    return lambda starts: jax.lax.map(run_chain, starts)


def ranks(chains: np.ndarray) -> np.ndarray:
    pooled = np.concatenate(chains).argsort(axis=0).argsort(axis=0)
    return pooled.reshape(chains.shape).astype(float)


def sd_error(chains: np.ndarray) -> float:
    """The largest relative Monte Carlo error of a site's sds."""
    squares = (chains - chains.mean(axis=(0, 1))) ** 2
    error = squares.std(axis=(0, 1)) / np.sqrt(effective_sample_size(squares))
    return float(np.max(error / squares.mean(axis=(0, 1))) / 2)

"""Each kind of part, read from a saved fit, is one distribution however drawn."""

import jax
import numpy as np
import pytest

from cvi.results import archive
from tests.results.saved.cases import FOLDER
from tests.tiers import tiered

FILES = ["1/bounded", "1/dense", "1/spread", "1/band", "1/dual", "2/large", "2/skewed"]

pytestmark = pytest.mark.usefixtures("x64")


def parts(name):
    return archive.read(FOLDER / f"{name}.npz", ())["posterior"].parts


@pytest.mark.parametrize("name", tiered(FILES, quick=["1/bounded", "1/spread"]))
def test_traced_draws_agree_with_those_on_the_host(name):
    """At three quantiles of each entry, within six standard errors."""
    n, levels = 2000, np.array([0.1, 0.5, 0.9])
    for part in parts(name):
        traced = jax.jit(jax.vmap(part.draw))(jax.random.split(jax.random.key(0), n))
        host = part.sample(np.random.default_rng(0), n)
        assert set(traced) == set(host) == set(part.sites)
        for site, x in host.items():
            for end in np.quantile(x, levels, axis=0):
                shares = [np.mean(np.asarray(y) <= end, 0) for y in (traced[site], x)]
                np.testing.assert_allclose(*shares, atol=6 * (0.5 / n) ** 0.5)


def test_a_bounded_part_gives_its_density_up_to_a_constant():
    (part,) = (part for part in parts("1/bounded") if part.sites == ("scale",))
    draws, log_q = part.with_density(np.random.default_rng(0), 20)
    assert np.ptp(part.marginal("scale").log_prob(draws["scale"]) - log_q) < 1e-9


@pytest.mark.slow
def test_every_part_in_format_1_keeps_its_meaning():
    """Each part is stored beside moments of its site `x`, which SciPy or NumPy gave."""
    n = 20_000
    for name, (part, mean, square) in archive.read(FOLDER / "parts.npz", ()).items():
        x = part.sample(np.random.default_rng(0), n)["x"].reshape(n, -1) * 1.0
        for statistic, expected in ((x, mean), (x[:, :, None] * x[:, None], square)):
            error = np.abs(statistic.mean(0) - expected)
            assert np.all(error <= 6 * statistic.std(0) / n**0.5), name

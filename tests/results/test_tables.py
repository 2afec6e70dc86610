"""Results of models whose names or observations are not flat."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import cvi

KEY = jax.random.key(0)
X = np.arange(8.0).reshape(4, 2)


def panel(x, y=None):
    with numpyro.plate("subject", len(x), dim=-2):
        effect = numpyro.sample("effect", dist.Normal())
        with numpyro.plate("visit", 2, dim=-1):
            numpyro.sample("y", dist.Normal(x + effect, 0.1), obs=y)


def test_new_subjects_in_a_table_are_not_silently_the_old_ones():
    fit = cvi.CVI(panel, progress_bar=False).run(KEY, X, X + 1)
    with pytest.warns(UserWarning, match="'effect' keeps its fitted values"):
        fit.predict(KEY, 0 * X)


def test_scoped_names_export(tmp_path):
    fit = cvi.CVI(numpyro.handlers.scope(panel, "a"), progress_bar=False).run(KEY, X, X)
    idata = fit.to_arviz()
    idata.to_netcdf(str(tmp_path / "fit.nc"))
    assert "a.subject" in idata.posterior["a.effect"].dims

"""Every kind of block, from every entry point, goes through the one update."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.sharding import Mesh
from numpyro.infer import SVI, Trace_ELBO

import cvi
from cvi.engine import update
from cvi.infer.program import models

KEY, Y = jax.random.key(0), np.arange(12) % 3


def model(y, batch=None):
    """A family block, a field and a constant."""
    rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    level = numpyro.sample("level", dist.Normal())
    numpyro.sample("known", dist.Normal(), obs=0.0)
    with numpyro.plate("row", len(y), subsample_size=batch) as rows:
        numpyro.sample("a", dist.Poisson(rate), obs=y[rows])
        numpyro.sample("b", dist.Poisson(jnp.exp(level)), obs=y[rows])


def with_outer(y, batch=None):
    model(y, batch)
    scale = numpyro.sample("scale", dist.LogNormal(numpyro.param("loc", 0.0)))
    numpyro.sample("c", dist.StudentT(4, 0, scale), obs=1.0)


class Reached(Exception):
    pass


def by_run(model, *args, **options):
    cvi.CVI(model, progress_bar=False, **options).run(KEY, *args)


def by_svi(model, *args):
    svi = SVI(model, cvi.AutoCVI(model), cvi.NaturalGradient(), Trace_ELBO())
    jax.eval_shape(lambda state: svi.update(state, *args), svi.init(KEY, *args))


def on_mesh(model, *args):
    by_run(model, *args, mesh=Mesh(np.array(jax.devices()[:1]), ("rows",)))


@pytest.mark.parametrize(
    "fit, function, batch, kinds",
    [
        (by_run, with_outer, None, "ParamBlock FamilyBlock FieldBlock OuterBlock"),
        (on_mesh, with_outer, None, "ParamBlock FamilyBlock FieldBlock OuterBlock"),
        (by_run, model, 4, "FamilyBlock PooledBlock"),
        pytest.param(
            by_svi,
            with_outer,
            None,
            "FamilyBlock FieldBlock OuterBlock",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            by_svi, model, 4, "FamilyBlock PooledBlock", marks=pytest.mark.slow
        ),
    ],
)
def test_each_block_is_moved_by_the_update(monkeypatch, fit, function, batch, kinds):
    moving, updated, move, blend = [], [], update.move, update.update

    def noted_move(block, *rest):
        moving.append(type(block).__name__)
        if moving[-1] == "Constants":  # The last of a sweep; nothing need compile.
            raise Reached
        return move(block, *rest)

    def noted_update(*arguments):
        updated.append(moving[-1])
        return blend(*arguments)

    monkeypatch.setattr("cvi.engine.sweep.move", noted_move)
    monkeypatch.setattr(update, "update", noted_update)
    models.clear()
    with pytest.raises(Reached):
        fit(function, jnp.asarray(Y), batch)
    assert list(dict.fromkeys(updated)) == kinds.split()

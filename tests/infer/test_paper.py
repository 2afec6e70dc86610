"""The logistic-regression table of the CVI paper, with defaults."""

import jax
import pytest

import cvi
from models.paper import PAPER, logistic
from tests.tiers import tiered


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name", tiered(PAPER, quick=["breast_cancer"], slow=["australian", "colon_cancer"])
)
def test_optimum_steps_and_log_loss(shared, name):
    row, folder = PAPER[name], shared / "cvi-paper"
    fit = cvi.CVI(logistic, progress_bar=False).run(
        jax.random.key(0), **row.load(folder)
    )
    assert fit.converged
    assert fit.elbo == pytest.approx(row.optimum, abs=0.02)
    assert fit.num_steps <= (60 if name == "australian" else 25)
    w = fit.sample(jax.random.key(1), 4000)["w"]
    assert row.test_log_loss(folder, w) == pytest.approx(row.log_loss, abs=0.005)

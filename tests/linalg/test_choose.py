import jax
import numpy as np
import pytest

from cvi.linalg import SMALL, Dense, Pattern, choose_structure
from cvi.linalg.choose import MAX_DENSE_SIDE


@pytest.mark.parametrize(
    ("model", "sizes", "description"),
    [
        ("logistic", (1000, 55), "dense 55 × 55"),
        ("logistic", (31, 2001), "dual, 31 rows for 2001 latents"),
        ("logistic", (100, 20_000), "dual, 100 rows for 20000 latents"),
        ("radon", (85,), "arrow: block-diagonal, 85 blocks of 2 × 2, border 2"),
        (
            "glmm",
            (100_000, 5000, 10),
            "arrow: block-diagonal, 5000 blocks of 1 × 1, border 10",
        ),
        ("chain", (20_000,), "arrow: banded, 20000 blocks of 1 × 1, border 1"),
        ("crossed", (50_000, 30, 3000, 1000), "sparse, 112270 couplings"),
        (
            "crossed",
            (8000, 316, 24),
            "arrow: block-diagonal, 316 blocks of 1 × 1, border 25",
        ),
        ("nested", (5000, 3), "block-diagonal, 5000 blocks of 4 × 4"),
        ("nested", (5, 1000), "arrow: block-diagonal, 5000 blocks of 1 × 1, border 5"),
        ("autoregressions", (1, 5000, 2), "banded, 2500 blocks of 2 × 2"),
        ("autoregressions", (100, 100, 1), "banded, 10000 blocks of 1 × 1"),
        ("state_space", (2000, 3), "banded, 2000 blocks of 3 × 3"),
        ("unequal", (1000, 3), "block-diagonal, 3000 blocks of 3 × 3"),
        ("car", (300, 8), "arrow: banded, 267 blocks of 9 × 9, border 1"),
        ("car", (70, 70), "sparse, 14560 couplings"),
    ],
)
def test_finds_the_structure(models, model, sizes, description):
    assert choose_structure(*getattr(models, model)(*sizes)).description == description


def test_small_problems_are_dense(models):
    assert choose_structure(*models.chain(SMALL - 1)) == Dense(SMALL)


def test_unaffordable_problems_have_no_structure(models):
    assert choose_structure(*models.logistic(10_000, MAX_DENSE_SIDE + 1)) is None


@pytest.mark.slow
def test_couplings_are_dropped_only_where_fill_is_too_great(models):
    structure = choose_structure(*models.crossed(200_000, 7000, 6000))
    assert not structure.lossless
    assert structure.description.startswith("2 groupings made independent, block-d")


def test_dual_needs_a_prior_on_every_latent(models):
    (prior, data), size = models.logistic(31, 2001)
    patterns = [prior._replace(index=prior.index[1:]), data]
    assert "dual" not in choose_structure(patterns, size).description


def test_wide_rows_are_kept_apart_unless_they_are_many(models):
    patterns, size = models.autoregressions(1, 4000, 0)
    wide = Pattern((), np.arange(300)[None], True)
    extra = Pattern((), np.arange(300, size).reshape(-1, 2), False)
    structure = choose_structure([*patterns, wide, extra], size)
    assert structure.description.endswith("2 × 2, 1 wide row")
    wide = wide._replace(index=np.tile(wide.index, (200, 1)))
    structure = choose_structure([*patterns, wide, extra], size)
    assert structure.description.startswith("sparse")


def test_fewer_crossed_levels_never_cost_more(models):
    levels = 100, 300, 1000, 2000
    costs = [choose_structure(*models.crossed(20 * n, n, n)).cost for n in levels]
    assert costs == sorted(costs)


def test_new_data_of_the_same_sizes_compile_nothing(models):
    patterns, size = models.radon(30)
    order = np.random.default_rng(0).permutation(size)
    shuffled = [p._replace(index=order[p.index]) for p in patterns]
    traces = []

    @jax.jit
    def log_det(structure, terms):
        traces.append(structure)
        return structure.factor(terms).log_det()

    first, second = (
        log_det(choose_structure(p, size), models.fill(p, size))
        for p in (patterns, shuffled)
    )
    assert len(traces) == 1
    np.testing.assert_allclose(first, second, rtol=1e-5)

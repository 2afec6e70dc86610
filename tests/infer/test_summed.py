"""Whole fits of models whose labels are summed out."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from scipy import special, stats

import cvi
from cvi.graph.read.reader import read
from cvi.labels import marginal
from cvi.labels.entries import states_of
from models import large, mixture
from models.labels import KINDS, enumerated
from tests.tiers import tiered

KEY = jax.random.key(0)
Y = np.array([-0.4, 2.2, 1.7, 0.3, 2.9, 1.1, -1.0, 0.9])
STAY = np.array([[0.8, 0.2], [0.3, 0.7]])


def run(model, *args, **options):
    return cvi.CVI(model, progress_bar=False, **options).run(KEY, *args)


def by_enumeration(model, count=20_000):
    """Each label's probabilities and the evidence, over draws from θ's prior."""
    with jax.enable_x64(True):
        reading = read(model, (), {})
        whole = reading.build()
        known = whole.known(reading.data, {})
        sites = [x for x in whole.latents.values() if x.discrete]
        shapes = {x.name: (x.shape, states_of(x, known)) for x in sites}
        labels, densities = enumerated(model, shapes)
        rest = [name for name in whole.latents if name not in labels]
        theta = Predictive(model, num_samples=count, return_sites=rest)(KEY)

        def likelihoods(theta):
            priors = [whole.factors[name] for name in rest]
            return jnp.exp(
                densities(theta) - whole.log_density(priors, reading.data, theta)
            )

        parts = jax.tree.map(lambda x: x.reshape(-1, 100, *x.shape[1:]), theta)
        mass = jax.lax.map(lambda x: jax.vmap(likelihoods)(x).mean(0), parts).mean(0)
        return labels, np.asarray(mass / mass.sum()), float(np.log(mass.sum()))


# The prior of `effect` reads labels, so its draws above are not from it.
ENUMERATED = [name for name in KINDS if name != "label_in_a_prior"]


@pytest.mark.parametrize(
    "name", tiered(ENUMERATED, slow=["occupancy", "chain_by_a_factor"])
)
def test_the_labels_probabilities_are_those_of_enumeration(name):
    fit, (labels, mass, evidence) = run(KINDS[name]), by_enumeration(KINDS[name])
    draws = fit.sample(KEY, 8000)
    assert fit.diagnostics.verdict == "good"
    evidence -= np.log(2) * (name == "chains_in_a_plate")  # One label is masked.
    assert fit.log_evidence == pytest.approx(evidence, abs=0.1)
    for site, states in labels.items():
        for state in np.unique(states):
            truth = np.tensordot(mass, states == state, 1)
            found = np.mean(draws[site] == state, axis=0)
            np.testing.assert_allclose(
                found, truth, atol=0.05
            )  # Three errors at 1,000.


def shifted(y, length=None):
    shift = sample("shift", dist.Normal(2, 1))

    def step(state, y):
        state = sample("state", dist.Categorical(jnp.asarray(STAY)[state]))
        numpyro.deterministic("level", shift * state)
        sample("y", dist.Normal(shift * state), obs=y)
        return state, None

    scan(step, 0, y, length=length)


def given_shift(shift):
    """Every path, and its log density with the data."""
    paths = np.array(list(np.ndindex((2,) * len(Y))))
    before = np.pad(paths[:, :-1], [(0, 0), (1, 0)])
    rows = np.log(STAY[before, paths]) + stats.norm.logpdf(
        Y, np.multiply.outer(shift, paths)
    )
    return paths, rows.sum(axis=-1)


@pytest.fixture(scope="module")
def fit():
    return run(shifted, Y)


def test_labels_are_drawn_given_each_draw_of_the_rest(fit):
    grid = np.linspace(-3, 7, 201)
    paths, logs = given_shift(grid)
    logs += stats.norm.logpdf(grid, 2)[:, None]
    mass, draws = special.softmax(logs), fit.sample(KEY, 8000)
    shift, state = draws["shift"], draws["state"]
    assert fit.diagnostics.verdict == "good" and state.dtype == int
    assert fit.log_evidence == pytest.approx(
        special.logsumexp(logs) + np.log(0.05), abs=0.05
    )
    np.testing.assert_allclose(state.mean(axis=0), mass.sum(axis=0) @ paths, atol=0.04)
    np.testing.assert_allclose(
        fit.marginal("state").probs[:, 1], state.mean(0), atol=0.02
    )
    count = paths.sum(axis=1) - mass.sum(axis=0) @ paths.sum(axis=1)
    covariance = grid @ mass @ count
    assert covariance < -0.2
    assert np.cov(shift, state.sum(axis=1))[0, 1] == pytest.approx(covariance, abs=0.07)
    np.testing.assert_allclose(draws["level"], shift[:, None] * state)


def test_labels_are_the_same_whenever_they_are_first_read(fit, tmp_path):
    fresh = run(shifted, Y)
    fresh.save(tmp_path / "fit.npz")
    loaded = cvi.load(tmp_path / "fit.npz", shifted)
    for other in (fresh, loaded, pickle.loads(pickle.dumps(run(shifted, Y)))):
        found, truth = (x.sample(KEY, 50, return_sites=["state"]) for x in (other, fit))
        np.testing.assert_equal(found, truth)
        assert other.marginal("shift").loc == fit.marginal("shift").loc


@pytest.mark.slow
def test_labels_reach_arviz_predictions_and_the_guide(fit):
    data, state = fit.to_arviz(), fit.sample(KEY)["state"]
    np.testing.assert_array_equal(data.posterior["state"][0], state)
    assert data.log_likelihood["y"].shape == (1, 1000, 8)
    ahead = fit.predict(KEY, None, 10)["state"]
    np.testing.assert_array_equal(ahead[:, :8], state)
    assert ahead[:, 8].mean() == pytest.approx(STAY[state[:, 7], 1].mean(), abs=0.05)
    guided = Predictive(shifted, guide=run(shifted, Y).guide, num_samples=1000)
    level = guided(KEY, None, 8)["level"]
    np.testing.assert_allclose(np.mean(level != 0, 0), state.mean(0), atol=0.07)


def test_the_plan_names_the_sum():
    plan = cvi.explain(shifted, Y)
    assert [(x.latent, x.block) for x in plan.latents] == [
        ("shift", "outer"),
        ("state", "labels"),
    ]
    assert "forward algorithm" in plan.latents[1].why
    assert [x.factor for x in plan.factors] == ["shift", "state", "y"]


def test_a_chain_with_known_parameters_is_drawn_exactly():
    fit = run(numpyro.handlers.condition(shifted, {"shift": 2.0}), Y)
    paths, logs = given_shift(2.0)
    assert fit.diagnostics.verdict == "good"
    assert fit.log_evidence == pytest.approx(
        special.logsumexp(logs) + stats.norm.logpdf(0)
    )
    found = fit.sample(KEY, 8000)["state"].mean(axis=0)
    np.testing.assert_allclose(found, special.softmax(logs) @ paths, atol=0.02)


@pytest.mark.slow
def test_params_maximise_the_likelihood_with_the_labels_summed_out():
    def model(y):
        shift = numpyro.param("shift", 1.0)
        with plate("row", len(y)):
            sample("y", dist.Normal(shift * sample("z", dist.Bernoulli(0.5))), obs=y)

    grid = np.linspace(0, 4, 4001)
    logs = np.log(stats.norm.pdf(Y) + stats.norm.pdf(Y, grid[:, None])).sum(axis=1)
    assert run(model, Y).params["shift"] == pytest.approx(grid[logs.argmax()], abs=0.01)


def test_a_table_that_differs_from_numpyros_density_is_refused(monkeypatch):
    def model(y):
        with plate("row", len(y)):
            share = sample("z", dist.Bernoulli(0.3)) / 2
            sample("y", dist.Normal(share, 1.25), obs=y)
            sample("w", dist.Bernoulli(share + 0.1))

    table_of = marginal.table_of
    flipped = lambda *args: marginal.derive(jnp.flip, table_of(*args))  # noqa: E731
    monkeypatch.setattr(marginal, "table_of", flipped)
    with pytest.raises(ValueError, match="was misread"):
        run(model, Y)


@pytest.mark.slow
def test_too_many_coupled_labels_go_by_coordinate_ascent_and_say_so():
    def model(x, y):
        z = sample("z", dist.Bernoulli(0.5).expand([30]))
        sample("y", dist.Normal(x @ z), obs=y)

    x = np.random.default_rng(0).normal(size=(10, 30))
    with pytest.warns(
        UserWarning, match=r"'z' could not be summed out.*coordinate ascent"
    ):
        fit = run(model, x, x[:, :15].sum(axis=1), num_starts=2)
    assert "reads 30 of them at once" in fit.plan.notes[-1]


def test_a_missing_observation_is_named():
    with pytest.raises(ValueError, match=r"'y'.*NaN"):
        run(shifted, np.r_[Y[:-1], np.nan])


def words_of_a_chain(words, states, vocabulary):
    moves = sample("moves", dist.Dirichlet(jnp.ones((states, states))).to_event(1))
    prior = dist.Dirichlet(jnp.full((states, vocabulary), 0.5))
    emits = sample("emits", prior.to_event(1))

    def step(state, word):
        state = sample("state", dist.Categorical(moves[state]))
        sample("word", dist.Categorical(emits[state]), obs=word)
        return state, None

    scan(step, 0, words)


@pytest.mark.slow
def test_a_chain_too_large_to_correct_takes_forward_backward_statistics_as_messages():
    rng = np.random.default_rng(0)
    states = np.cumsum(rng.random(8000) < 0.05) % 2
    words = 300 * states + rng.zipf(1.5, 8000) % 300
    with pytest.warns(UserWarning, match="too large to correct"):
        fit = run(words_of_a_chain, words, 2, 600)
    assert {x.method for x in fit.plan.factors} == {"closed form"}
    found = fit.sample(KEY, 20)["state"]
    assert max(np.mean(found == states), np.mean(found != states)) > 0.97

    # At the optimum of variational Baum-Welch, each Dirichlet adds the expected counts.
    moves, emits = (1 + fit._resume[f"q({x})/0"] for x in ("moves", "emits"))
    links, seen = (
        np.exp(special.digamma(x) - special.digamma(x.sum(1, keepdims=True)))
        for x in (moves, emits)
    )
    seen, ahead, behind = seen.T[words], [np.array([1.0, 0])], [np.ones(2)]
    for early, late in zip(seen, seen[::-1], strict=True):
        ahead.append(ahead[-1] @ links * early / ahead[-1].sum())
        behind.append(links @ (behind[-1] * late) / behind[-1].sum())
    pairs = np.einsum("ti,ij,tj->tij", ahead[:-1], links, seen * behind[-2::-1])
    counts = (pairs / pairs.sum(axis=(1, 2), keepdims=True)).sum(axis=0)
    np.testing.assert_allclose(moves, 1 + counts, rtol=1e-3)


@pytest.mark.slow
def test_a_small_mixture_is_not_left_with_two_clusters_merged():
    x, labels, means = mixture.simulate_gaussian_mixture(60, 2, 3, seed=2)
    fit = run(mixture.gaussian_mixture, x, 3)
    draws = fit.sample(KEY)
    found = np.median(draws["z"], axis=0).astype(int)
    assert fit.diagnostics.verdict == "good"
    assert len(set(zip(labels, found, strict=True))) == 3 == len(set(found))
    np.testing.assert_allclose(draws["mu"].mean(0)[found], means[labels], atol=0.7)


@pytest.mark.slow
def test_ten_inclusion_indicators_match_enumeration():
    def model(x, y):
        z = sample("z", dist.Bernoulli(0.3).expand([10]))
        b = sample("b", dist.Normal(0, jnp.where(z, 2, 0.01)))
        sample("y", dist.Normal(x @ b), obs=y)

    rng, states = np.random.default_rng(1), np.array(list(np.ndindex((2,) * 10)))
    x = rng.normal(size=(30, 10))
    y = rng.normal(x[:, :3] @ [1, 0.5, -0.4])
    covariances = (x * np.where(z, 4, 1e-4) @ x.T + np.eye(30) for z in states)
    logs = [stats.multivariate_normal.logpdf(y, cov=own) for own in covariances]
    truth = special.softmax(logs + stats.bernoulli.logpmf(states, 0.3).sum(1)) @ states
    fit = run(model, x, y)
    assert fit.diagnostics.verdict == "good"
    np.testing.assert_allclose(fit.sample(KEY, 8000)["z"].mean(0), truth, atol=0.05)


@pytest.mark.slow
def test_a_long_chain_is_led_by_single_gradients_to_its_truth():
    data, truth = large.regimes_data(scale=0.25)
    fit = run(large.regimes, data["y"])
    draws = fit.sample(KEY, 200)
    assert fit.diagnostics.verdict == "good" and fit.num_steps < 8
    for site, value in truth.items():
        assert np.all(abs(draws[site].mean(0) - value) < 3.5 * draws[site].std(0))


@pytest.mark.slow
def test_a_spike_away_from_the_origin_is_found():
    centres, scales = np.array([1.3, 0]), np.array([1e-5, 5])

    def model(y):
        with plate("effects", len(y)):
            z = sample("z", dist.Bernoulli(0.5))
            prior = dist.Normal(jnp.asarray(centres)[z], jnp.asarray(scales)[z])
            effect = sample("effect", prior)
            sample("y", dist.Normal(effect), obs=y)
        sample("total", dist.Normal(effect.sum(), 100), obs=0.0)

    y = np.r_[1.8, -np.linspace(8, 10, 15)]
    fit = run(model, y)
    truth = special.softmax(stats.norm.logpdf(y[0], centres, np.hypot(1, scales)))
    assert fit.diagnostics.verdict == "good"
    assert fit.sample(KEY, 4000)["z"][:, 0].mean() == pytest.approx(truth[1], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"blocks": [["shift"], ["z"]]}])
def test_padding_adds_nothing_to_the_evidence(options):
    def model(y, length):
        shift = sample("shift", dist.Normal(2, 0.3))
        with plate("rows", len(y)), numpyro.handlers.mask(mask=length > np.arange(8)):
            z = sample("z", dist.Categorical(np.ones(3) / 3))
            sample("y", dist.Normal(shift * z), obs=y)

    shifts = np.linspace(0, 4, 401)
    rows = stats.norm.pdf(Y[:5, None, None], shifts[:, None] * np.arange(3)).mean(2)
    truth = np.log(rows.prod(0) @ stats.norm.pdf(shifts, 2, 0.3) * 0.01)
    with warnings.catch_warnings(action="ignore"):
        fit = run(model, Y, np.array(5), **options)
    assert fit.log_evidence == pytest.approx(truth, abs=0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Verdict")
def test_a_spike_at_a_latent_mean_is_kept_or_else_flagged():
    def model(y):
        mu = sample("mu", dist.Normal(3, 0.3))
        with plate("group", len(y)):
            z = sample("z", dist.Bernoulli(0.5))
            sample(
                "y",
                dist.Normal(sample("b", dist.Normal(mu, jnp.where(z, 5, 1e-7)))),
                obs=y,
            )

    fit = run(model, 3 + np.r_[0.4, -np.linspace(7, 9, 6), np.linspace(7, 9, 7)])
    right = abs(fit.sample(KEY)["z"][:, 0].mean() - 0.18) < 0.05
    assert right or fit.diagnostics.verdict in ("doubtful", "bad")


@pytest.mark.slow
def test_data_that_no_state_allows_are_named():
    def model(y):
        chance = sample("chance", dist.Beta(2, 2))
        with plate("row", len(y)):
            count = sample("count", dist.Categorical(jnp.ones(4) / 4))
            sample("y", dist.Binomial(count, chance), obs=y)

    with pytest.raises(ValueError, match=r"'y .* no state of \['count'\]"):
        run(model, np.arange(20) % 6)

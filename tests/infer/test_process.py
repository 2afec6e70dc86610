"""A fit shares its process with the user: signals, threads and BLAS."""

import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import cvi
from cvi.correct.correction import Corrector
from cvi.devices.scope import working
from cvi.engine.passes import BatchSearch
from cvi.engine.search import Search
from cvi.infer import modes
from cvi.infer.interrupts import Interrupts
from models import hard, labels

KEY = jax.random.key(0)
Y = np.random.default_rng(0).normal(1, 2, 40)


def model(y, batch=None):
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    scale = numpyro.sample("scale", dist.HalfNormal(5))
    with numpyro.plate("row", len(y), subsample_size=batch) as rows:
        numpyro.sample("y", dist.Normal(mu, scale), obs=y[rows])


def fit(*args, key=KEY):
    return cvi.CVI(model, progress_bar=False).run(key, Y, *args)


@pytest.fixture(autouse=True)
def default_handler():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def throw():
    raise KeyboardInterrupt


def send():
    signal.raise_signal(signal.SIGINT)


def interrupt(monkeypatch, owner, name, when, how):
    """Interrupt on entering a method, the first time that `when` holds."""
    method, done = getattr(owner, name), []

    def wrapped(self, *args):
        if not done and when(self, *args):
            done.append(how)
            how()
        return method(self, *args)

    monkeypatch.setattr(owner, name, wrapped)


@pytest.mark.parametrize("how", [throw, send])
def test_an_interrupt_before_any_step_is_raised(monkeypatch, how):
    interrupt(monkeypatch, Search, "advance", lambda *_: True, how)
    with pytest.raises(KeyboardInterrupt):
        fit()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("how", [throw, send])
@pytest.mark.parametrize(
    "owner, name, when",
    [
        (Search, "advance", lambda search, climb: search.climbs and not climb.elbos),
        (Search, "start", lambda search, attempt: attempt == 2),
        (Corrector, "watch", lambda *_: True),
        (Search, "confirmed", lambda *_: True),
    ],
)
def test_a_later_interrupt_returns_the_best_start(monkeypatch, owner, name, when, how):
    whole = fit()
    interrupt(monkeypatch, owner, name, when, how)
    with pytest.warns(UserWarning, match="interrupted before it was corrected"):
        result = fit()
    assert result.elbo == pytest.approx(whole.elbo, abs=0.2)
    assert result.sample(KEY)["mu"].mean() == pytest.approx(Y.mean(), abs=0.1)


@pytest.mark.slow
def test_an_interrupt_in_the_last_step_of_a_fit_by_batches_keeps_it(monkeypatch):
    interrupt(monkeypatch, BatchSearch, "finish", lambda *_: True, throw)
    with pytest.warns(UserWarning, match="interrupted"):
        result = fit(10)
    assert result.sample(KEY)["mu"].mean() == pytest.approx(Y.mean(), abs=0.1)


@pytest.mark.slow
def test_an_interrupted_fit_has_its_labels_and_can_go_on(monkeypatch):
    whole = cvi.CVI(labels.chain, progress_bar=False).run(KEY)
    interrupt(monkeypatch, Corrector, "watch", lambda *_: True, send)
    with pytest.warns(UserWarning, match="interrupted before it was corrected"):
        result = cvi.CVI(labels.chain, progress_bar=False).run(KEY)
    assert set(np.unique(result.sample(KEY)["state"])) == {0, 1, 2}
    again = cvi.CVI(labels.chain, init=result, progress_bar=False).run(KEY)
    assert again.diagnostics.verdict == "good"
    assert again.log_evidence == pytest.approx(whole.log_evidence, abs=0.05)


@pytest.mark.slow
def test_an_interrupt_in_the_search_for_modes_leaves_a_doubtful_fit(monkeypatch):
    interrupt(monkeypatch, modes, "list_modes", lambda *_: True, send)
    with pytest.warns(UserWarning, match="interrupted"):
        result = cvi.CVI(hard.unknown_sign, progress_bar=False).run(KEY, Y + 3, 0.3)
    assert result.diagnostics.verdict == "doubtful"


def test_an_interrupt_that_was_turned_into_another_error_is_restored():
    with pytest.raises(KeyboardInterrupt), Interrupts():
        try:
            send()
        except KeyboardInterrupt:
            raise ValueError from None


def test_a_second_interrupt_does_not_wait():
    with Interrupts() as interrupts:
        interrupts.patient = True
        send()
        with pytest.raises(KeyboardInterrupt):
            send()


def test_fits_in_threads_equal_fits_in_turn():
    keys = [jax.random.key(seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        elbos = [x.elbo for x in pool.map(lambda key: fit(key=key), keys)]
    assert elbos == [fit(key=key).elbo for key in keys]


def blas_threads():
    return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}


def test_blas_has_one_thread_for_the_time_of_a_fit():
    with threadpool_limits(2, "blas"):
        before, first, second = blas_threads(), working(), working()
        with ThreadPoolExecutor(1) as other:
            first.__enter__()
            other.submit(second.__enter__).result()
            assert blas_threads() == {1}
            first.__exit__(None, None, None)
            other.submit(second.__exit__, None, None, None).result()
        assert blas_threads() == before

import threading

import jax.numpy as jnp
import pytest

from cvi.devices.threads import in_turn, on_threads


@pytest.mark.parametrize("mapped", [on_threads, in_turn])
def test_results_keep_their_order_and_the_caller_shows_the_progress(mapped):
    shown = []

    def show(share):
        shown.append((share, threading.current_thread()))

    assert mapped(lambda n: n * n, range(4), show) == [0, 1, 4, 9]
    assert shown == [(n / 4, threading.current_thread()) for n in (1, 2, 3, 4)]


def test_work_on_a_thread_is_in_double_precision():
    assert on_threads(lambda x: jnp.asarray(x).dtype, [1.0, 2.0]) == [jnp.float64] * 2


def test_an_error_on_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        on_threads(lambda n: 1 / n, [1, 0, 2])

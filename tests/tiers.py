"""Spread a test's cases over the tiers of docs/testing.md."""

from functools import partial

import pytest

slow = partial(pytest.param, marks=pytest.mark.slow)
accuracy = partial(pytest.param, marks=pytest.mark.accuracy)


def tiered(cases, *, quick=(), slow=None):
    """The cases that are not named fall to the next tier: `slow`, or `accuracy`."""
    cases = list(cases)
    assert all(case in cases for case in (*quick, *(slow or ()))), "No such case."

    def marks(case):
        if case in quick:
            return ()
        if slow is None or case in slow:
            return pytest.mark.slow
        return pytest.mark.accuracy

    return [pytest.param(case, marks=marks(case)) for case in cases]

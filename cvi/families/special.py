"""Special functions that JAX lacks, in forms that do not cancel."""

import jax

BERNOULLI_NUMBERS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
TRIGAMMA_SHIFT = 10


@jax.jit
def trigamma_excess(x: jax.Array) -> jax.Array:
    """ψ′(x) − 1/x for x > 0: the asymptotic series at x + 10, and the recurrence."""
    far = 1 / (x + TRIGAMMA_SHIFT)
    series = 0.0
    for number in reversed(BERNOULLI_NUMBERS):
        series = number + series * far**2
    excess = far**2 * (0.5 + far * series)
    for shift in range(TRIGAMMA_SHIFT):
        near = x + shift
        excess += 1 / (near**2 * (near + 1))
    return excess

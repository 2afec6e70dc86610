"""How each start of a run climbed."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from pandas import DataFrame


class History(NamedTuple):
    """The ELBO, the step size and the time at each step of each start."""

    elbos: list[np.ndarray]
    rates: list[np.ndarray]
    kept: int
    seconds: list[np.ndarray] | None = None  # From the run's beginning to a step's end.

    def frame(self) -> "DataFrame":
        import pandas  # Here, since it would slow `import cvi`.

        steps = [np.arange(len(elbo)) + 1 for elbo in self.elbos]
        start = np.repeat(np.arange(len(steps)), [len(x) for x in steps])
        return pandas.DataFrame(
            {
                "start": start + 1,
                "step": np.concatenate(steps),
                "elbo": np.concatenate(self.elbos, dtype=float),
                "step_size": np.concatenate(self.rates, dtype=float),
                "seconds": np.concatenate(self.seconds) if self.seconds else np.nan,
                "kept": start == self.kept,
            }
        )

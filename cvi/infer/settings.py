"""What a run is asked for."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Settings(NamedTuple):
    """As in `CVI`."""

    max_steps: int
    step_size: float
    num_starts: int | None
    correct: bool
    effective_draws: int | None
    resume: Mapping[
        str, np.ndarray
    ]  # An earlier q, from which the first start goes on.

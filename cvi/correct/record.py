"""The draws of some chains, in bounded memory."""

from dataclasses import dataclass, field

import numpy as np

from cvi.correct.space import Draws, Points

ROOMY, MOST = 30_000_000, 220_000_000  # Numbers: 240 MB, or 1.8 GB if it must be.
# Among thousands of latents, chance alone keeps some R-hat over its limit until there
# are about so many independent draws.
AMPLE = 4400


def capacity(size: int) -> int:
    """The draws of so many latents that are kept, for the default aim."""
    return max(ROOMY // size, min(AMPLE, MOST // size))


@dataclass
class Record:
    """The chains take turns. When it is full, every other transition is dropped."""

    chains: int
    rows: int  # The most draws.
    stride: int = 1
    transitions: int = 0
    kept: int = 0  # Transitions.
    marks: list[np.ndarray] = field(default_factory=list)  # They tell states apart.
    buffers: Draws = field(default_factory=dict)  # Only pages in use take memory.

    def add(self, points: Points) -> None:
        room = self.rows // self.chains // 2 * 2
        if not self.buffers:
            values = points.values.items()
            self.buffers = {n: np.empty((room, *x.shape), x.dtype) for n, x in values}
        if self.kept == room:
            self.thin()
        if self.transitions % self.stride == 0:
            for name, buffer in self.buffers.items():
                buffer[self.kept] = points.values[name]
            self.marks.append(points.noise[:, 0].copy())
            self.kept += 1
        self.transitions += 1

    def thin(self) -> None:
        self.kept, self.stride, self.marks = (
            self.kept // 2,
            2 * self.stride,
            self.marks[: self.kept : 2],
        )
        for buffer in self.buffers.values():
            for row in range(self.kept):
                buffer[row] = buffer[2 * row]

    def trim(self, size: int, aim: float) -> bool:
        """Thin a vast record to what a fit needs to hold; say whether it was."""
        stride = self.stride
        while (rows := self.kept * self.chains) * size > 2 * ROOMY and rows > 2.5 * aim:
            self.kept -= self.kept % 2
            self.thin()
        return self.stride > stride

    @property
    def made(self) -> int:
        """The draws so far, kept or not."""
        return self.transitions * self.chains

    @property
    def distinct(self) -> int:
        return len(np.unique(self.marks))

    @property
    def draws(self) -> Draws:
        rows = self.kept * self.chains
        return {
            n: x[: self.kept].reshape(rows, *x.shape[2:])
            for n, x in self.buffers.items()
        }

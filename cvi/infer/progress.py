"""One line with a run's phase and best ELBO, which also lets an interrupt through."""

import math
import sys
import time
from threading import Event, Thread
from typing import Any, Self

from tqdm import tqdm

from cvi.engine.climb import Climb
from cvi.infer.interrupts import Interrupts

TICK = 0.5  # Seconds between redrawings, so that the clock runs while XLA compiles.


class Progress:
    def __init__(self, interrupts: Interrupts, shown: bool) -> None:
        self.interrupts, self.began = interrupts, time.monotonic()
        self.bar = tqdm(
            desc="reading the model",
            bar_format="CVI [{elapsed}] {desc}",
            disable=not (shown and is_watched()),
            miniters=0,
            dynamic_ncols=True,
        )
        self.ended = Event()
        self.starts = 0  # As planned; none once the starts have given way to a scan.
        self.climb: Climb | None = None
        self.earlier = self.best = -math.inf  # The ELBO before that climb, and with it.

    def __enter__(self) -> Self:
        if not self.bar.disable:
            Thread(target=self.tick, daemon=True).start()
        return self

    def __exit__(self, *_: Any) -> None:
        self.ended.set()
        self.bar.close()

    def tick(self) -> None:
        while not self.ended.wait(TICK):
            self.bar.refresh()

    def phase(self, name: str, starts: int = 0) -> None:
        self.starts = starts
        self.bar.set_description_str(self.with_elbo(name))

    def compiling(self, starts: int) -> None:
        """Begin a search, whose ELBOs are not those of any before it."""
        self.climb, self.earlier, self.best = None, -math.inf, -math.inf
        self.phase("compiling", starts)

    def finish(self, elbo: float, verdict: str) -> None:
        self.bar.set_description_str(f"done: {verdict}, ELBO {elbo:.6g}", refresh=False)

    def step(self, start: int, climb: Climb) -> None:
        if climb is not self.climb:
            self.climb, self.earlier = climb, self.best
        self.best = max(self.earlier, climb.elbos[-1])
        planned = f" of {self.starts}" * (start < self.starts)
        name = f"start {start + 1}{planned}" if self.starts else "refining"
        self.interrupts.patient = True
        self.show(f"{name}, step {len(climb.elbos)}")

    def parts(self, stage: str, share: float) -> None:
        self.interrupts.patient = True
        self.show(f"{share:.0%} of the parts {stage}")

    def watch(self, stage: str, spent: float) -> None:
        """`spent` is a share of the correction's budget."""
        self.show(f"correcting: {stage}, {spent:.1%} of the budget", 0)

    def show(self, text: str, steps: int = 1) -> None:
        self.bar.set_description_str(self.with_elbo(text), refresh=False)
        self.bar.update(steps)
        self.interrupts.check()

    def with_elbo(self, text: str) -> str:
        known = math.isfinite(self.best)
        return f"{text}; best ELBO {self.best:.6g}" if known else text


def is_watched() -> bool:
    """Whether the output is a terminal or a notebook."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())

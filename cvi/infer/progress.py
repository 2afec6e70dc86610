"""One bar for the steps and the correction, which also lets an interrupt through."""

from typing import Any, Self

from tqdm.auto import tqdm

from cvi.engine.climb import Climb
from cvi.infer.interrupts import Interrupts


class Progress:
    def __init__(self, interrupts: Interrupts, shown: bool) -> None:
        self.interrupts = interrupts
        self.bar = tqdm(desc="CVI", unit=" steps", disable=not shown, miniters=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.bar.close()

    def step(self, start: int, climb: Climb) -> None:
        self.interrupts.patient = True
        self.show(f"start {start + 1}, ELBO {climb.elbos[-1]:.6g}", 1)

    def parts(self, stage: str, share: float) -> None:
        self.interrupts.patient = True
        self.show(f"{share:.0%} of the parts {stage}", 1)

    def watch(self, stage: str, spent: float) -> None:
        """`spent` is a share of the correction's budget."""
        self.show(f"correcting by {stage}, {spent:.1%} of the budget", 0)

    def show(self, text: str, steps: int) -> None:
        self.bar.set_postfix_str(text, refresh=False)
        self.bar.update(steps)
        self.interrupts.check()

"""Run the checks on one model, and name the outcome."""

import re
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

import cvi
from cvi.graph.check.screen import screen
from cvi.graph.read.batches import read_subsampling
from cvi.infer.route import refuse_stream
from models.generated.check_plan import check_plan
from models.generated.check_reading import check_reading
from models.generated.check_results import check_guide, check_predict
from models.generated.generate import Case
from models.generated.interpreter import compiled
from models.generated.subject import Mismatch, Subject
from models.generated.truth import Truth, find_truth

Check = Callable[[Subject], None]

AGREES, REFUSED, CRASHED, MISMATCH = "agrees", "refused", "crashed", "silent mismatch"
ILLEGAL = "illegal"  # NumPyro itself fails on the model.
CHECKS = (check_reading, check_plan, check_guide, check_predict)


class Outcome(NamedTuple):
    kind: str
    stage: str = ""
    message: str = ""

    @property
    def cause(self) -> str:
        """The message, less what differs between models with the same fault."""
        return re.sub(r"0x\w+|'[^']*'|\[.*\]|-?\d[\d.]*", "_", self.message)[:100]


def usual_checks(seed: int) -> list[Check]:
    """Predictions are costly, so each kind gets a quarter of the seeds."""
    predictions = [[check_guide], [check_predict], [], []]
    return [check_reading, check_plan, *predictions[seed % 4]]


def compare(case: Case, checks: Sequence[Check] = CHECKS) -> Outcome:
    """Run the checks in NumPy, and let XLA confirm any mismatch."""
    outcome = attempt(case, checks)
    if outcome.kind != MISMATCH:
        return outcome
    with compiled():
        return attempt(case, checks)


def attempt(case: Case, checks: Sequence[Check]) -> Outcome:
    """Stop at the first check that does not pass."""
    with jax.enable_x64(True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            truth = find_truth(case)
        except Exception as error:
            return Outcome(ILLEGAL, "truth", describe(error))
        stage = "read"
        try:
            subject = read(case, truth)
            for check in checks:
                stage = check.__name__.removeprefix("check_")
                check(subject)
        except Exception as error:
            return Outcome(classify(error, case), stage, describe(error))
    return Outcome(AGREES)


def read(case: Case, truth: Truth) -> Subject:
    plates, whole = read_subsampling(case.model(), (), case.data)
    if whole is None:
        raise refuse_stream(plates[0])
    reading = screen(whole)
    return Subject(case, truth, reading.build(), reading.data)


def classify(error: Exception, case: Case) -> str:
    """A refusal is a `ValueError` of our own that names a site or a plate."""
    if isinstance(error, Mismatch):
        return MISMATCH
    stems = re.findall(r"'(?:\w+/)*([a-z]+\d*)[^']*'", str(error))
    named = any(f"'{stem}'" in case.code for stem in stems)
    last = traceback.extract_tb(error.__traceback__)[-1]
    ours = is_ours(last) or last.filename == __file__
    return REFUSED if isinstance(error, ValueError) and named and ours else CRASHED


def is_ours(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(Path(cvi.__file__).parent)


def describe(error: Exception) -> str:
    text = " ".join(str(error).split())[:400]
    if isinstance(error, Mismatch):
        return text
    frames = traceback.extract_tb(error.__traceback__)
    ours = list(filter(is_ours, frames)) or frames
    place = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}"
    return f"{type(error).__name__}: {text} ({place})"

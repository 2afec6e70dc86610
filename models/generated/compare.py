"""Run the checks on one model, and name the outcome."""

import re
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from cvi.graph.batches import read_subsampling
from cvi.graph.screen import screen
from models.generated.check_plan import check_plan
from models.generated.check_reading import check_reading
from models.generated.check_results import check_guide, check_predict
from models.generated.generate import Case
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
        return re.sub(r"'[^']*'|\[.*\]|-?\d[\d.]*", "_", self.message)[:100]


def compare(case: Case, checks: Sequence[Check] = CHECKS) -> Outcome:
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
            return Outcome(classify(error, truth), stage, describe(error))
    return Outcome(AGREES)


def read(case: Case, truth: Truth) -> Subject:
    _, whole = read_subsampling(case.model(), (), case.data)
    if whole is None:
        raise Mismatch("the model is taken for a stream")
    reading = screen(whole)
    return Subject(case, truth, reading.build(), reading.data)


def classify(error: Exception, truth: Truth) -> str:
    """A refusal is a `ValueError` of our own that names a site."""
    if isinstance(error, Mismatch):
        return MISMATCH
    sites = [*truth.log_probs, *truth.params, *truth.deterministic]
    named = any(repr(name) in str(error) for name in sites)
    ours = "cvi" in Path(origin(error).filename).parts[-3:]
    return REFUSED if isinstance(error, ValueError) and named and ours else CRASHED


def origin(error: Exception) -> traceback.FrameSummary:
    return traceback.extract_tb(error.__traceback__)[-1]


def describe(error: Exception) -> str:
    text = " ".join(str(error).split())[:400]
    if isinstance(error, Mismatch):
        return text
    frames = traceback.extract_tb(error.__traceback__)
    ours = [x for x in frames if "cvi" in Path(x.filename).parts[-3:]] or frames
    place = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}"
    return f"{type(error).__name__}: {text} ({place})"

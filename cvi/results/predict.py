"""Draw what a model would observe."""

import warnings
from collections.abc import Iterable

from cvi.graph.expression import inputs_of
from cvi.graph.read.arguments import Arguments
from cvi.graph.read.reader import read
from cvi.posterior.part import Draws
from cvi.results.call import Call
from cvi.results.drawn import Drawn
from cvi.results.outline import DETERMINISTIC, LATENT, OBSERVED, requested, with_role

LEFT_IN = "The arguments still hold the observed values of {}. "
REPLACED = (
    "They were replaced by fresh draws, each given the observed values before it. Pass "
    "None in their place to predict without them."
)


def predict(
    drawn: Drawn, arguments: Arguments, return_sites: Iterable[str] | None
) -> Draws:
    call = Call.checked(drawn.source, arguments)
    call.warn(call.outline)
    if observed := left_in(call):
        warnings.warn(LEFT_IN.format(observed) + REPLACED, stacklevel=3)
    available = with_role(call.outline, LATENT, OBSERVED, DETERMINISTIC)
    return call.simulate(requested(available, return_sites), drawn)


def left_in(call: Call) -> list[str]:
    """The observed sites, less forecasts: those whose scan draws on past their data."""
    source, observed = call.source, with_role(call.outline, OBSERVED)
    if not any(call.outline[name].scanned for name in observed):
        return observed
    model = source.model or read(source.function, *call.arguments).build()

    def is_forecast(name: str) -> bool:
        drawn = model.seed in inputs_of([model.factors[name].value])
        return drawn and call.outline[name].scanned

    return [name for name in observed if not is_forecast(name)]

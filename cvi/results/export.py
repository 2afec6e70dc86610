"""A fit as ArviZ data."""

import importlib
import importlib.metadata
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cvi.graph import host
from cvi.graph.read.arguments import named_arrays
from cvi.posterior.part import Draws
from cvi.results.axes import SAMPLE_DIMS, Axes, legal
from cvi.results.call import Call
from cvi.results.drawn import Drawn
from cvi.results.likelihood import event_axes, observations
from cvi.results.outline import LATENT, with_role
from cvi.results.source import Source

ArvizData = Any  # A `DataTree` for ArviZ 1, or an `InferenceData` for earlier versions.
BY_OBSERVATION = (
    "log_likelihood",
    "observed_data",
    "prior_predictive",
    "posterior_predictive",
)


def data_groups(source: Source) -> tuple[dict[str, Draws], dict[str, np.ndarray]]:
    """The observed and constant data, and which observations count where not all do."""
    assert source.model and source.arguments
    known = dict(zip(source.model.data, source.data, strict=True))
    observed, counted = {}, {}
    for name, factor in observations(source).items():
        used = np.ones(factor.log_prob.shape, bool)
        if factor.weight is not None and not factor.weight.unknowns:
            used &= np.asarray(host.compute([factor.weight], known)[0]) != 0
        if not (rows := used.any(event_axes(factor))).all():
            counted[name] = rows
        if not factor.value.unknowns:
            value = np.asarray(host.compute([factor.value], known)[0])
            if (used.sum(event_axes(factor))[rows] < used.size // rows.size).any():
                shape = used.shape + (1,) * len(factor.event_shape)
                value = np.where(used.reshape(shape), value, np.nan)
            shape = source.record.outline[name].shape
            observed[name] = np.array(np.broadcast_to(value, shape))
    outline = source.record.outline
    constant = {
        name: np.asarray(x)
        for name, x in named_arrays(source.function, source.arguments).items()
        if name not in outline
        and not any(np.array_equal(x, y) for y in observed.values())
    }
    return {"observed_data": observed, "constant_data": constant}, counted


def rerun(drawn: Drawn, names: list[str]) -> Draws:
    """Run the training call from the drawn latents, or from the prior without any."""
    source, outline = drawn.source, drawn.source.record.outline
    for name in with_role(outline, LATENT):
        if name not in drawn.latents and outline[name].kind == "ImproperUniform":
            raise ValueError(f"The prior of {name!r} is improper, so it has no draws.")
    return Call(source, list(drawn.latents)).simulate(names, drawn)


def prior_groups(drawn: Drawn, sites: list[str]) -> dict[str, Draws]:
    observed = list(observations(drawn.source))
    draws = rerun(replace(drawn, latents={}), sites + observed)
    return {
        "prior": {name: draws[name] for name in sites},
        "prior_predictive": {name: draws[name] for name in observed},
    }


def as_arviz(
    groups: dict[str, Draws],
    counted: dict[str, np.ndarray],
    naming: Axes,
    attrs: dict[str, Any],
) -> ArvizData:
    """Name each array's axes, and drop the rows that `counted` says are masked."""
    import xarray

    naming.check({name for group in groups.values() for name in group})

    def variable(group: str, name: str, x: np.ndarray) -> xarray.DataArray:
        leading = () if group.endswith("_data") else SAMPLE_DIMS
        x = x[None] if leading else x
        axes = [*leading, *naming.names(name, x.ndim - len(leading))][: x.ndim]
        labels = {
            dim: np.asarray(naming.labels(name, dim, size))
            for dim, size in zip(axes, x.shape, strict=True)
        }
        if name in counted and group in BY_OBSERVATION:
            # ArviZ has no masks, and would score a masked row as a perfect prediction.
            rows, start, dim = counted[name], len(leading), legal(f"{name}_row")
            names = labels[axes[start]] if rows.ndim == 1 else np.arange(rows.size)
            labels[dim] = np.asarray(names)[rows.ravel()]
            axes[start : start + rows.ndim] = [dim]
            x = x[(slice(None),) * start + (rows,)]
        return xarray.DataArray(x, {dim: labels[dim] for dim in axes}, axes)

    def dataset(group: str, arrays: Draws) -> Any:
        found = {
            name: variable(group, name, leaf)
            for site, x in arrays.items()
            for path, leaf in jax.tree.leaves_with_path(x)
            for name in [site + jax.tree_util.keystr(path)]
        }
        # A variable named like a dimension, or like another, would be lost.
        taken, variables = {dim for x in found.values() for dim in x.dims}, {}
        for name, x in found.items():
            name = legal(name)
            while name in taken or name in variables:
                name += "_"
            variables[name] = x
        return xarray.merge([variables], join="exact").assign_attrs(attrs)

    datasets = {name: dataset(name, group) for name, group in groups.items() if group}
    if importlib.metadata.version("arviz").startswith("0."):
        return importlib.import_module("arviz").InferenceData(attrs=attrs, **datasets)
    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=attrs), **datasets})

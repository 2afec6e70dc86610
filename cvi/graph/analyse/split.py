"""Prove that a model is many independent parts, and make the model of one of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from numpyro.distributions import constraints

from cvi.graph.analyse.axes import ABSENT, MIXED, agreed, follow
from cvi.graph.analyse.groups import Grouping, groupings, lookups, members
from cvi.graph.analyse.narrow import Mixed
from cvi.graph.analyse.section import Cut, Section
from cvi.graph.analyse.summands import split_factor
from cvi.graph.expression import Node, ancestry, computes
from cvi.graph.host import compute
from cvi.graph.model import Data, Factor, Latent, Model
from cvi.graph.supports import same_support, unwrapped


@dataclass(frozen=True, eq=False)
class Split:
    """A model whose latents each have an axis with one position for each part.

    Of `part`, only the densities, the supports and the priors' guides can be evaluated.
    It keeps the axis, at length one, and has no constant factors.
    """

    whole: Model
    part: Model
    axes: Mapping[str, int]
    count: int
    tables: tuple[Grouping, ...]
    cuts: tuple[Cut, ...]

    def data(self, data: Data) -> Iterator[Data]:
        """Of each part in turn: where it lies, and then what is cut out there."""
        wanted = [x.labels[0] for x in self.tables] + [x.node for x in self.cuts]
        found = compute(wanted, self.whole.known(data, {}))
        arrays = found[len(self.tables) :]
        levels = [(np.arange(self.count)[:, None], np.ones((self.count, 1), bool))]
        levels += map(members, self.tables, found)
        for part in range(self.count):
            taken = (
                x if axis is ABSENT else x.take(levels[level][0][part], axis)
                for x, (_, axis, level) in zip(arrays, self.cuts, strict=True)
            )
            yield [*(x[part] for level in levels for x in level), *taken]

    @property
    def plate(self) -> str | None:
        """The name of the plate that the parts lie along, if they do."""
        for name, axis in self.axes.items():
            factor, rank = self.whole.factors[name], len(self.whole.latents[name].shape)
            for frame in factor.plates:
                if frame.dim == axis + factor.event_dim - rank:
                    return frame.name
        return None


def find_split(model: Model, tables: Sequence[Grouping] = ()) -> Split | None:
    """None unless the graph proves it, given that these columns label rows by part."""
    if not (lengths := common_lengths(model)):
        return None
    latents, factors = list(model.latents.values()), opened(model)
    targets = [f.log_prob for f in factors.values() if f.log_prob.unknowns]
    targets += [x for latent in latents for x in jax.tree.leaves(latent.support)]
    for first in long_axes(latents[0]):
        count = latents[0].shape[first]
        own = tuple(x for x in tables if x.count == count)
        ends = before_lookups(targets, own, count)
        if count in lengths and (axes := agreeing_axes(latents, first, ends)):
            try:
                return make_split(model, factors, targets, axes, own)
            except Mixed:
                continue
    return None


def find_tables(model: Model, data: Data) -> tuple[Grouping, ...]:
    """The columns of labels by which rows may belong to parts."""
    found, rows = (), [factor.log_prob for factor in model.factors.values()]
    for count in common_lengths(model):
        if nodes := [equation.inputs[1] for equation, _ in lookups(rows, count)]:
            labels = compute(nodes, model.known(data, {}))
            found += groupings(dict(zip(nodes, labels, strict=True)), count)
    return found


def common_lengths(model: Model) -> list[int]:
    """Of the axes that every latent has, which rules out most models at once."""
    lengths = [{x.shape[a] for a in long_axes(x)} for x in model.latents.values()]
    return sorted(set.intersection(*lengths)) if lengths and not model.params else []


def long_axes(latent: Latent) -> list[int]:
    """Those whose positions are mapped to unconstrained space one by one."""
    if latent.discrete or latent.free or not latent.node.size:
        return []
    if same_support(latent.support, constraints.sphere):
        return []
    batch = latent.shape[: len(latent.shape) - unwrapped(latent.support).event_dim]
    return [axis for axis, size in enumerate(batch) if size > 1]


def opened(model: Model) -> dict[str, Factor]:
    """The latents' factors, with any that the user has summed laid out in its terms."""
    names = frozenset(model.latents)
    found = {name: x for name, x in model.factors.items() if name in names}
    for factor in model.factors_of(list(names)):
        if factor.name not in names:
            for index, term in enumerate(split_factor(factor, names)):
                found[f"{factor.name} ({index})" if index else factor.name] = term
    return found


def before_lookups(
    targets: Sequence[Node], tables: Sequence[Grouping], count: int
) -> list[tuple[Node, int | None]]:
    """How far an axis of the latents is followed, and where it must then be."""
    labels, ends = {x for table in tables for x in table.labels}, []
    for target in targets:
        found = [x for x in lookups([target], count) if x[0].inputs[1] in labels]
        ends += [(e.inputs[0], axis) for e, axis in found] or [(target, ABSENT)]
    return ends


def agreeing_axes(
    latents: Sequence[Latent], first: int, ends: Sequence[tuple[Node, int | None]]
) -> dict[str, int] | None:
    """An axis of each latent, which all reach each end along one and the same."""
    count, axes = latents[0].shape[first], {}
    targets, reached = [node for node, _ in ends], [axis for _, axis in ends]
    for latent in latents:
        for axis in long_axes(latent) if axes else [first]:
            if latent.shape[axis] == count:
                both = list(map(agreed, reached, follow(latent.node, axis, targets)))
                if MIXED not in both:
                    axes[latent.name], reached = axis, both
                    break
        else:
            return None
    return axes


def make_split(
    model: Model,
    factors: Mapping[str, Factor],
    targets: Sequence[Node],
    axes: Mapping[str, int],
    tables: tuple[Grouping, ...],
) -> Split:
    section = Section.through(model, axes, tables)
    for equation in ancestry(targets):
        if any(x.unknowns for x in equation.inputs):
            section.add(equation)
    latents = {name: section.latent(x, axes[name]) for name, x in model.latents.items()}
    guides = {
        name: section.guides(factors[name], latent, axes[name])
        for name, latent in model.latents.items()
    }
    own = {name: section.factor(x, guides.get(name, {})) for name, x in factors.items()}
    part = replace(
        model, data=section.data, latents=latents, factors=own, deterministic={}
    )
    check_rules(part)
    count = section.levels[0].length
    return Split(model, part, axes, count, tables, tuple(section.inputs))


def check_rules(part: Model) -> None:
    """A custom derivative is narrowed only when it is traced, and may mix then."""
    factors = part.factors_of(list(part.latents))

    def derivative(data: Data, values: dict) -> tuple:
        return jax.jvp(partial(part.log_density, factors, data), [values], [values])

    if computes([factor.log_prob for factor in factors], "custom_jvp_call"):
        types = jax.tree.map(lambda x: x.aval, (part.data, part.unknowns))
        try:
            jax.eval_shape(derivative, *types)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise Mixed from error  # The plan of the whole says what is wrong.

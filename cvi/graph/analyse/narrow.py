"""Apply an equation at a few positions of an axis that it never mixes.

An operand that has the axis holds only those positions. One without it is whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from cvi.graph.analyse.axes import ABSENT, MIXED, land, shape_of
from cvi.graph.expression import NodeValue
from cvi.graph.gamma import log_gamma
from cvi.graph.primitives import CALLS, bind, interpret, scan_layout

Axes = Sequence[int | None]


class Mixed(Exception):
    """The positions of the axis are not known to stay apart."""


class Piece(NamedTuple):
    value: NodeValue
    axis: int | None = ABSENT


class Filled(NamedTuple):
    """A scalar that is broadcast only when its shape is known, and so never whole."""

    eqn: JaxprEqn
    scalar: NodeValue


def along(eqn: JaxprEqn, axes: Axes, length: int) -> list[int | None]:
    """Give the axis also to each operand that is read position by position."""
    axes, results = list(axes), land(eqn, list(axes))
    if MIXED in results:
        raise Mixed(eqn.primitive.name)
    for operand, var in enumerate(eqn.invars):
        for axis, size in enumerate(shape_of(var)):
            if axes[operand] is ABSENT and size == length:
                trial = [*axes[:operand], axis, *axes[operand + 1 :]]
                axes = trial if land(eqn, trial) == results else axes
    return axes


def resized(shape: Sequence[int], axis: int | None, size: int) -> tuple[int, ...]:
    return tuple(size if place == axis else x for place, x in enumerate(shape))


@dataclass(frozen=True)
class Narrow:
    positions: Array
    length: int  # Of the whole axis.

    def take(self, piece: Piece, axis: int | None) -> NodeValue:
        """A value at the positions, if it is still whole and `axis` wants them."""
        if isinstance(filled := piece.value, Filled):
            return self.primitive(filled.eqn, [filled.scalar], ABSENT, axis)[0]
        if piece.axis == axis:
            return piece.value
        if piece.axis is not ABSENT:
            raise Mixed
        return jnp.take(piece.value, self.positions, axis, mode="clip")

    def apply(self, eqn: JaxprEqn, operands: Sequence[Piece]) -> list[Piece]:
        name, axes = eqn.primitive.name, [x.axis for x in operands]
        if all(axis is ABSENT for axis in axes):
            values = list(map(self.take, operands, axes))
            if name == "broadcast_in_dim" and not shape_of(eqn.invars[0]):
                return [Piece(Filled(eqn, *values))]
            return list(map(Piece, bind(eqn, *values)))
        axes = along(eqn, axes, self.length)
        values, results = list(map(self.take, operands, axes)), land(eqn, axes)
        if name == "custom_jvp_call":
            found = self.with_rule(eqn, values, axes, results)
        elif name in CALLS:
            found = self.call(eqn.params[CALLS[name]], values, axes, results)
        elif name == "scan":
            found = self.scan(eqn, values, axes, results)
        elif name == "lgamma":  # Each part evaluates it thousands of times.
            found = [log_gamma(*values)]
        else:
            found = self.primitive(eqn, values, axes[0], results[0])
        return list(map(Piece, found, results))

    def primitive(
        self, eqn: JaxprEqn, values: list, before: int | None, after: int | None
    ) -> list[NodeValue]:
        """Some spell out a shape, of their first operand or of their result."""
        key, axis = {
            "broadcast_in_dim": ("shape", after),
            "reshape": ("new_sizes", after),
            "slice": ("limit_indices", before),
            "dynamic_slice": ("slice_sizes", before),
            "gather": ("slice_sizes", before),
        }.get(eqn.primitive.name, ("", ABSENT))
        if axis is ABSENT or eqn.params[key][axis] != self.length:
            return bind(eqn, *values)
        shape = resized(eqn.params[key], axis, len(self.positions))
        return bind(eqn.replace(params=eqn.params | {key: shape}), *values)

    def call(
        self, jaxpr: Jaxpr | ClosedJaxpr, values: Sequence, axes: Axes, results: Axes
    ) -> list[NodeValue]:
        captured = map(Piece, getattr(jaxpr, "consts", ()))
        inputs = [*captured, *map(Piece, values, axes)]
        jaxpr = jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr
        found = interpret(jaxpr, inputs, self.apply, lambda x: Piece(x.val))
        return list(map(self.take, found, results))

    def scan(
        self, eqn: JaxprEqn, values: list, axes: Axes, results: Axes
    ) -> list[NodeValue]:
        fixed, count = scan_layout(eqn.params)
        end = fixed + count

        def per_step(stacked: Axes) -> list[int | None]:
            return [axis if axis is ABSENT else axis - 1 for axis in stacked]

        inner = [*axes[:end], *per_step(axes[end:])]
        after = [*axes[fixed:end], *per_step(results[count:])]

        def step(carries: list, xs: list) -> tuple[list, list]:
            inputs = [*values[:fixed], *carries, *xs]
            found = self.call(eqn.params["jaxpr"], inputs, inner, after)
            return found[:count], found[count:]

        length, reverse = eqn.params["length"], eqn.params["reverse"]
        carries, ys = lax.scan(step, values[fixed:end], values[end:], length, reverse)
        return [*carries, *ys]

    def with_rule(
        self, eqn: JaxprEqn, values: list, axes: Axes, results: Axes
    ) -> list[NodeValue]:
        """A custom derivative is traced for whole arrays, and narrowed in its turn."""
        avals, length = [var.aval for var in eqn.invars], self.length
        varying = [
            place
            for place in range(eqn.params["num_consts"], len(axes))
            if axes[place] is not ABSENT and getattr(avals[place], "dtype").kind == "f"  # noqa: B009
        ]

        def whole(primals: list, tangents: list) -> tuple[list, list]:
            def moved(*xs: NodeValue) -> list:
                given = dict(enumerate(primals)) | dict(zip(varying, xs, strict=True))
                return bind(eqn, *given.values())

            return jax.jvp(moved, [primals[place] for place in varying], tangents)

        @jax.custom_jvp
        def function(positions: Array, values: list) -> list:
            call = partial(Narrow(positions, length).call, eqn.params["call_jaxpr"])
            return call(values, axes, results)

        @function.defjvp
        def rule(primals: tuple, tangents: tuple) -> tuple[list, list]:
            jaxpr = jax.make_jaxpr(whole)(avals, [avals[place] for place in varying])
            found = Narrow(primals[0], length).call(
                jaxpr,
                [*primals[1], *(tangents[1][place] for place in varying)],
                [*axes, *(axes[place] for place in varying)],
                [*results, *results],
            )
            return found[: len(results)], found[len(results) :]

        return function(self.positions, values)

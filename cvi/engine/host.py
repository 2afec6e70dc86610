"""Step on the host, where the only programs are those that read the model."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from cvi.blocks.block import Block, Estimate, Inputs, Noise, Q
from cvi.blocks.constants import Constants
from cvi.devices.arrays import Tree
from cvi.devices.compile import MANY, jit
from cvi.devices.threads import on_threads
from cvi.engine.control import State
from cvi.engine.step import Engine, Info, Pass


class Question(NamedTuple):
    """What an estimate depends on."""

    held: list[Any]  # The inputs and q's arrays, which may be large.
    noise: list[Any]

    def repeats(self, other: "Question") -> bool:
        same = all(map(operator.is_, self.held, other.held))
        return same and all(map(np.array_equal, self.noise, other.noise))


@dataclass(eq=False)
class Hosted:
    """A block whose `measure` is compiled, and which remembers its last estimate.

    If nothing else has moved, a step begins with the one that tested the step before.
    """

    block: Block
    program: Callable[..., Tree]
    last: tuple[Question, Estimate] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.block, name)

    def estimate(self, inputs: Inputs, q: Q, noise: Noise) -> Estimate:
        held = jax.tree.leaves(() if isinstance(self.block, Constants) else q)
        asked = Question([inputs, *held], jax.tree.leaves(noise))
        if not (self.last and asked.repeats(self.last[0])):
            self.last = None  # Its arrays may be large.
            measured = self.measure(inputs, q, noise)
            self.last = asked, self.block.digest(q, noise, measured)
        return self.last[1]

    def measure(self, inputs: Inputs, q: Q, noise: Noise) -> Tree:
        def measure(piece: Noise) -> Tree:
            return jax.block_until_ready(self.program(inputs, q, piece))

        if len(pieces := self.block.pieces(inputs, noise)) == 1:
            return self.program(inputs, q, noise)
        return jax.tree.map(lambda *x: np.concatenate(x), *on_threads(measure, pieces))

    def share(self, inputs: Inputs, q: Q, noise: Noise) -> Any:
        return self.estimate(inputs, q, noise).share


@dataclass(frozen=True)
class HostPass:
    """A pass, with a program for each block that reads the model."""

    engine: Engine
    programs: Mapping[str, Any]

    def fresh(self) -> "HostPass":
        """A copy for one fit, since it remembers the inputs of its last estimates."""
        return replace(self)

    @cached_property
    def own(self) -> Engine:
        blocks = (
            x if x.idle else cast(Block, Hosted(x, self.programs[x.name]))
            for x in self.engine.blocks
        )
        return replace(self.engine, blocks=tuple(blocks))

    @np.errstate(all="ignore")
    def __call__(self, *arguments: Any) -> tuple[State, Info]:
        return self.own.one_pass(*arguments)

    def calls(self, inputs: Inputs, q: Q) -> dict[str, tuple[Any, tuple]]:
        """The programs, slowest first, with arguments for which to compile them."""
        blocks = (x for x in reversed(self.engine.blocks) if not x.idle)
        key = np.zeros(2, np.uint32)
        return {
            x.name: (
                self.programs[x.name],
                (inputs, q, x.pieces(inputs, x.noise(key, False))[0]),
            )
            for x in blocks
        }


def compile_pass(engine: Engine, calls: float = MANY) -> Pass:
    """Compile as little of it as its blocks allow."""
    if not engine.hosted:
        return jit(engine.one_pass, calls)
    busy = (block for block in engine.blocks if not block.idle)
    return HostPass(engine, {block.name: jit(block.measure, calls) for block in busy})

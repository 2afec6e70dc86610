"""The controller, which turns each block's estimates into step sizes and a stop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from jax import Array

from cvi.blocks.block import Block, Q
from cvi.devices.either import xp
from cvi.engine.policies import (
    Control,
    Noiseless,
    OverBatches,
    OverDraws,
    Policy,
    Signal,
    zero,
)
from cvi.engine.update import Limits, Move
from cvi.plan.batches import Batched

FIRST_RADIUS = 10.0  # In KL: a first step may move a mean by four or five sds.
BOLD_RADIUS = 200.0  # Twenty sds, which is as far as starts lie from the centre.
# The stalls at which an approach by batches begins and ends. Coupled family blocks
# creep, which noise hides, and long first steps would commit them to a poor optimum.
APPROACH, CREEPING_APPROACH = (0, 8), (25, 125)


class State(NamedTuple):
    q: Q
    radii: Mapping[str, Array]  # Of each block's trust region.
    controls: Mapping[str, Control]  # Each policy's, by the name of its first block.


@dataclass(frozen=True)
class Controller:
    policies: tuple[Policy, ...]
    radius: float = FIRST_RADIUS

    @classmethod
    def on_all_rows(cls, blocks: Sequence[Block]) -> Self:
        """Each block has its own pace."""
        kinds = [OverDraws if block.stochastic else Noiseless for block in blocks]
        pairs = zip(kinds, blocks, strict=True)
        return cls(tuple(kind((block,), block.tolerance) for kind, block in pairs))

    @classmethod
    def on_batches(cls, batched: Batched, steps: int, least: float) -> Self:
        """The global blocks share the noise of a batch, and so one pace."""
        stalls = CREEPING_APPROACH if batched.creeps else APPROACH
        stalls = (0, 0) if batched.exact else stalls
        settings = steps, stalls, least, batched.exact
        return cls((OverBatches(batched.globals, batched.tolerance, *settings),))

    def frugal(self) -> Self:
        """For steps that are costly: bolder at first, and content with one check."""
        policies = tuple(
            replace(x, window=2) if isinstance(x, OverDraws) else x
            for x in self.policies
        )
        return replace(self, policies=policies, radius=BOLD_RADIUS)

    @property
    def named(self) -> dict[str, Policy]:
        return {policy.blocks[0].name: policy for policy in self.policies}

    def begin(self, q: Q) -> State:
        names = (block.name for policy in self.policies for block in policy.blocks)
        radii = dict.fromkeys(names, zero() + self.radius)
        return State(q, radii, {name: x.begin(q) for name, x in self.named.items()})

    def limits(
        self, state: State, share: Array | float, step_size: float
    ) -> dict[str, Limits]:
        """For a step on this share of the rows."""
        return {
            block.name: policy.limits(
                state.controls[name], Limits(step_size, state.radii[block.name]), share
            )
            for name, policy in self.named.items()
            for block in policy.blocks
        }

    def advance(
        self, state: State, q: Q, moves: Mapping[str, Move], share: Array | float
    ) -> State:
        """Account for one sweep, which ended at q."""
        controls = {}
        for name, policy in self.named.items():
            own = [moves[block.name] for block in policy.blocks]
            distance = xp.array([x.distance for x in own]).sum()
            remaining = xp.array([x.remaining for x in own]).sum()
            limited = xp.array([x.limited for x in own]).any()
            signal = Signal(distance, remaining, limited, share)
            controls[name] = policy.advance(state.controls[name], q, signal)
        return State(q, {name: x.radius for name, x in moves.items()}, controls)


def stop_signals(state: State) -> tuple[Array, Array]:
    """Whether every block is near its optimum, and whether each has converged."""
    settled = xp.array([x.settled >= 1 for x in state.controls.values()])
    averaged = xp.array([x.count > 4 for x in state.controls.values()])
    return xp.all(settled | averaged), settled.all()

"""`AutoCVI` by the programs of `CVI.run`, which SVI's own program only calls."""

from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import jax.core
import numpy as np
from jax import Array
from jax.stages import Wrapped

from cvi.blocks.block import PARAMS, Inputs, Q
from cvi.correct.joint.view import View
from cvi.correct.joint.whole import first_calls
from cvi.devices.arrays import Tree
from cvi.devices.aside import Pending, aside, call_aside, in_background
from cvi.devices.compile import FEW, jit
from cvi.devices.raveled import Raveled
from cvi.engine.control import State
from cvi.engine.host import HostPass
from cvi.graph.check.audit import Audit
from cvi.graph.check.screen import screen
from cvi.graph.expression import computes
from cvi.graph.model import Data, Model, per_model
from cvi.graph.read.arguments import Arguments, ModelFunction, is_key
from cvi.graph.read.batches import Subsampling
from cvi.graph.read.closures import with_new_views
from cvi.graph.read.reader import read
from cvi.infer.feed import AllRows, is_fenced
from cvi.infer.program import Program, prepare, program_for, recall
from cvi.infer.stage import Latents, Stage, draw_latents, draw_many, unravel
from cvi.plan.choose import Choices, Plan


def can_step_aside(subsampling: Subsampling) -> bool:
    """On a CPU, unless SVI picks the rows or moves params.

    Nor if the model draws from a fixed key, whose numbers depend on the precision.
    """
    plates, whole = subsampling
    if plates or not whole or jax.default_backend() != "cpu":
        return False
    model = whole.build()
    draws = computes([x.log_prob for x in model.factors.values()], "random_bits")
    return not (model.params or draws or any(map(is_key, whole.data)))


def lasting(
    plan_by: Callable[[Choices], tuple[Program, Inputs]], choices: Choices
) -> tuple[Program, Inputs]:
    """The plan of `CVI.run`, if it holds for other data and without a correction."""
    plan = (found := plan_by(choices._replace(folds=True)))[0].plan
    if not (plan.choices.widths or is_fenced(plan)):
        return found
    return plan_by(choices._replace(measures=False, bundles=not is_fenced(plan)))


@dataclass(frozen=True, eq=False)
class AllRowsAside(AllRows):
    """Read and planned in float64, whatever the caller's precision.

    JAX keeps a captured NumPy array in the precision in which it first met it. So we
    read new views, and hold any array that cannot be renewed in the caller's precision.
    """

    held: Subsampling  # As the caller reads the model.
    audit: Audit
    jobs: list[Future] = field(default_factory=list)  # They compile for `to_fit`.

    @classmethod
    def of(
        cls,
        model: ModelFunction,
        arguments: Arguments,
        choices: Choices,
        held: Subsampling,
    ) -> Self | None:
        """None for family blocks, whose draws may be too near a bound for float32."""
        with aside():
            found = read(with_new_views(model), *arguments)
            reading = screen(recall(found))
            program, inputs = lasting(partial(prepare, reading), choices)
        if program.plan.factorised or program.plan.joint.members:
            return None
        inputs, audit = jax.device_get(inputs), Audit(reading, reading.build())
        return cls(model, program.plan, inputs, found.fingerprint, held, audit)

    @contextmanager
    def fitting(self) -> Generator[ModelFunction]:
        wait(self.jobs)
        with aside():
            yield with_new_views(self.model)

    def start(self, rng: np.random.Generator) -> State:
        """Compile in the background, while SVI runs the model and compiles its loop."""
        with aside():
            state = jax.device_get(super().start(rng))
        stage, raveled = self.stage(self.plan, self.inputs.data), Raveled.of(state)
        stage.drawing(raveled, None).results()  # First, since SVI.init waits for it.
        self.compile_correction(state.q, after=stage.stepping(raveled).programs)
        return state

    def compile_correction(self, q: Q, after: Mapping[str, Pending]) -> None:
        with aside():  # The audit runs the model, which no other thread may.
            maps = program_for(self.plan.model, self.plan.choices).maps
            audit = self.audit.program, self.audit.arguments()

        def work() -> None:
            wait([x.compiled for x in after.values()])
            for function, args in [*first_calls(View(maps, self.inputs, q)), audit]:
                function.lower(*args).compile()

        self.jobs.append(in_background(work))

    def stage(self, plan: Plan, data: Data) -> "StageAside":
        with aside():
            program = program_for(plan.model, plan.choices)
        inputs = self.inputs._replace(data=data)
        assert isinstance(program.one_pass, HostPass)
        return StageAside(program.plan, program.engine, inputs, program.one_pass)

    def read(self, arguments: Arguments) -> Stage:
        """Traced arrays are read as wide ones, and passed on as they are."""
        narrow = {}

        def widen(x: Any) -> Any:
            if not isinstance(x, jax.core.Tracer) or is_key(x):
                return x
            wide = x.astype({"f": float, "i": int, "u": int}.get(x.dtype.kind, x.dtype))
            narrow[id(wide)] = x
            return wide

        with jax.enable_x64(True):
            wide = jax.tree.map(widen, arguments)
            reading = read(with_new_views(self.model), *wide)
        with aside():
            plan = self.plan_for(reading)
        return self.stage(plan, [narrow.get(id(x), x) for x in reading.data])


@dataclass(frozen=True)
class StageAside(Stage):
    """Its step is that of `CVI.run`, which the caller's only calls."""

    one_pass: HostPass

    def draw(self, state: Raveled, given: Q, key: Array) -> tuple[Latents, Array]:
        return self.draws(state, key, None)

    def draw_many(self, state: Raveled, given: Q, key: Array, count: int) -> Latents:
        return self.draws(state, key, count)

    def draws(self, state: Raveled, key: Array, count: int | None) -> Tree:
        program = self.drawing(state, count)

        def draw(data: Data, state: Raveled, words: np.ndarray) -> Tree:
            bits = np.random.default_rng(words).integers(2**32, size=2, dtype=np.uint32)
            return program(self.holding(data), widened(state).tree().q, bits)

        return call_aside(
            draw, program.results(), self.inputs.data, state, jax.random.key_data(key)
        )

    def step(
        self, state: Raveled, given: Q, clock: Array, step_size: float
    ) -> tuple[Raveled, Array]:
        program = self.stepping(state)
        for pending in program.programs.values():
            pending.results()  # Any error shows here, and not within the callback.

        def step(data: Data, state: Raveled, clock: np.ndarray) -> Tree:
            before, rng = (
                unravel(widened(state)),
                np.random.default_rng(round(float(clock))),
            )
            bits = rng.integers(2**32, size=(len(before.q), 2), dtype=np.uint32)
            after, info = program.fresh()(self.holding(data), before, bits, step_size)
            return Raveled.of(after), np.asarray(info.shares).sum()

        return call_aside(step, (state, np.zeros(())), self.inputs.data, state, clock)

    def holding(self, data: Data) -> Inputs:
        """With these data, in the types that the model was read with."""
        types = (node.aval.dtype for node in self.plan.model.data)
        return self.inputs._replace(data=list(map(np.asarray, data, types)))

    def drawing(self, state: Raveled, count: int | None) -> Pending:
        function = drawer(self.plan.model, self.plan, count)
        return self.compiled(function, state.blank().q, np.zeros(2, np.uint32))

    def stepping(self, state: Raveled) -> HostPass:
        with aside():
            calls = self.one_pass.calls(self.inputs, state.blank().q)
        programs = {n: self.compiled(f, *args[1:]) for n, (f, args) in calls.items()}
        return replace(self.one_pass, programs=programs)

    def compiled(self, function: Callable, *args: Tree) -> Pending:
        model = self.plan.model
        with aside():
            inputs = self.inputs._replace(data=[node.aval for node in model.data])
            shapes, tree = jax.tree.flatten(jax.tree.map(shape_of, (inputs, *args)))
        return compiled_for(model, function, tree, *shapes)


@per_model
def compiled_for(
    _: Model, function: Any, tree: Any, *shapes: jax.ShapeDtypeStruct
) -> Pending:
    return Pending.of(function, *tree.unflatten(shapes))


@per_model
def drawer(_: Model, plan: Plan, count: int | None) -> Wrapped:
    """For one draw with its density, or else for so many."""

    def draws(inputs: Inputs, q: Q, bits: Array) -> Tree:
        q, key = {**q, PARAMS: {}}, jax.random.wrap_key_data(bits, impl="threefry2x32")
        if count is None:
            return draw_latents(plan, inputs, q, key)
        return draw_many(plan, count, inputs, q, key)

    return jit(draws, FEW)


def widened(state: Raveled) -> Raveled:
    return replace(state, vector=state.vector.astype(float))


def shape_of(x: Any) -> jax.ShapeDtypeStruct:
    x = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)

"""A plan with its compiled programs, kept for the next run of the same computation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from threading import Lock
from typing import Self

import jax.numpy as jnp
from cachetools import LRUCache, cached
from jax.sharding import Mesh

from cvi.blocks.block import Inputs, Q
from cvi.blocks.conditional import FIELD, is_on_host
from cvi.blocks.params import ParamBlock
from cvi.correct.joint.maps import Maps
from cvi.devices.compile import jit
from cvi.devices.sharded import is_sharded
from cvi.engine.host import HostPass, compile_pass
from cvi.engine.spread import SpreadPass, spread_jit
from cvi.engine.step import Engine, Pass
from cvi.engine.sweep import sweep
from cvi.graph.model import Model, per_model
from cvi.graph.read.reader import Reading
from cvi.infer.effort import ESTIMATES, count_estimates
from cvi.plan.choose import Choices, Plan, make_plan

# The library's one cache. Whatever is planned or compiled for a model is in that
# model's memo, and goes with it. A few suffice to compare models, or to cross-validate.
models: LRUCache = LRUCache(8)


@cached(models, key=lambda reading: reading.fingerprint, lock=Lock())
def model_of(reading: Reading) -> Model:
    return reading.build()


def recall(reading: Reading) -> Reading:
    """The same reading, with the model of an earlier run of this computation."""
    model = model_of(reading)
    return replace(reading, build=lambda: model)


@dataclass(eq=False)
class Program:
    plan: Plan
    engine: Engine  # Its blocks are the plan's, after one for any `param` sites.
    one_pass: Pass
    maps: Maps
    warm: bool = False  # Whether nothing is left to compile ahead of a run.

    @classmethod
    def of(cls, plan: Plan, engine: Engine, estimates: float) -> Self:
        one_pass = compile_pass(engine, estimates)
        shared = one_pass.programs if isinstance(one_pass, HostPass) else {}
        maps = Maps(plan.joint, measure=shared.get(FIELD), threaded=True)
        return cls(plan, engine, one_pass, maps)

    def unfold(self, inputs: Inputs, q: Q) -> Q:
        """Add the labels that the search has left out."""
        return {**q, **self.labels(inputs, q)} if self.plan.folded else q

    @cached_property
    def labels(self) -> Callable[[Inputs, Q], Q]:
        blocks = self.plan.folded

        def labels(inputs: Inputs, q: Q) -> Q:
            blank = {x.name: jnp.zeros(x.form.eta_shape) for x in blocks}
            found = sweep(blocks, inputs, {**q, **blank})[0]
            return {name: found[name] for name in blank}

        return jit(labels, 1)


@per_model
def program_for(model: Model, choices: Choices) -> Program:
    plan = make_plan(model, choices)
    params = [ParamBlock(model, plan.blocks)] if model.params else []
    engine = Engine.on_all_rows([*params, *plan.blocks])
    return Program.of(plan, engine, count_estimates(plan))


@per_model
def on_mesh(model: Model, program: Program, mesh: Mesh, rows: int) -> Program:
    one_pass = SpreadPass(program.engine, mesh, rows)
    maps = Maps(program.plan.joint, partial(spread_jit, mesh, rows))
    return replace(program, one_pass=one_pass, maps=maps, warm=True)


@per_model
def frugal(model: Model, program: Program) -> Program:
    """For steps that are costly, and so had better be few."""
    engine = replace(program.engine, controller=program.engine.controller.frugal())
    return Program.of(program.plan, engine, 2 * ESTIMATES)


def prepare(reading: Reading, choices: Choices) -> tuple[Program, Inputs]:
    """Plan a model, with less of a field if the data call for that."""
    model = reading.build()
    program = program_for(model, choices)
    if program.plan.has_impossible_states(reading.data):
        return prepare(reading, choices._replace(conditional=False))
    if program.plan.has_tempered_labels(reading.data):
        return prepare(reading, choices._replace(folds=False))
    if choices.field and program.plan.needs_wider_field(reading.data):
        program = program_for(model, choices._replace(wide=True))
    if program.plan.lacks_innovations(reading.data):
        return prepare(reading, choices._replace(states=False))
    if widths := program.plan.sparse_products(reading.data):
        program = program_for(model, program.plan.choices._replace(widths=widths))
    if not (inputs := program.plan.inputs(reading.data)):
        return prepare(reading, program.plan.narrower())
    if rows := next(filter(is_sharded, inputs.data), None):
        program = on_mesh(model, program, rows.mesh, rows.length)
    elif is_on_host(inputs):
        program = frugal(model, program)
    return program, inputs

"""A plan with its compiled programs, kept for the next run of the same computation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from threading import Lock

import jax.numpy as jnp
from cachetools import LRUCache, cached
from jax.sharding import Mesh

from cvi.blocks.block import Inputs, Q
from cvi.blocks.conditional import FIELD
from cvi.blocks.params import ParamBlock
from cvi.correct.joint.maps import FEW, Maps
from cvi.devices.compile import jit_for_few_calls
from cvi.devices.sharded import is_sharded
from cvi.engine.host import compile_pass
from cvi.engine.spread import SpreadPass, spread_jit
from cvi.engine.step import Engine, Pass
from cvi.engine.sweep import sweep
from cvi.graph.model import Model, per_model
from cvi.graph.read.reader import Reading
from cvi.plan.choose import Choices, Plan, make_plan

# A plain field's search takes some dozens of steps, each of which is long to compile.
# Without the optimiser that takes half the time, and a step a few times as long.
SELDOM = 0.1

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

        return jit_for_few_calls(labels, self.plan.work)


@per_model
def program_for(model: Model, choices: Choices) -> Program:
    plan = make_plan(model, choices)
    params = [ParamBlock(model, plan.blocks)] if model.params else []
    engine = Engine.on_all_rows([*params, *plan.blocks])
    seldom = plan.joint.field and plan.joint.plain and not plan.factorised
    work = max(plan.work, plan.joint.work) * (SELDOM if seldom else 1)
    return Program(plan, engine, compile_pass(engine, work), Maps(plan.joint))


@per_model
def on_mesh(model: Model, program: Program, mesh: Mesh, rows: int) -> Program:
    one_pass = SpreadPass(program.engine, mesh, rows)
    maps = Maps(program.plan.joint, partial(spread_jit, mesh, rows))
    return replace(program, one_pass=one_pass, maps=maps, warm=True)


@per_model
def beside_host(model: Model, program: Program) -> Program:
    """Factorisations on the host take most of the time, and a few θ need few of them.

    So what is compiled around them seldom repays the optimiser.
    """
    joint = program.plan.joint
    work = FEW * (program.maps.work + joint.quadrature) * (1 + joint.outer.size) / 2
    maps = replace(program.maps, probing=work)
    engine = replace(program.engine, controller=program.engine.controller.frugal())
    return replace(
        program, engine=engine, one_pass=compile_pass(engine, work), maps=maps
    )


@per_model
def near_optimum(model: Model, program: Program) -> Program:
    """For starts that are placed near an optimum, whose steps are few but costly."""
    engine = replace(program.engine, controller=program.engine.controller.frugal())
    one_pass = compile_pass(engine, program.plan.work)
    return replace(program, engine=engine, one_pass=one_pass)


def is_on_host(inputs: Inputs) -> bool:
    return FIELD in inputs.layout and inputs.layout[FIELD].on_host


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
        program = beside_host(model, program)
    return program, inputs

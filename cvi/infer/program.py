"""A plan with its compiled programs, kept for the next run of the same computation."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any
from weakref import WeakSet

import numpy as np
from jax.sharding import Mesh

from cvi.blocks.block import Block, Inputs
from cvi.blocks.params import ParamBlock
from cvi.correct.joint.maps import Maps, View
from cvi.correct.joint.whole import first_calls
from cvi.devices.compile import precompile
from cvi.devices.sharded import is_sharded
from cvi.engine.run import Search, Step, compile_step
from cvi.engine.spread import SpreadStep, spread_jit
from cvi.engine.step import init
from cvi.graph.check.audit import Audit
from cvi.graph.read.reader import Reading
from cvi.plan.choose import Groups, Plan, make_plan

KEPT = 8


@dataclass(frozen=True, eq=False)
class Program:
    plan: Plan
    blocks: tuple[Block, ...]  # The plan's, after one for any `param` sites.
    step: Step
    maps: Maps


programs: OrderedDict[Hashable, Program] = OrderedDict()
warm: WeakSet[Program] = WeakSet()


def lookup(
    reading: Reading,
    families: Mapping[str, Any],
    groups: Groups,
    use_field: bool,
    wide: bool = False,
) -> Program:
    choices = tuple(families.items()), tuple(map(tuple, groups or ())), use_field, wide
    key = (reading.fingerprint, choices)
    program = programs.pop(key, None)
    if program is None:
        plan = make_plan(reading.build(), families, groups, use_field, wide)
        blocks = plan.blocks
        if plan.model.params:
            blocks = (ParamBlock(plan.model, blocks), *blocks)
        program = Program(
            plan,
            blocks,
            compile_step(blocks, max(plan.work, plan.joint.work)),
            Maps(plan.joint),
        )
    programs[key] = program
    if len(programs) > KEPT:
        programs.popitem(last=False)
    return program


@lru_cache(maxsize=KEPT)
def spread(program: Program, mesh: Mesh, rows: int) -> Program:
    step = SpreadStep(program.step, mesh, rows)
    maps = Maps(program.plan.joint, partial(spread_jit, mesh, rows))
    program = replace(program, step=step, maps=maps)
    warm.add(program)  # Its step and maps compile when they are first called.
    return program


def prepare(
    reading: Reading,
    families: Mapping[str, Any],
    groups: Groups,
    use_field: bool = True,
) -> tuple[Program, Inputs]:
    """Plan a model, without its field if the data make that too costly."""
    program = lookup(reading, families, groups, use_field)
    if use_field and program.plan.needs_wider_field(reading.data):
        program = lookup(reading, families, groups, use_field, wide=True)
    if inputs := program.plan.inputs(reading.data):
        if rows := next(filter(is_sharded, inputs.data), None):
            program = spread(program, rows.mesh, rows.length)
        return program, inputs
    return prepare(reading, families, groups, use_field=False)


def warm_up(program: Program, search: Search, audit: Audit) -> None:
    """Before a program's first run, compile its parts side by side."""
    joint, inputs, rng = program.plan.joint, search.inputs, np.random.default_rng(0)
    if program in warm or not joint.sites or program.plan.factorised:
        return
    warm.add(program)
    q = {block.name: block.start(inputs, rng, 0) for block in program.blocks}
    state = init(program.blocks, q)
    step = program.step, replace(search, rng=rng).arguments(state)
    maps = first_calls(View(program.maps, inputs, q))
    precompile(*maps, step, (audit.program, audit.arguments()))

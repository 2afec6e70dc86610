"""A plan with its compiled programs, kept for the next run of the same computation."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from cvi.engine.reweight import compile_probe
from cvi.engine.run import Step, compile_step
from cvi.graph.reader import Reading
from cvi.messages.block import Block, Inputs
from cvi.messages.params import ParamBlock
from cvi.plan.choose import Groups, Plan, make_plan

KEPT = 8


@dataclass(frozen=True, eq=False)
class Program:
    plan: Plan
    blocks: tuple[Block, ...]  # The plan's, after one for any `param` sites.
    step: Step
    probe: Callable[..., Any]


programs: OrderedDict[Hashable, Program] = OrderedDict()


def lookup(
    reading: Reading, families: Mapping[str, Any], groups: Groups, use_field: bool
) -> Program:
    choices = tuple(families.items()), tuple(map(tuple, groups or ())), use_field
    key = (reading.fingerprint, choices)
    program = programs.pop(key, None)
    if program is None:
        plan = make_plan(reading.build(), families, groups, use_field)
        blocks = plan.blocks
        if plan.model.params:
            blocks = (ParamBlock(plan.model, blocks), *blocks)
        program = Program(plan, blocks, compile_step(blocks), compile_probe(plan.joint))
    programs[key] = program
    if len(programs) > KEPT:
        programs.popitem(last=False)
    return program


def prepare(
    reading: Reading,
    families: Mapping[str, Any],
    groups: Groups,
    use_field: bool = True,
) -> tuple[Program, Inputs]:
    """Plan a model, without its field if the data make that too costly."""
    program = lookup(reading, families, groups, use_field)
    if inputs := program.plan.inputs(reading.data):
        return program, inputs
    return prepare(reading, families, groups, use_field=False)

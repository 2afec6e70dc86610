"""Plan a model that is many independent parts, by the plan of one of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cvi.blocks.gaussian import FIRST_SCALE, Gaussian
from cvi.blocks.joint import Joint
from cvi.blocks.outer import OuterBlock, starting_point
from cvi.blocks.priors import Frame
from cvi.graph.analyse.groups import Grouping
from cvi.graph.analyse.split import Split, common_lengths, find_split, find_tables
from cvi.graph.model import Data, Model, per_model
from cvi.graph.packing import Packing
from cvi.plan.choose import Choices, Plan, components, describe_constants
from cvi.plan.factorised import wants_blocks
from cvi.plan.field import as_field, is_concave, linear_among
from cvi.plan.forecast import cost_apart
from cvi.plan.joint import describe_joint, joint_blocks, make_joint
from cvi.plan.table import Table

MAX_PART = 64  # Latents in a part. More are better in a field than in a dense Gaussian.
# The latents of a plain field. Apart, more would take minutes, and whole only seconds.
MAX_APART = 5000
DRAWS = 6  # Of a part's step, at least. Overhead is no reason for more, in a stride.

Index = tuple[int, ...]  # Of a part: its position in each split.


@dataclass(frozen=True, eq=False)
class Parts:
    """Each split divides the part that the one before it left."""

    splits: tuple[Split, ...]

    @property
    def whole(self) -> Model:
        return self.splits[0].whole

    @property
    def indices(self) -> list[Index]:
        return list(np.ndindex(*(split.count for split in self.splits)))

    @property
    def count(self) -> int:
        return math.prod(split.count for split in self.splits)

    @cached_property
    def plan(self) -> Plan:
        """Of one part: a dense Gaussian."""
        model = self.splits[-1].part
        joint = make_joint(model, tuple(model.latents), None)
        (block,) = joint_blocks(joint)
        assert isinstance(block, OuterBlock)
        block = replace(block, frames=math.ceil(DRAWS / (2 * block.size)))
        return Plan(model, joint, None, (block,), Choices(field=False))

    def data(self, data: Data) -> Iterator[Data]:
        """Of each part, in the order of `indices`."""

        def divide(splits: Sequence[Split], data: Data) -> Iterator[Data]:
            for own in splits[0].data(data):
                yield from divide(splits[1:], own) if splits[1:] else [own]

        return divide(self.splits, data)

    def place(self, site: str, index: Index) -> tuple[slice, ...]:
        """Of a part's entries, in a latent of the whole."""
        place = [slice(None)] * len(self.whole.latents[site].shape)
        for split, position in zip(self.splits, index, strict=True):
            place[split.axes[site]] = slice(position, position + 1)
        return tuple(place)

    def starts(self, data: Data, rng: np.random.Generator, attempt: int) -> Gaussian:
        """Where each part begins, by row."""
        joint, places = self.together
        mean = starting_point(joint, data, rng, attempt)[places]
        _, *rest = Gaussian.around(mean[0], FIRST_SCALE)
        return Gaussian(
            mean, *(np.broadcast_to(x, (len(mean), *x.shape)) for x in rest)
        )

    def frames(self, data: Data) -> list[Frame]:
        """Of each part's priors."""
        joint, places = self.together
        frame = joint.frame(joint.outer, data)
        return [Frame(*(x[..., own] for x in frame)) for own in places]

    @cached_property
    def together(self) -> tuple[Joint, np.ndarray]:
        """All parts as one θ, and the places of each part in it."""
        joint = make_joint(self.whole, tuple(self.whole.latents), None)
        sites = joint.outer.unpack(np.arange(joint.outer.size)).items()
        rows = ([x[self.place(n, i)].ravel() for n, x in sites] for i in self.indices)
        return joint, np.array(list(map(np.concatenate, rows)))

    def name(self, index: Index) -> str:
        pairs = zip(self.splits, index, strict=True)
        return " × ".join(f"{split.plate or 'part'}[{i}]" for split, i in pairs)

    @property
    def description(self) -> str:
        site = next(iter(self.whole.latents))
        axes = (
            f"plate {x.plate!r}" if x.plate else f"axis {x.axes[site]} of {site!r}"
            for x in self.splits
        )
        return f"{self.count:,} independent parts along {' and '.join(axes)}"

    @property
    def table(self) -> Table:
        rows = describe_constants(self.whole).factors
        note = f"The model is {self.description}. Each is fitted and judged apart."
        own = describe_joint(self.plan.joint, None)
        table = Table(own.latents, tuple(dict.fromkeys(own.factors + rows)), (note,))
        cost = cost_apart(self.whole, self.plan, self.count)
        return replace(table, cost=cost).of(self.whole)


def find_parts(model: Model, data: Data) -> Parts | None:
    """None if the model is not all small parts, or has closed forms as a whole."""
    if not common_lengths(model) or is_all_closed(model):
        return None
    return parts_given(model, ()) or parts_given(model, find_tables(model, data))


@per_model
def is_all_closed(model: Model) -> bool:
    return all(is_closed(model, names) for names in components(model, None))


@per_model
def parts_given(model: Model, tables: tuple[Grouping, ...]) -> Parts | None:
    splits, split = [], find_split(model, tables)
    while split:
        splits.append(split)
        split = find_split(split.part)
    small = splits and Packing.of(splits[-1].part, list(model.latents)).size <= MAX_PART
    return Parts(tuple(splits)) if small else None


def is_closed(model: Model, names: tuple[str, ...]) -> bool:
    """Whether a connected set is a conjugate latent, or a field best left whole."""
    if len(linear_among(model, names)) == len(names):
        if not (field := as_field(model, names)):
            return False
        return is_concave(field) or (field.plain and field.packing.size > MAX_APART)
    return len(names) == 1 and wants_blocks(model, names)

"""The saved-fit file: arrays and JSON in one `.npz`. See docs/format.md."""

import dataclasses
import json
import math
import os
import secrets
import shutil
import stat
import zipfile
import zlib
from collections.abc import Generator, Iterable, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from cvi import families
from cvi.correct.verdict import Diagnostics
from cvi.families import Family
from cvi.linalg.arrow import ArrowFactor
from cvi.linalg.band import BandFactor
from cvi.linalg.blocks import BlockFactor
from cvi.linalg.dense import DenseFactor
from cvi.linalg.dual import DualFactor, LowRankRoot
from cvi.linalg.layout import Layout
from cvi.linalg.mapped import MappedFactor
from cvi.linalg.rebased import Basis, RebasedFactor
from cvi.linalg.rows import Rows
from cvi.linalg.sparse.elimination import Elimination
from cvi.linalg.sparse.structure import SparseFactor
from cvi.linalg.updated import UpdatedFactor
from cvi.plan.table import FactorRow, LatentRow, StepCost, Table
from cvi.posterior.interpolated import Interpolated
from cvi.posterior.labelled import Labelled
from cvi.posterior.marginals import Bounded, Members
from cvi.posterior.part import Deferred
from cvi.posterior.particles import DrawnField, Particles
from cvi.posterior.posterior import Posterior
from cvi.posterior.projected import Projected
from cvi.results.outline import SiteOutline
from cvi.results.rows import Checksum
from cvi.results.signature import Blank, BlankFrame, Signature
from cvi.results.source import Record

FORMAT, VERSION, HEADER = "numpyro-cvi fit", 2, "fit.json"  # See docs/format.md.
AnyFamily = Family | type[Family]


@dataclasses.dataclass(frozen=True)
class Leaves:
    """The arrays of a param in containers of its own, which its model supplies."""

    arrays: list[np.ndarray]


def as_saved(param: Any) -> Any:
    """A param as it is if it has plain containers alone, and otherwise its leaves."""
    parts = jax.tree.leaves(param, lambda x: type(x) not in (dict, list, tuple))
    plain = all(x is None or isinstance(x, np.ndarray | np.generic) for x in parts)
    return param if plain else Leaves(jax.tree.leaves(param))


# The tags and their classes' field names are the format: they outlive any renaming.
TYPES: dict[str, type] = {
    "posterior": Posterior,
    "part.members": Members,
    "part.bounded": Bounded,
    "part.particles": Particles,
    "part.drawn_field": DrawnField,
    "part.labelled": Labelled,
    "part.interpolated": Interpolated,
    "part.projected": Projected,
    "precision.dense": DenseFactor,
    "precision.blocks": BlockFactor,
    "precision.band": BandFactor,
    "precision.arrow": ArrowFactor,
    "precision.dual": DualFactor,
    "precision.low_rank": LowRankRoot,
    "precision.layout": Layout,
    "precision.rebased": RebasedFactor,
    "precision.basis": Basis,
    "precision.sparse": SparseFactor,
    "precision.elimination": Elimination,
    "precision.updated": UpdatedFactor,
    "precision.mapped": MappedFactor,
    "precision.rows": Rows,
    "family.bernoulli": families.Bernoulli,
    "family.beta": families.Beta,
    "family.categorical": families.Categorical,
    "family.dirichlet": families.Dirichlet,
    "family.gamma": families.Gamma,
    "family.inverse_gamma": families.InverseGamma,
    "family.inverse_wishart": families.InverseWishart,
    "family.multivariate_normal": families.MultivariateNormal,
    "family.normal": families.Normal,
    "family.von_mises": families.VonMises,
    "family.von_mises_fisher": families.VonMisesFisher,
    "family.wishart": families.Wishart,
    "diagnostics": Diagnostics,
    "plan": Table,
    "plan.latent": LatentRow,
    "plan.factor": FactorRow,
    "plan.cost": StepCost,
    "param.leaves": Leaves,
    "record": Record,
    "record.site": SiteOutline,
    "record.witness": Checksum,
    "signature": Signature,
    "signature.array": Blank,
    "signature.frame": BlankFrame,
}
TAGS = {kind: tag for tag, kind in TYPES.items()}
CUSTOM = "custom."  # Followed by the name of a user's family.


def encode(x: Any, arrays: list[np.ndarray]) -> Any:
    """Turn a value into JSON, and append the arrays in it to `arrays`."""
    if isinstance(x, Deferred):
        x = x.value()
    if isinstance(x, np.generic):
        x = x.item()
    if isinstance(x, np.ndarray | jax.Array):
        arrays.append(np.asarray(x))
        return {"array": f"{len(arrays) - 1}.npy"}
    if isinstance(x, float) and not math.isfinite(x):
        return {"float": str(x)}
    if x is None or isinstance(x, bool | int | float | str):
        return x
    if type(x) is tuple:
        return [encode(item, arrays) for item in x]
    if type(x) is list:
        return {"list": encode(tuple(x), arrays)}
    if type(x) is dict:
        return {"dict": encode(tuple(x.items()), arrays)}
    tag = TAGS.get(type(x))
    if not tag and isinstance(x, Family) and is_plain(x):
        tag = CUSTOM + type(x).__name__
    if not tag:
        raise TypeError(
            f"A {type(x).__name__} cannot be saved. The value of a param site must be "
            "arrays, or dicts, lists and tuples of them; a family must be a dataclass."
        )
    fields = dataclasses.fields(x) if dataclasses.is_dataclass(x) else ()
    names = getattr(x, "_fields", [field.name for field in fields])
    return {"type": tag, "fields": {n: encode(getattr(x, n), arrays) for n in names}}


def is_plain(x: Any) -> bool:
    """Whether an object has no state beyond its dataclass fields."""
    return dataclasses.is_dataclass(x) or not vars(x)


def decode(x: Any, arrays: Mapping[str, np.ndarray], types: Mapping[str, type]) -> Any:
    match x:
        case list():
            return tuple(decode(item, arrays, types) for item in x)
        case {"array": name}:
            return arrays[name]
        case {"float": text}:
            return float(text)
        case {"list": items}:
            return list(decode(items, arrays, types))
        case {"dict": pairs}:
            return dict(decode(pairs, arrays, types))
        case {"type": tag, "fields": fields}:
            if tag.startswith(CUSTOM) and tag not in types:
                name = tag.removeprefix(CUSTOM)
                raise ValueError(
                    f"This fit uses the family {name}, which is not built in. Pass it "
                    f"as cvi.load(path, model, families=[{name}])."
                )
            if tag not in types:
                raise ValueError(
                    f"This fit holds a {tag!r}, which this release does not know. "
                    "Upgrade numpyro-cvi."
                )
            return types[tag](
                **{n: decode(v, arrays, types) for n, v in fields.items()}
            )
    return x


def write(path: str | os.PathLike, content: dict[str, Any]) -> None:
    arrays: list[np.ndarray] = []
    encoded = {name: encode(x, arrays) for name, x in content.items()}
    header = {"format": FORMAT, "version": VERSION, "fit": encoded}
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.writestr(HEADER, json.dumps(header, allow_nan=False))
        for place, array in enumerate(arrays):
            with archive.open(f"{place}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)


@contextmanager
def replacing(path: str | os.PathLike) -> Generator[BinaryIO]:
    """Write beside a file and then rename, so that it is never half written.

    Links to the file and its permissions stay. What a rename would destroy, such as a
    pipe or a second hard link, is written in place.
    """
    target = Path(path).resolve()
    old = target.stat() if target.exists() else None
    if old and not (
        target.is_file() and old.st_nlink == 1 and os.access(path, os.W_OK)
    ):
        with open(path, "wb") as file:
            yield file
        return
    temporary = target.with_name(f".cvi-{secrets.token_hex(8)}")
    try:
        temporary.touch(stat.S_IMODE(old.st_mode) if old else 0o666, exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if old:
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: str | os.PathLike, custom: Iterable[AnyFamily]) -> dict[str, Any]:
    damaged = f"{os.fspath(path)!r} is not a saved fit, or is truncated or damaged."
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                header = json.loads(archive.read(HEADER))
                arrays = {
                    name: np.load(archive.open(name), allow_pickle=False)
                    for name in archive.namelist()
                    if name.endswith(".npy")
                }
            ours, newer = header["format"] == FORMAT, header["version"] > VERSION
        except UNREADABLE as error:
            raise ValueError(damaged) from error
    if not ours:
        raise ValueError(damaged)
    if newer:
        raise ValueError(
            f"{os.fspath(path)!r} has format version {header['version']}, and this "
            f"release reads up to {VERSION}. Upgrade numpyro-cvi."
        )
    types = dict(TYPES)
    for kind in {x if isinstance(x, type) else type(x) for x in custom} - set(TAGS):
        if types.setdefault(CUSTOM + kind.__name__, kind) is not kind:
            raise ValueError(
                f"families= has two families called {kind.__name__}, and a saved fit "
                "knows a family by its name."
            )
    try:
        return {name: decode(x, arrays, types) for name, x in header["fit"].items()}
    except (KeyError, TypeError) as error:
        raise ValueError(damaged) from error


# What `zipfile`, `json` and `numpy.load` raise on a file that is not whole.
UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)

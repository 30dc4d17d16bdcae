"""The typed config of `gdjax run`. docs/cli.md describes each key."""

import glob
import json
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import asdict, fields

from gdjax.cli.arguments import PLOTS
from gdjax.design.terms import MAX_TERMS
from gdjax.errors import DataError, suggestion
from gdjax.io.file import File

Name = Annotated[str, Meta(pattern=r"\A\w[\w-]{0,99}\Z")]  # it names a folder
Numbers = Annotated[list[float], Meta(min_length=1)]
Columns = str | int | list[str | int]
Degree = int | dict[str, int]
RULES = ("sgd", "adam", "adamw", "nadam", "amsgrad", "adagrad", "rmsprop", "lion", "lbfgs")


class _Table(Struct, forbid_unknown_fields=True):
    pass


class Data(_Table):
    file: str | list[str]
    target: Columns
    features: Columns | None = None
    categorical: Columns | None = None
    weights: str | int | None = None
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip: int | None = None
    footer: int | None = None
    sheet: str | None = None
    encoding: str = "utf-8"
    date_format: str | None = None


class Points(_Table):
    x: Numbers
    y: Numbers


class Generator(_Table):
    """y = θ·(1, x₁ … xₙ, x₁² … xₙ², …) + noise, with each x uniform on the interval."""

    rows: Annotated[int, Meta(ge=1)]
    theta: Numbers
    inputs: Annotated[int, Meta(ge=1, le=MAX_TERMS)] = 1
    noise: Annotated[float, Meta(ge=0)] = 0.1
    interval: tuple[float, float] = (-1.0, 1.0)

    def __post_init__(self) -> None:
        if (len(self.theta) - 1) % self.inputs:
            raise ValueError(f"theta needs an intercept and {self.inputs} values for each power")


class Landscape(_Table):
    """A cost of one parameter, J(θ) = c₀ + c₁θ + c₂θ² + …, descended from each start."""

    polynomial: Numbers
    starts: Numbers


class Model(_Table):
    degree: Degree = 1
    intercept: bool = True
    loss: str = "squared"
    delta: float | None = None
    l2: float = 0.0
    l1: float = 0.0
    standardize: bool = False
    cov: str = "classical"


class Optimizer(_Table):
    name: str | None = None
    settings: dict[str, int | float | bool] = {}
    learning_rate: Annotated[float, Meta(gt=0)] | None = None
    steps: int | None = None
    tol: float | None = None
    theta0: Numbers | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if self.name is not None and self.name not in RULES:
            raise ValueError(f"unknown optimizer {self.name!r}; {suggestion(self.name, RULES)}")
        if self.settings and not self.name:
            raise ValueError("settings need the name of an optimizer")


class Sweep(_Table):
    learning_rates: Numbers


class Select(_Table):
    degrees: list[Degree] | None = None
    l2: Numbers | None = None
    folds: int | str = 5


class Experiment(_Table):
    name: Name
    data: Data | None = None
    points: Points | None = None
    generator: Generator | None = None
    landscape: Landscape | None = None
    model: Model = field(default_factory=Model)
    optimizer: Optimizer = field(default_factory=Optimizer)
    sweep: Sweep | None = None
    select: Select | None = None
    seed: Annotated[int, Meta(ge=0)] = 0
    device: str | None = None
    plots: list[str] | None = None

    def __post_init__(self) -> None:
        if sum(map(bool, (self.data, self.points, self.generator, self.landscape))) != 1:
            raise ValueError("give exactly one of data, points, generator and landscape")
        if sum(map(bool, (self.sweep, self.select, self.landscape))) > 1:
            raise ValueError("give at most one of sweep, select and landscape")
        for overruled, message in (
            (self.landscape and self.model != Model(), "a landscape has its own cost, not a model"),
            (self.landscape and self.optimizer.theta0, "a landscape has starts, not theta0"),
            (self.sweep and self.optimizer.learning_rate, "a sweep sets optimizer.learning_rate"),
            (
                self.select and self.select.degrees and self.model.degree != 1,
                "select sets model.degree",
            ),
            (self.select and self.select.l2 and self.model.l2, "select sets model.l2"),
        ):
            if overruled:
                raise ValueError(f"{message}: leave that key out")
        known = PLOTS[self.task]
        self.plots = [known[0]] if self.plots is None else self.plots
        for kind in sorted(set(self.plots) - set(known)):
            raise ValueError(f"a {self.task} has no plot {kind!r}; {suggestion(kind, known)}")

    @property
    def task(self) -> str:
        return next((t for t in ("sweep", "select", "landscape") if getattr(self, t)), "fit")


class Config(_Table):
    name: Name
    output: str
    experiment: Annotated[list[Experiment], Meta(min_length=1)]


def given(*tables: Struct | None) -> dict[str, Any]:
    """The keys of these tables that have a value. A later table wins."""
    pairs = (pair for table in tables if table for pair in asdict(table).items())
    return {key: value for key, value in pairs if value is not None}


def read_config(path: str) -> Config:
    """The config with every default filled in, and every path absolute."""
    home = Path(path).absolute().parent
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        config = _typed(json.loads(text) if path.endswith(".json") else tomllib.loads(text), path)
        config.output = os.path.realpath(home / os.path.expanduser(config.output))
        for data in filter(None, (each.data for each in config.experiment)):
            patterns = [data.file] if isinstance(data.file, str) else data.file
            data.file = File([_within(home, pattern) for pattern in patterns]).paths()
        return config
    except (ValueError, msgspec.ValidationError) as error:
        raise DataError(f"{path}: {error}") from None


def _within(home: Path, pattern: str) -> str:
    """A path or glob relative to a folder, whose own name is never a glob."""
    plain = home / (pattern := os.path.expanduser(pattern))
    return (
        os.path.realpath(plain) if plain.exists() else str(glob.escape(str(home)) / Path(pattern))
    )


def _typed(raw: Any, path: str) -> Config:
    """Keys of an experiment at the top level are shared by every experiment that lacks them."""
    shared = msgspec.convert(raw, dict[str, Any])
    name = shared.pop("name", re.sub(r"\W", "-", Path(path).stem).strip("-") or "run")
    output = shared.pop("output", os.path.abspath("runs"))
    listed = msgspec.convert(shared.pop("experiment", [{"name": name}]), list[dict[str, Any]])
    _check_keys(shared, "output", "experiment")
    for own in listed:
        _check_keys(own)
    whole = {"name": name, "output": output, "experiment": [shared | own for own in listed]}
    config = msgspec.convert(whole, Config)
    if len({each.name.casefold() for each in config.experiment}) < len(listed):
        raise ValueError("two experiments have the same name")
    return config


def _check_keys(table: dict[str, Any], *others: str) -> None:
    """Name the nearest key to an unknown one, even if it belongs in another table."""
    known = [*_keys(Experiment), *others]
    for name, value in table.items():
        nested = isinstance(value, dict) and any(key.startswith(f"{name}.") for key in known)
        for key in [f"{name}.{inner}" for inner in value] if nested else [name]:
            if key not in known:
                raise ValueError(f"unknown key {key!r}; {suggestion(key, known)}")


def _keys(kind: type[Struct]) -> Iterator[str]:
    """Every key of a table, and those of its own tables as `table.key`."""
    for each in fields(kind):
        yield each.name
        for inner in get_args(each.type) or [each.type]:
            if isinstance(inner, type) and issubclass(inner, Struct):
                yield from (f"{each.name}.{key}" for key in _keys(inner))

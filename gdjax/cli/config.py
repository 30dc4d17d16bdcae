"""The typed config of `gdjax run`. docs/cli.md describes each key."""

import glob
import json
import math
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import asdict, fields

from gdjax.cli.arguments import PLOTS
from gdjax.cli.optimizers import PLAIN
from gdjax.design.terms import MAX_TERMS
from gdjax.errors import DataError, suggestion
from gdjax.io.file import File

Name = Annotated[str, Meta(pattern=r"\A\w[\w-]{0,99}\Z")]  # it names a folder
Numbers = Annotated[list[float], Meta(min_length=1)]
Columns = str | int | list[str | int]
Degree = int | dict[str, int]
Count = Annotated[int, Meta(ge=1)]
Settings = dict[str, int | float | bool]
Positive = Annotated[float, Meta(gt=0)]


class _Table(Struct, forbid_unknown_fields=True):
    pass


class Data(_Table):
    file: str | list[str]
    target: Columns | None = None  # a formula names its own
    features: Columns | None = None
    categorical: Columns | None = None
    weights: str | int | None = None
    offset: str | None = None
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
    """Rows whose y depends on θ·(1, x₁ … xₙ, x₁² … xₙ², …).

    Each x is uniform on the interval, or normal if their covariance has a spectrum or a condition.
    """

    rows: Count
    theta: Numbers | None = None
    inputs: Annotated[int, Meta(ge=1, le=MAX_TERMS)] = 1
    noise: Annotated[float, Meta(ge=0)] = 0.1
    interval: tuple[float, float] = (-1.0, 1.0)
    condition: Annotated[float, Meta(ge=1)] | None = None
    spectrum: Annotated[list[Positive], Meta(min_length=1, max_length=MAX_TERMS)] | None = None
    signal: Annotated[float, Meta(ge=0)] = 1.0  # the standard deviation of θ·x, for a random θ
    response: Literal["linear", "logistic"] = "linear"

    def __post_init__(self) -> None:
        if self.spectrum and self.inputs == 1:
            self.inputs = len(self.spectrum)
        if self.theta and (len(self.theta) - 1) % self.inputs:
            raise ValueError(f"theta needs an intercept and {self.inputs} values for each power")
        if self.spectrum and len(self.spectrum) != self.inputs:
            raise ValueError(f"the spectrum needs a value for each of {self.inputs} inputs")
        if self.condition and (self.spectrum or self.inputs < 2):
            raise ValueError("a condition needs 2 inputs or more, and no spectrum")
        if not math.isfinite(sum([self.condition or 0, self.signal, *(self.spectrum or [])])):
            raise ValueError("the condition, spectrum and signal must be finite")
        normal, logistic = self.condition or self.spectrum, self.response == "logistic"
        for overruled, message in (
            (normal and self.interval != (-1, 1), "normal inputs have no interval"),
            (logistic and self.noise != 0.1, "a logistic response has no added noise"),
            (self.theta and self.signal != 1, "theta sets the signal"),
        ):
            if overruled:
                raise ValueError(f"{message}: leave that key out")


class Landscape(_Table):
    """A cost of one parameter, J(θ) = c₀ + c₁θ + c₂θ² + …, descended from each start."""

    polynomial: Numbers
    starts: Numbers


class Model(_Table):
    formula: str | None = None
    degree: Degree = 1
    intercept: bool = True
    loss: str = "squared"
    delta: float | None = None
    l2: float = 0.0
    l1: float = 0.0
    standardize: bool = False
    cov: str | list[str] = "classical"
    lags: int | None = None


class Rule(_Table):
    name: str = PLAIN
    settings: Settings = {}


class Optimizer(_Table):
    name: str | None = None
    settings: Settings = {}
    learning_rate: Positive | None = None
    steps: int | None = None
    tol: float | None = None
    theta0: Numbers | None = None
    batch_size: int | None = None


class Sweep(_Table):
    learning_rates: Numbers
    optimizers: list[str] | dict[str, Rule] | None = None  # by name, or under labels of their own
    batch_sizes: list[int | Literal["all"]] | None = None
    seeds: int | list[int] | None = None
    validation: Count | str | list[str] | None = None  # rows to generate, or files like the data's


class Widths(_Table):
    """A fit on the first so many inputs of a generator, for each count and each seed."""

    inputs: Annotated[list[Count], Meta(min_length=1)]
    validation: Count = 1000
    seeds: Count = 1


class Select(_Table):
    degrees: list[Degree] | None = None
    l2: Numbers | None = None
    l1: Numbers | Literal["auto"] | None = None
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
    widths: Widths | None = None
    seed: Annotated[int, Meta(ge=0)] = 0
    device: str | None = None
    plots: list[str] | None = None
    plot_x: str | None = None

    def __post_init__(self) -> None:
        if sum(map(bool, (self.data, self.points, self.generator, self.landscape))) != 1:
            raise ValueError("give exactly one of data, points, generator and landscape")
        if sum(map(bool, (self.sweep, self.select, self.widths, self.landscape))) > 1:
            raise ValueError("give at most one of sweep, select, widths and landscape")
        inputs = self.generator.inputs if self.generator else 0
        if self.widths and max(self.widths.inputs) > inputs:
            raise ValueError(f"widths need a generator with {max(self.widths.inputs)} inputs")
        held_out = self.sweep.validation if self.sweep else None
        if held_out and not (self.generator if isinstance(held_out, int) else self.data):
            raise ValueError("sweep.validation is a count of rows for a generator, files for data")
        for overruled, message in (
            (self.landscape and self.model != Model(), "a landscape has its own cost, not a model"),
            (self.landscape and self.optimizer.theta0, "a landscape has starts, not theta0"),
            (self.sweep and self.optimizer.learning_rate, "a sweep sets optimizer.learning_rate"),
            (
                self.select and self.select.degrees and self.model.degree != 1,
                "select sets model.degree",
            ),
            (self.select and self.select.l2 and self.model.l2, "select sets model.l2"),
            (self.select and self.select.l1 and self.model.l1, "select sets model.l1"),
            (self.model.formula and not self.data, "a formula needs the columns of data"),
        ):
            if overruled:
                raise ValueError(f"{message}: leave that key out")
        known = PLOTS[self.task]
        usual = "fit" if self.plot_x else "path" if self.select and self.select.l1 else known[0]
        self.plots = [usual] if self.plots is None else self.plots
        if self.plot_x and "fit" not in self.plots:
            raise ValueError("plot_x needs the plot 'fit'")
        for kind in sorted(set(self.plots) - set(known)):
            raise ValueError(f"a {self.task} has no plot {kind!r}; {suggestion(kind, known)}")
        if "validation" in self.plots and not held_out:
            raise ValueError("the validation plot needs sweep.validation")

    @property
    def task(self) -> str:
        tasks = ("sweep", "select", "widths", "landscape")
        return next((task for task in tasks if getattr(self, task)), "fit")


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
        for each in config.experiment:
            if each.data:
                each.data.file = _paths(home, each.data.file)
            if each.sweep and isinstance(each.sweep.validation, str | list):
                each.sweep.validation = _paths(home, each.sweep.validation)
        return config
    except (ValueError, msgspec.ValidationError) as error:
        raise DataError(f"{path}: {error}") from None


def _paths(home: Path, given: str | list[str]) -> list[str]:
    patterns = [given] if isinstance(given, str) else given
    return File([_within(home, pattern) for pattern in patterns]).paths()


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

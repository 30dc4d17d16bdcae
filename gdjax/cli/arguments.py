"""The commands and their options. An option that is not given keeps the library's default."""

import re
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from typing import Any, NoReturn

from gdjax import __version__
from gdjax.errors import suggestion

FIT_PLOTS = ("fit", "costs", "residuals", "calibration", "parabola", "contour", "bowl")
# The plots that each task can draw, with the default first.
PLOTS = {
    "fit": FIT_PLOTS,
    "sweep": ("rates", "epochs", "validation"),
    "widths": ("widths",),
    "select": ("degrees", "path", *FIT_PLOTS),
    "landscape": ("landscape",),
}
LOSSES = (
    "squared (default), huber, logistic, multinomial, poisson, gamma, tweedie:POWER or quantile:Q"
)


class UsageError(Exception):
    """The command line cannot be understood."""


class _Parser(ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(argument_default=SUPPRESS, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")

    def parse_known_args(self, *arguments: Any, **more: Any) -> Any:
        """Let each command refuse what is left over, since it knows the nearest options."""
        parsed, unknown = super().parse_known_args(*arguments, **more)
        for text in unknown:
            known = re.findall(r"--[\w-]+", self.format_help())
            option = text.partition("=")[0]
            advice = f"; {suggestion(option, known)}" if text.startswith("-") else ""
            self.error(f"unknown argument {text!r}{advice}")
        return parsed, unknown


def parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    """The options that were given, and `handler`: the module and function that take them."""
    parser = _Parser(prog="gdjax", description="Linear and polynomial regression on JAX.")
    parser.add_argument("--version", action="version", version=f"gdjax {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, handler: str, purpose: str, **defaults: str) -> ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose)
        added.set_defaults(handler=handler, **defaults)
        return added

    for task, purpose in (
        ("fit", "fit a model to files and print its coefficients"),
        ("sweep", "compare learning rates, optimizers and batch sizes on one model"),
        ("select", "choose the degree and the penalty by cross-validation"),
    ):
        each = command(task, "files.estimate", purpose, task=task)
        _model(each, task)
        _outputs(each, task)
        _hosts(each)
    _predict(command("predict", "predict.predict", "apply a saved model to files, writing CSV"))
    _score(command("score", "score.score", "measure a saved model on held-out files"))
    verify = command("verify", "files.verify", "check a fit or, with no file, every device")
    _model(verify, "verify")
    add = command("run", "run.run", "run the experiments of a config").add_argument
    add("path", metavar="CONFIG", help="a TOML file, or an earlier run's config.json")
    add("--output", metavar="FOLDER", help="where to make the run's own folder (default: runs)")
    arguments = sys.argv[1:] if arguments is None else arguments
    return vars(parser.parse_args(arguments or ["--help"]))


def _model(parser: ArgumentParser, task: str) -> None:
    count, form = ("*", "[{}]") if task == "verify" else ("+", "{}")
    parser.usage = f"%(prog)s {form.format('FILE... --target NAME')} [options]"
    parser.add_argument("files", metavar="FILE", nargs=count, help="path or glob")

    add: Any = parser.add_argument_group("model").add_argument
    add("--target", metavar="NAME", action="append", help="the column or columns to predict")
    add("--formula", metavar="TEXT", help="the target and terms, such as 'np.log(y) ~ x * group'")
    add("--features", metavar="A,B", action="append", help="input columns (default: all others)")
    add("--categorical", metavar="A,B", action="append", help="numbers to treat as categories")
    add("--weights", metavar="NAME", help="the column of row weights")
    add("--offset", metavar="NAME", help="the column that is added to each prediction")
    if task == "select":
        add("--degrees", metavar="LIST", action="append", help="such as 1-8, 1,3,5 or hour=1-4")
        add("--l2", metavar="LIST", type=numbers, help="ridge penalties to compare")
        add("--l1", metavar="LIST", type=path, help="lasso penalties to compare, or auto")
        add("--folds", metavar="FOLDS", help="a count, a column of labels, or forward (default: 5)")
    else:
        add("--degree", metavar="D", action="append", help="such as 3, or hour=3 for one column")
        add("--l2", metavar="SIZE", type=float, help="ridge penalty")
        add("--l1", metavar="SIZE", type=float, help="lasso penalty")
    add("--standardize", action="store_true", help="penalise terms scaled to unit spread")
    add("--no-intercept", dest="intercept", action="store_false", help="fit through the origin")
    add("--loss", metavar="NAME", help=LOSSES)
    add("--delta", metavar="SIZE", type=float, help="where huber turns linear (default: 1)")
    add("--cov", metavar="KIND", help="classical (default), HC0 to HC3, HAC, or clusters: A or A,B")
    add("--lags", metavar="N", type=int, help="for HAC (default: by the number of rows)")

    add = parser.add_argument_group("descent").add_argument
    if task == "sweep":
        add("--learning-rates", metavar="LIST", type=numbers, required=True, help="such as 0.01,1")
        add("--optimizers", metavar="LIST", help="such as plain,momentum,nesterov,adam")
        add("--batch-sizes", metavar="LIST", type=batch_sizes, help="such as 32,256,all")
        add("--seeds", metavar="N", type=int, help="repeat each run with this many shuffles")
        add("--validation", metavar="FILE", action="append", help="held-out rows to track")
    else:
        add("--learning-rate", metavar="RATE", type=float, help="run the textbook update")
    add("--steps", metavar="N", type=int, help="exactly this many with a rate, else the most")
    add("--tol", metavar="SHARE", type=float, help="stop when J changes by less than this share")
    add("--theta0", metavar="LIST", type=numbers, help="the start (default: zeros)")
    add("--batch-size", metavar="N", type=int, help="rows for each step")
    add("--seed", metavar="N", type=int, help="for shuffles (default: 0)")
    add("--device", metavar="KIND", help="cpu, gpu or tpu")
    _reading(parser)


def _reading(parser: ArgumentParser) -> None:
    add: Any = parser.add_argument_group("reading, where a file is ambiguous").add_argument
    add("--separator", metavar="CHAR", help="between fields")
    add("--decimal", metavar="CHAR", help="the decimal mark: . or ,")
    add("--header", action="store_true", help="the first row names the columns")
    add("--no-header", dest="header", action="store_false", help="columns are named 0, 1, ...")
    add("--skip", metavar="N", type=int, help="lines above the table")
    add("--footer", metavar="N", type=int, help="lines below the table")
    add("--sheet", metavar="NAME", help="of a workbook")
    add("--encoding", metavar="NAME", help="such as cp1252 (default: utf-8)")
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y")


def _outputs(parser: ArgumentParser, task: str) -> None:
    add: Any = parser.add_argument_group("outputs").add_argument
    add("--json", action="store_true", help="print one JSON object")
    if task != "sweep":
        add("--summary", action="store_true", help="add tests, intervals and more statistics")
        add("--save", metavar="MODEL", help="write the model, for `gdjax predict`")
    add("--plot", metavar="PNG", help="write a plot; .svg and .pdf work too")
    kinds = f"{', '.join(PLOTS[task])} (default: {PLOTS[task][0]})"
    add("--plot-kind", metavar="KIND", choices=PLOTS[task], help=kinds)
    if task != "sweep":
        add("--plot-x", metavar="NAME", help="draw the fit along this input")


def _hosts(parser: ArgumentParser) -> None:
    add: Any = parser.add_argument_group("several hosts, each with its own files").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--processes", metavar="N", type=int, help="how many there are")
    add("--process-id", metavar="N", type=int, help="this one, from 0")


def _saved(parser: ArgumentParser) -> Any:
    parser.usage = "%(prog)s MODEL FILE... [options]"
    add: Any = parser.add_argument
    add("model", metavar="MODEL", help="written by --save or Fit.save")
    add("files", metavar="FILE", nargs="+", help="path or glob")
    add("--offset", metavar="NAME", type=offset, help="its column (default: the fit's), or 0")
    return add


def _score(parser: ArgumentParser) -> None:
    add = _saved(parser)
    add("--target", metavar="NAME", action="append", help="the true values (default: the fit's)")
    add("--weights", metavar="NAME", help="the column of row weights")
    add("--json", action="store_true", help="print one JSON object")
    _reading(parser)


def _predict(parser: ArgumentParser) -> None:
    add = _saved(parser)
    add("--output", metavar="FILE", help=".csv, .tsv or .parquet (default: standard output)")
    add("--keep", metavar="A,B", action="append", help="input columns to copy into the output")
    add("--interval", choices=("mean", "prediction"), help="add its lower and upper ends")
    add("--level", metavar="SHARE", type=float, help="of the interval (default: 0.95)")
    add("--unseen", choices=("error", "nan"), help="what a new category gives (default: error)")
    _reading(parser)


def numbers(text: str) -> list[float]:
    try:
        return [float(each) for each in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not numbers separated by commas") from None


def path(text: str) -> str | float | list[float]:
    return text if text == "auto" else numbers(text) if "," in text else numbers(text)[0]


def offset(text: str) -> str | float:
    return 0.0 if text == "0" else text


def batch_sizes(text: str) -> list[int | None]:
    try:
        return [None if each == "all" else int(each) for each in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not sizes or 'all' separated by commas") from None
